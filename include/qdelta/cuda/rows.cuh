// Moves the rows of a chunk between a [B, T, H, D] tensor and a tile. Tokens past the chunk's end
// and columns past D arrive as zeros, and are not written back.
#pragma once

#include <cuda.h>

#include "qdelta/cuda/launch.cuh"
#include "qdelta/cuda/tile.cuh"

namespace qdelta::detail::gpu {

/// Whether rows are contiguous and can move in pieces of 16 bytes, by threads or the copy engine.
inline bool has_aligned_rows(const View& tensor) {
  bool aligned = reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0 && tensor.strides[3] == 1;
  for (int axis = 0; axis < 3; ++axis) {
    const Index stride = tensor.strides[axis];
    aligned &=
        tensor.shape[axis] == 1 || (stride > 0 && stride % 8 == 0 && stride < Index{1} << 39);
  }
  return aligned;
}

/// By the threads of a warpgroup: calls `move(piece of the tile, of the tensor, whether it
/// exists)`.
template <class T, class Void, class Move>
QDELTA_DEVICE void for_each_piece(Tile<T> tile, const BasicView<Void>& tensor,
                                  const Sequence& chunk, int head, int first_column, int panels,
                                  Move move) {
  using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;
  const int row = static_cast<int>(threadIdx.x % kWarpgroup / 8);
  const auto rows = static_cast<int>(chunk.length());
  for (int column = threadIdx.x % 8 * 8; column < panels * kPanel; column += kPanel) {
    Element* piece = static_cast<Element*>(tensor.data) + first_column + column +
                     tensor.offset(chunk.row, chunk.begin + row, head);
    const bool inside = first_column + column < tensor.shape[3];
#pragma unroll
    for (int step = 0; step < kChunk; step += 16) {
      move(tile.at(step, column, row, 0), piece + step * tensor.strides[1],
           inside && row + step < rows);
    }
  }
}

template <class T>
QDELTA_DEVICE void copy_rows_in(Tile<T> tile, const View& tensor, const Sequence& chunk, int head,
                                int first_column, int panels) {
  for_each_piece(tile, tensor, chunk, head, first_column, panels,
                 [&](void* to, const void* from, bool exists) {
                   ptx::copy_async(to, exists ? from : tensor.data, exists);
                 });
}

template <class T>
QDELTA_DEVICE void copy_rows_out(Tile<T> tile, const MutableView& tensor, const Sequence& chunk,
                                 int head, int first_column, int panels) {
  for_each_piece(tile, tensor, chunk, head, first_column, panels,
                 [](const void* from, void* to, bool exists) {
                   if (exists) *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
                 });
}

/// The copy engine knows where a tensor ends, but not where a packed sequence does. So its map has
/// two axes for time, which start 64 tokens early: a window of 64 rows, and where that ends. A
/// short chunk starts part of the way through the window, and the rest falls outside.
inline CUtensorMap map_rows(const View& tensor) {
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
  const cuuint64_t sizes[] = {size(3), kChunk, size(1) + 1, size(2), size(0)};
  const cuuint64_t steps[] = {step(1), step(1), step(2), step(0)};
  const cuuint32_t box[] = {kPanel, kChunk, 1, 1, 1};
  const cuuint32_t every[] = {1, 1, 1, 1, 1};
  const std::uintptr_t early = reinterpret_cast<std::uintptr_t>(tensor.data) - kChunk * step(1);
  CUtensorMap map{};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, reinterpret_cast<void*>(early), sizes, steps,
             box, every, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw CudaError("map a tensor of shape " + to_string(tensor.shape),
                    "driver error " + std::to_string(status));
  }
  return map;
}

/// A panel's coordinates in that map.
struct Box {
  int at[5];

  QDELTA_DEVICE Box(const Sequence& chunk, int head, int column)
      : at{column, kChunk - static_cast<int>(chunk.length()), static_cast<int>(chunk.end), head,
           static_cast<int>(chunk.row)} {}
};

/// Copies between [B, T, H, D] views of 16-bit numbers with any strides. A warp takes 32 tokens of
/// eight columns, so that both sides are read in runs even if time is innermost.
template <int kThreads>
__global__ void __launch_bounds__(kThreads) repack_kernel(View from, MutableView to) {
  ptx::follow_previous_kernel();
  const Index groups = ceil_div(from.shape[1], kWarp);
  Index job = (Index{blockIdx.x} * kThreads + threadIdx.x) / kWarp;
  const auto next = [&](Index size) {
    const Index index = job % size;
    job /= size;
    return index;
  };
  const Index column = 8 * next(from.shape[3] / 8);
  const Index token = kWarp * next(groups) + lane_id();
  const Index head = next(from.shape[2]);
  if (job >= from.shape[0] || token >= from.shape[1]) return;
  const auto* source =
      static_cast<const std::uint16_t*>(from.data) + from.offset(job, token, head, column);
  auto* target = static_cast<std::uint16_t*>(to.data) + to.offset(job, token, head, column);
  alignas(16) std::uint16_t piece[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) piece[i] = source[i * from.strides[3]];
  if (to.strides[3] == 1 && reinterpret_cast<std::uintptr_t>(target) % 16 == 0) {
    *reinterpret_cast<uint4*>(target) = bits_as<uint4>(reinterpret_cast<uint4&>(piece));
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) target[i * to.strides[3]] = piece[i];
}

inline void launch_repack(const Queue& queue, const View& from, const MutableView& to) {
  constexpr int kThreads = 256;
  const Dims& s = from.shape;
  const Index threads = s[0] * round_up(s[1], kWarp) * s[2] * (s[3] / 8);
  launch(queue, repack_kernel<kThreads>, {ceil_div(threads, kThreads), kThreads}, from, to);
}

}  // namespace qdelta::detail::gpu
