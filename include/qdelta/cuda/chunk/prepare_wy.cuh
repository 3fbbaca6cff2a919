// The first of two passes computes the WY factors of all chunks and heads at once. One
// warp does each, so nothing waits at a block's barrier and every index is a constant.
#pragma once

#include "qdelta/cuda/chunk/plan.cuh"
#include "qdelta/cuda/chunk/wy_builder.cuh"
#include "qdelta/cuda/common/heads.cuh"
#include "qdelta/cuda/tile/tile_loader.cuh"

namespace qdelta::detail::gpu {

/// A warp's shared memory.
struct alignas(1024) PrepareStorage {
  struct Results {
    uint4 triangles[sizeof(WyFactors::triangles) / 16];
    Diagonal<WyFactors::kSide> diagonal;
  };
  union {
    std::byte panels[3][kPanelBytes];
    Results results;  ///< once the Gram matrices are in registers
  };
  GramWeights<kChunk> weights;
  ptx::Mbarrier loaded;
};

/// Takes the chunk's vectors through shared memory, a panel at a time.
template <class T>
QDELTA_DEVICE void multiply_panels(const Problem& p, const Plan& plan, const TmaVectors& from,
                                   const ChunkJob& job, PrepareStorage& shared,
                                   WyBuilder<T, WyFactors, false>& builder) {
  const Vectors<T> in{{shared.panels[p.x ? 2 : 0]}, {shared.panels[1]}, {shared.panels[0]}};
  const Heads heads(p, job.head, plan.member);
  if (lane_id() == 0) shared.loaded.init(TileLoader<kWarp>::kThreads);
  ptx::fence_async_proxy();
#pragma unroll 1
  for (int panel = 0; panel < plan.key_panels; ++panel) {
    __syncwarp();
    if (runs_tile_loader<kWarp>()) {
      TileLoader<kWarp> loader(shared.loaded);
      loader.load(in.k, from.k, {job.chunk, heads.key, kPanel * panel, 1});
      loader.load(in.q, from.q, {job.chunk, heads.query, kPanel * panel, 1});
      if (p.x) loader.load(in.x, from.x, {job.chunk, heads.x, kPanel * panel, 1});
      loader.commit();
    }
    shared.loaded.wait(panel % 2);
    builder.template add_keys<kPanel>(in, panel + 1 == plan.key_panels);
  }
}

/// By one warp, from shared memory to device memory.
template <class Object>
QDELTA_DEVICE void copy_out(const Object& from, void* to) {
#pragma unroll
  for (unsigned i = 0; i < sizeof(Object) / 16; i += kWarp) {
    static_cast<uint4*>(to)[i + lane_id()] = reinterpret_cast<const uint4*>(&from)[i + lane_id()];
  }
}

template <class T>
__global__ void __launch_bounds__(kPrepareWarps* kWarp, 1)
    prepare_wy_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan plan,
                      const __grid_constant__ TmaVectors vectors) {
  ptx::wait_for_previous_grid();
  const int warp = warp_uniform(threadIdx.x / kWarp);
  const unsigned chunk_head = blockIdx.x * (blockDim.x / kWarp) + warp;
  const ChunkJob job(p, plan.chunks, p.shape.value_heads, chunk_head);
  if (job.chunk.slot < 0) return;
  PrepareStorage& shared = reinterpret_cast<PrepareStorage*>(shared_memory())[warp];
  const FetchedGates<kChunk> gates(p, job.chunk, job.head);
  WyBuilder<T, WyFactors, false> builder(p, shared.weights, shared.results.triangles);
  multiply_panels(p, plan, vectors, job, shared, builder);
  const auto length = static_cast<int>(job.chunk.length());
  shared.weights.set_gates(p, gates, length, job.head);
  builder.finish(length, shared.results.diagonal, plan.wy(chunk_head), plan.t_low[chunk_head]);
  copy_out(shared.results.triangles, plan.wy(chunk_head).triangles);
  if (plan.scalars != nullptr) copy_out<ChunkScalars>(shared.weights, plan.scalars + chunk_head);
}

template <class T>
void launch_prepare_wy(const Queue& queue, const Problem& p, const Plan& plan) {
  constexpr int kBytes = sizeof(PrepareStorage);
  const auto warps = static_cast<int>(min_of(kPrepareWarps, queue.gpu.shared_bytes / kBytes));
  const TmaVectors vectors{with_tensor_map(queue, p, p.x), with_tensor_map(queue, p, p.q),
                           with_tensor_map(queue, p, p.k)};
  launch(queue, prepare_wy_kernel<T>,
         {ceil_div(plan.chunks.count * p.shape.value_heads, warps), warps * kWarp, warps * kBytes},
         p, plan, vectors);
}

}  // namespace qdelta::detail::gpu
