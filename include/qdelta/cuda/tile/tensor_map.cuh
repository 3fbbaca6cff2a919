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

/// TMA clips a tile at the end of the tensor, but does not know where a packed sequence ends. So
/// packed tensors get three axes for time. The first is a window of 2^30 rows, and a chunk is
/// placed against its far edge, where TMA clips it. The second is the token at which that edge
/// lies. The third has a stride that wraps around, to subtract the 2^30 rows again.
inline constexpr int kWindow = 1 << 30;

inline CUtensorMap encode_tensor_map(const View& tensor, bool packed) {
  static const auto encode = [] {
    void* entry = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry, 12000, 0, nullptr),
          "find the driver's tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(entry);
  }();
  const auto size = [&](int axis) { return static_cast<cuuint64_t>(tensor.shape[axis]); };
  const auto step = [&](int axis) {
    return static_cast<cuuint64_t>(size(axis) > 1 ? 2 * tensor.strides[axis] : 16);
  };
  const cuuint64_t sizes[] = {size(3), packed ? kWindow : size(1), size(2),
                              packed ? size(1) + 1 : size(0), packed ? kWindow + 1U : 1U};
  const cuuint64_t steps[] = {step(1), step(2), step(packed ? 1 : 0), (1ULL << 34) - step(1)};
  const cuuint32_t box[] = {kPanel, kChunk, 1, 1, 1};
  const cuuint32_t every[] = {1, 1, 1, 1, 1};
  CUtensorMap map{};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, const_cast<void*>(tensor.data), sizes, steps,
             box, every, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw CudaError("map a tensor of shape " + to_string(tensor.shape),
                    "driver error " + std::to_string(status));
  }
  return map;
}

/// A tensor, as a tensor map for TMA and as a view for cp.async.
template <class Void>
struct TmaTensor {
  CUtensorMap map;
  BasicView<Void> view;
};

template <class Void>
TmaTensor<Void> with_tensor_map(const Queue& queue, const Problem& p,
                                const BasicView<Void>& tensor) {
  return {queue.hopper && tensor ? encode_tensor_map(tensor, bool(p.cu_seqlens)) : CUtensorMap{},
          tensor};
}

struct TmaVectors {
  TmaTensor<const void> x, q, k;
};

}  // namespace qdelta::detail::gpu
