qdelta_require(cli11)

file(GLOB commands CONFIGURE_DEPENDS commands/*.cpp)
qdelta_add_program(qdelta_cli
  SOURCES ${commands} compute.cpp main.cpp verdicts.cpp
  LIBRARIES qdelta_casefile qdelta_checker qdelta::cli11
    qdelta_runtime qdelta_reference $<TARGET_NAME_IF_EXISTS:qdelta_cuda>)
# As one unit, so that Eigen is compiled once.
set_target_properties(qdelta_cli PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
  OUTPUT_NAME qdelta RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_compile_options(qdelta_cli PRIVATE $<$<CONFIG:Release>:-O2>)
# Parsing arguments takes no time, and optimising the parser takes much.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)

if(QDELTA_INSTALL)
  install(TARGETS qdelta_cli)
endif()
