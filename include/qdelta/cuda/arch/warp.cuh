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

QDELTA_DEVICE bool in_all_lanes(bool condition) { return __all_sync(kAllLanes, condition) != 0; }

/// Sums over each group of `kLanes`.
template <int kLanes = kWarp, class Real>
QDELTA_DEVICE Real warp_sum(Real value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

/// Sums each of `kCount` values over a group of as many lanes. Lane i of the group gets sum i, for
/// `kCount` − 1 shuffles in all.
template <int kCount, class Real>
QDELTA_DEVICE Real warp_reduce_scatter(Real (&values)[kCount]) {
#pragma unroll
  for (int half = kCount / 2; half > 0; half /= 2) {
    const bool upper = (lane_id() & half) != 0;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      if (i >= half) continue;
      const Real sent = upper ? values[i] : values[i + half];
      values[i] = (upper ? values[i + half] : values[i]) + __shfl_xor_sync(kAllLanes, sent, half);
    }
  }
  return values[0];
}

}  // namespace qdelta::detail::gpu
