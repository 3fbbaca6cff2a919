# beside_fla.py loads this, so that it can time us and the peers on the same tensors and stream.
add_library(qdelta_bench_cuda MODULE bridge.cpp)
target_link_libraries(qdelta_bench_cuda PRIVATE qdelta_cuda)
set_target_properties(qdelta_bench_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
qdelta_set_warnings(qdelta_bench_cuda)
