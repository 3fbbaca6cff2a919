# The manual's C and C++ code runs here, and its CUDA code is compiled in tests/cuda.
if(QDELTA_SANITIZE OR NOT TARGET qdelta::c)
  return()
endif()

qdelta_add_test(docs SOURCES pages.cpp c_library.c
  LIBRARIES qdelta_docs_blocks qdelta::compiled qdelta::c qdelta_checker)
target_compile_options(test_docs PRIVATE -O0)

find_path(QDELTA_GGML_INCLUDE_DIR ggml-cpu.h DOC "The folder that holds ggml's headers")
if(QDELTA_GGML_INCLUDE_DIR)
  add_library(docs_ggml OBJECT ggml.cpp)
  target_link_libraries(docs_ggml PRIVATE qdelta_docs_blocks qdelta::c)
  target_include_directories(docs_ggml PRIVATE ${PROJECT_SOURCE_DIR}/examples/ggml)
  target_include_directories(docs_ggml SYSTEM PRIVATE ${QDELTA_GGML_INCLUDE_DIR})
endif()
