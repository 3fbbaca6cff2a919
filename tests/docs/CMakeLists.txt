# The manual's C and C++ code runs here, and its CUDA code runs in tests/cuda.
if(QDELTA_SANITIZE OR NOT TARGET qdelta::c)
  return()
endif()

qdelta_add_test(docs SOURCES pages.cpp c_library.c
  LIBRARIES qdelta_docs_blocks qdelta::compiled qdelta::c qdelta_checker)
target_compile_options(test_docs PRIVATE -O0)

find_path(QDELTA_GGML_INCLUDE_DIR ggml-cpu.h DOC "The folder that holds ggml's headers")
find_library(QDELTA_GGML_BASE_LIBRARY ggml-base)
find_library(QDELTA_GGML_CPU_LIBRARY ggml-cpu)
if(QDELTA_GGML_INCLUDE_DIR AND QDELTA_GGML_CPU_LIBRARY)
  set(adapter ${PROJECT_SOURCE_DIR}/examples/ggml)
  qdelta_add_test(docs_ggml SOURCES ggml.cpp ${adapter}/gated_delta_net.cpp
    LIBRARIES qdelta_docs_blocks qdelta::c ${QDELTA_GGML_CPU_LIBRARY} ${QDELTA_GGML_BASE_LIBRARY})
  target_include_directories(test_docs_ggml PRIVATE ${adapter})
  target_include_directories(test_docs_ggml SYSTEM PRIVATE ${QDELTA_GGML_INCLUDE_DIR})
endif()
