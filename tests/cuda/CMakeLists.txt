if(NOT QDELTA_CUDA)
  return()
endif()

if(QDELTA_ONLY AND NOT "properties" IN_LIST QDELTA_ONLY)
  add_subdirectory(../properties properties EXCLUDE_FROM_ALL)
endif()

qdelta_add_test(cuda_properties SOURCES backends.cpp
  LIBRARIES qdelta_properties qdelta_gradient_properties qdelta_cuda)
qdelta_add_test(cuda SOURCES backends.cpp decode.cpp device_calls.cpp fused_scan.cpp
  kernel_choice.cpp precise_chunks.cpp tensor_cores.cpp tensor_core_gradients.cpp
  workspace.cpp
  LIBRARIES qdelta_cases qdelta_cuda CUDA::cudart_static)
qdelta_add_test(cuda_errors SOURCES errors.cpp LIBRARIES qdelta_cuda CUDA::cudart_static)
qdelta_add_test(cuda_manual SOURCES backends.cpp manual.cpp manual.cu
  LIBRARIES qdelta_cases qdelta_cuda qdelta_docs_blocks CUDA::cudart_static)

# It only has to compile, and qdelta_cuda has the machine code of its kernels.
add_library(test_cuda_surface OBJECT surface.cu)
target_link_libraries(test_cuda_surface PRIVATE qdelta_cuda qdelta_test_support)
target_compile_options(test_cuda_surface PRIVATE -fdevice-syntax-only)

if(TARGET qdelta::c)
  qdelta_add_test(cuda_c SOURCES backends.cpp c_library.cpp
    LIBRARIES qdelta::c qdelta_cases qdelta_cuda CUDA::cudart_static)
endif()
