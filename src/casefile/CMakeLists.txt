qdelta_require(json)

add_library(qdelta_casefile STATIC casefile.cpp header.cpp hints.cpp options.cpp output.cpp
  safetensors.cpp)
target_include_directories(qdelta_casefile PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(qdelta_casefile PUBLIC qdelta::qdelta PRIVATE qdelta::json)
set_target_properties(qdelta_casefile PROPERTIES UNITY_BUILD ON POSITION_INDEPENDENT_CODE ON)
# Its time goes on the disk, and the JSON parser is slow to optimise.
target_compile_options(qdelta_casefile PRIVATE $<$<CONFIG:Release>:-O1>)
qdelta_set_warnings(qdelta_casefile)
