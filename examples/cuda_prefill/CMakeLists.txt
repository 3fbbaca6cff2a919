if(NOT QDELTA_CUDA)
  return()
endif()

qdelta_add_example(cuda_prefill SOURCES cuda_prefill.cu)
