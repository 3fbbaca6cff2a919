qdelta_require(json)

add_library(qdelta_casefile STATIC casefile.cpp header.cpp hints.cpp options.cpp output.cpp
  safetensors.cpp)
target_include_directories(qdelta_casefile PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(qdelta_casefile PUBLIC qdelta::qdelta PRIVATE qdelta::json)
set_target_properties(qdelta_casefile PROPERTIES UNITY_BUILD ON POSITION_INDEPENDENT_CODE ON)
qdelta_set_warnings(qdelta_casefile)
