qdelta_require_package(benchmark benchmark::benchmark)

qdelta_add_program(qdelta_bench
  SOURCES floors.cpp main.cpp workloads.cpp
  LIBRARIES qdelta_runtime benchmark::benchmark)
set_target_properties(qdelta_bench PROPERTIES
  OUTPUT_NAME qdelta-bench RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# A floor that is measured too slow would flatter us, so the build type has no say in these.
set_source_files_properties(floors.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast")
