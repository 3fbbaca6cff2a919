#include <cstdio>

#include "cuda/instances.cuh"
#include "cuda/manual.hpp"
#include "qdelta/cuda/executor.cuh"

namespace qdelta::test {

void run_cuda_page(const Inputs& given, const MutableView& state, const MutableView& out,
                   const States& states, const MutableView& again, void* memory) {
  namespace qd = qdelta;
  const cudaStream_t stream = nullptr;
  const auto* q = static_cast<const __half*>(given.q.data);
  const auto* k = static_cast<const __half*>(given.k.data);
  const auto* v = static_cast<const __half*>(given.v.data);
  const auto* beta = static_cast<const float*>(given.beta.data);
  const Index B = given.k.shape[0], T = given.k.shape[1], H = given.k.shape[2];
  const Index K = given.k.shape[3], V = given.v.shape[3];
#include "blocks/cuda_1.inc"
#include "blocks/cuda_2.inc"
#include "blocks/cuda_3.inc"
  forward(cuda, in, states, again);
  detail::gpu::check(cudaStreamSynchronize(stream), "run the kernels");
}

}  // namespace qdelta::test
