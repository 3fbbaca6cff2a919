// Tensor maps, which describe a [B, T, H, D] tensor of 16-bit numbers to TMA.
#pragma once

#include <cuda.h>

#include "qdelta/core/problem.hpp"
#include "qdelta/cuda/arch/launch.cuh"
#include "qdelta/cuda/arch/tuning.hpp"

namespace qdelta::detail::gpu {

/// Whether rows are contiguous and can move 16 bytes at a time, by cp.async or by TMA.
inline bool has_aligned_rows(const View& tensor) {
  bool aligned = reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0 && tensor.strides[3] == 1;
  for (int axis = 0; axis < 3; ++axis) {
    const Index stride = tensor.strides[axis];
    aligned &= tensor.shape[axis] == 1 ||
               (stride > 0 && stride % 8 == 0 && stride < Index{1} << (axis == 1 ? 33 : 39));
  }
  return aligned;
}

/// TMA clips a tile at the end of a row of the batch, but not where a packed sequence or the run
/// before a snapshot ends. A windowed tensor map can clip anywhere. It sees the batch as one run of
/// tokens, and has three axes for time. The first is a window of 2^30 rows, and a chunk is placed
/// against its far edge. The second is the token at which that edge lies. The third has a stride
/// that wraps around, to subtract the 2^30 rows again.
inline constexpr int kWindow = 1 << 30;

inline bool can_window(const View& tensor) {
  return tensor.shape[0] == 1 || tensor.strides[0] == tensor.shape[1] * tensor.strides[1];
}

inline CUtensorMap encode_tensor_map(const View& tensor, bool windowed) {
  static auto* const encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const auto size = [&](int axis) { return static_cast<cuuint64_t>(tensor.shape[axis]); };
  const auto step = [&](int axis) {
    return static_cast<cuuint64_t>(size(axis) > 1 ? 2 * tensor.strides[axis] : 16);
  };
  const cuuint64_t sizes[] = {size(3), windowed ? kWindow : size(1), size(2),
                              windowed ? size(0) * size(1) + 1 : size(0),
                              windowed ? kWindow + 1U : 1U};
  const cuuint64_t steps[] = {step(1), step(2), step(windowed ? 1 : 0), (1ULL << 34) - step(1)};
  const cuuint32_t box[] = {kPanel, kChunk, 1, 1, 1};
  const cuuint32_t every[] = {1, 1, 1, 1, 1};
  CUtensorMap map{};
  check_driver(
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, const_cast<void*>(tensor.data), sizes, steps,
             box, every, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describe a tensor to TMA");
  return map;
}

inline bool snapshots_between_chunks(const Problem& p, Index chunk = kChunk) {
  return p.snapshots && p.snapshot_every % chunk != 0 && p.snapshot_every <= p.shape.tokens;
}

/// Whether a chunk of this call can end before its row of the batch does.
inline bool needs_window(const Problem& p) { return p.cu_seqlens || snapshots_between_chunks(p); }

/// A tensor, as a tensor map for TMA and as a view for cp.async.
template <class Void>
struct TmaTensor {
  CUtensorMap map;
  BasicView<Void> view;
  bool windowed;
};

template <class Void>
TmaTensor<Void> with_tensor_map(const Queue& queue, const Problem& p,
                                const BasicView<Void>& tensor) {
  const bool windowed = needs_window(p);
  return {queue.architecture.tma && tensor ? encode_tensor_map(tensor, windowed) : CUtensorMap{},
          tensor, windowed};
}

struct TmaVectors {
  TmaTensor<const void> x, q, k;
};

}  // namespace qdelta::detail::gpu
