if(NOT QDELTA_CUDA)
  return()
endif()

if(QDELTA_ONLY AND NOT "properties" IN_LIST QDELTA_ONLY)
  add_subdirectory(../properties properties EXCLUDE_FROM_ALL)
endif()

qdelta_add_test(cuda_properties SOURCES backends.cpp
  LIBRARIES qdelta_properties qdelta_gradient_properties qdelta_cuda)
qdelta_add_test(cuda SOURCES backends.cpp decode.cpp device_calls.cpp fma_chunks.cpp
  kernel_choice.cpp tensor_cores.cpp tensor_core_gradients.cpp workspace.cpp
  LIBRARIES qdelta_cases qdelta_cuda CUDA::cudart_static)
qdelta_add_test(cuda_errors SOURCES errors.cpp surface.cu
  LIBRARIES qdelta_cuda CUDA::cudart_static)
if(TARGET qdelta::c)
  qdelta_add_test(cuda_c SOURCES backends.cpp c_library.cpp
    LIBRARIES qdelta::c qdelta_cases qdelta_cuda CUDA::cudart_static)
endif()
