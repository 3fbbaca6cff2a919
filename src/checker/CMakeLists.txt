add_library(qdelta_checker STATIC EXCLUDE_FROM_ALL compiled.cpp)
target_link_libraries(qdelta_checker PUBLIC qdelta::qdelta)
target_compile_definitions(qdelta_checker PUBLIC QDELTA_COMPILED_CHECKER)
target_compile_options(qdelta_checker PRIVATE $<$<CONFIG:Release>:-O2>)
set_target_properties(qdelta_checker PROPERTIES POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
qdelta_set_warnings(qdelta_checker)
