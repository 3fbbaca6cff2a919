add_library(qdelta_cuda STATIC backward_bf16.cu backward_fp16.cu
  chunked_bf16.cu chunked_fp16.cu executor.cu precise.cu staged.cpp)
target_include_directories(qdelta_cuda PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_compile_features(qdelta_cuda PUBLIC cxx_std_20)
target_compile_definitions(qdelta_cuda PUBLIC QDELTA_WITH_CUDA=1)
target_link_libraries(qdelta_cuda PRIVATE CUDA::cudart_static)
set_target_properties(qdelta_cuda PROPERTIES POSITION_INDEPENDENT_CODE ON)
qdelta_set_warnings(qdelta_cuda)
