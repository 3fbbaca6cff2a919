# Needs an installed ggml, such as llama.cpp's. Its own CMake package would bring in every backend.
find_path(QDELTA_GGML_INCLUDE_DIR ggml-cpu.h DOC "The folder that holds ggml's headers")
find_library(QDELTA_GGML_BASE_LIBRARY ggml-base)
find_library(QDELTA_GGML_CPU_LIBRARY ggml-cpu)
if(NOT TARGET qdelta::c OR NOT QDELTA_GGML_INCLUDE_DIR OR NOT QDELTA_GGML_CPU_LIBRARY)
  message(STATUS "qdelta: no ggml adapter, which needs ggml and the C library")
  return()
endif()

qdelta_add_example(beside_ggml SOURCES beside_ggml.cpp gated_delta_net.cpp
  LIBRARIES qdelta::c ${QDELTA_GGML_CPU_LIBRARY} ${QDELTA_GGML_BASE_LIBRARY})
target_include_directories(example_beside_ggml SYSTEM PRIVATE ${QDELTA_GGML_INCLUDE_DIR})
