// Warps, their lanes, and the shared memory of their block.
#pragma once

#include <cstddef>

#include "qdelta/cuda/arch/ptx.cuh"

namespace qdelta::detail::gpu {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;
inline constexpr int kWarpgroup = 4 * kWarp;

QDELTA_DEVICE int lane_id() { return static_cast<int>(threadIdx.x % kWarp); }

/// The block's dynamic shared memory.
QDELTA_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte qdelta_shared_memory[];
  return qdelta_shared_memory;
}

/// Tells the compiler that all lanes have the same value, so that it can branch on it freely.
QDELTA_DEVICE int warp_uniform(unsigned value) {
  return static_cast<int>(__shfl_sync(kAllLanes, value, 0));
}

/// Sums over each group of `kLanes`.
template <int kLanes = kWarp, class Real>
QDELTA_DEVICE Real warp_sum(Real value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

}  // namespace qdelta::detail::gpu
