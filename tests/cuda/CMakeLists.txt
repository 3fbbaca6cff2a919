if(NOT QDELTA_CUDA)
  return()
endif()

qdelta_add_test(cuda_properties SOURCES backends.cpp LIBRARIES qdelta_properties qdelta_cuda)
qdelta_add_test(cuda SOURCES backends.cpp tensor_cores.cpp device_calls.cpp
  LIBRARIES qdelta_cases qdelta_cuda CUDA::cudart_static)
qdelta_add_test(cuda_errors SOURCES errors.cpp LIBRARIES qdelta_cuda CUDA::cudart_static)
