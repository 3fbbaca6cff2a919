add_library(qdelta_reference STATIC compiled.cpp)
target_include_directories(qdelta_reference PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(qdelta_reference PUBLIC qdelta::qdelta)
set_target_properties(qdelta_reference PROPERTIES POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
qdelta_set_warnings(qdelta_reference)
