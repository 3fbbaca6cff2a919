// Tensor maps, which describe a [B, T, H, D] tensor of 16-bit numbers to TMA.
#pragma once

#include <cuda.h>

#include "qdelta/core/overlap.hpp"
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

/// A tensor of 16 or 32 bits as the tile loader can move it. An f32 number is two columns.
template <class Void>
BasicView<Void> as_16_bit_columns(BasicView<Void> tensor) {
  if (!tensor || tensor.dtype != DType::f32) return tensor;
  tensor.dtype = DType::f16;
  tensor.shape[3] *= 2;
  for (int axis = 0; axis < 3; ++axis) tensor.strides[axis] *= 2;
  return tensor;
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

/// Of five axes, with their steps in bytes. TMA moves a `box` at a time.
inline CUtensorMap encode_tensor_map(CUtensorMapDataType type, CUtensorMapSwizzle swizzle,
                                     const void* data, const cuuint64_t (&sizes)[5],
                                     const cuuint64_t (&steps)[4], const cuuint32_t (&box)[5]) {
  static auto* const encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const cuuint32_t every[] = {1, 1, 1, 1, 1};
  CUtensorMap map{};
  check_driver(encode(&map, type, 5, const_cast<void*>(data), sizes, steps, box, every,
                      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
               "describe a tensor to TMA");
  return map;
}

/// A row of the box is a panel wide, or half as wide.
inline CUtensorMap encode_tensor_map(const View& tensor, bool windowed, int rows,
                                     int columns = kPanel) {
  const auto size = [&](int axis) { return static_cast<cuuint64_t>(tensor.shape[axis]); };
  const auto step = [&](int axis) {
    return static_cast<cuuint64_t>(size(axis) > 1 ? 2 * tensor.strides[axis] : 16);
  };
  const cuuint64_t sizes[] = {size(3), windowed ? kWindow : size(1), size(2),
                              windowed ? size(0) * size(1) + 1 : size(0),
                              windowed ? kWindow + 1U : 1U};
  const cuuint64_t steps[] = {step(1), step(2), step(windowed ? 1 : 0), (1ULL << 34) - step(1)};
  const auto swizzle = columns == kPanel ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  return encode_tensor_map(
      CU_TENSOR_MAP_DATA_TYPE_UINT16, swizzle, tensor.data, sizes, steps,
      {static_cast<cuuint32_t>(columns), static_cast<cuuint32_t>(rows), 1, 1, 1});
}

inline bool snapshots_between_chunks(const Problem& p, Index chunk = kChunk) {
  return p.snapshots && p.snapshot_every % chunk != 0 && p.snapshot_every <= p.shape.tokens;
}

/// Whether a chunk of this call can end before its row of the batch does.
inline bool needs_window(const Problem& p) { return p.cu_seqlens || snapshots_between_chunks(p); }

/// Whether TMA can move a tensor only along time, and so delivers each panel transposed.
inline bool loads_transposed(const Problem& p, const View& tensor) {
  return tensor && !needs_window(p) && !has_aligned_rows(tensor) &&
         has_aligned_rows(tensor.transposed(1, 3));
}

/// Whether q, k and v have time innermost, in runs that do not all start on 16 bytes, and the fused
/// kernel can take them so.
inline bool loads_shifted(const Problem& p) {
  const auto in_runs = [](const View& tensor) {
    return tensor.strides[1] == 1 && tensor.strides[0] >= 0 && tensor.strides[2] >= 0 &&
           tensor.strides[3] > 1 && byte_range(tensor).length < Index{1} << 31;
  };
  return !needs_window(p) && !p.x && p.decay != Decay::per_key && in_runs(p.q) && in_runs(p.k) &&
         in_runs(p.v) &&
         !(loads_transposed(p, p.q) && loads_transposed(p, p.k) && loads_transposed(p, p.v));
}

/// A tensor, as a tensor map for TMA and as a view for cp.async.
template <class Void>
struct TmaTensor {
  CUtensorMap map;
  BasicView<Void> view;
  bool windowed;
  bool transposed;  ///< for the fused kernel's inputs alone
  int rows;         ///< that TMA moves at a time
};

template <class Void>
TmaTensor<Void> with_tensor_map(const Queue& queue, const Problem& p, const BasicView<Void>& tensor,
                                int rows = kChunk) {
  if (loads_transposed(p, tensor)) {
    return {encode_tensor_map(tensor.transposed(1, 3), false, kPanel, rows), tensor, false, true,
            rows};
  }
  const bool windowed = needs_window(p);
  return {
      queue.architecture.tma && tensor ? encode_tensor_map(tensor, windowed, rows) : CUtensorMap{},
      tensor, windowed, false, rows};
}

struct TmaVectors {
  TmaTensor<const void> x, q, k;
};

}  // namespace qdelta::detail::gpu
