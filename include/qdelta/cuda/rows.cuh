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
    aligned &= tensor.shape[axis] == 1 ||
               (stride > 0 && stride % 8 == 0 && stride < Index{1} << (axis == 1 ? 33 : 39));
  }
  return aligned;
}

/// Which panels of which rows.
struct Place {
  const Sequence& chunk;
  int head;
  int column;
  int panels;
};

/// Calls `move(piece of the tile, piece of the tensor, whether that exists)` for this thread's
/// share.
template <int kThreads, class T, class Void, class Move>
QDELTA_DEVICE void for_each_piece(Tile<T> tile, const BasicView<Void>& tensor, const Place& place,
                                  Move move) {
  using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;
  const int row = static_cast<int>(threadIdx.x % kThreads / 8);
  const auto rows = static_cast<int>(place.chunk.length());
  for (int column = threadIdx.x % 8 * 8; column < place.panels * kPanel; column += kPanel) {
    Element* piece = static_cast<Element*>(tensor.data) + place.column + column +
                     tensor.offset(place.chunk.row, place.chunk.begin + row, place.head);
    const bool inside = place.column + column < tensor.shape[3];
#pragma unroll 4
    for (int step = 0; step < kChunk; step += kThreads / 8) {
      move(tile.at(0, column, row + step, 0), piece + step * tensor.strides[1],
           inside && row + step < rows);
    }
  }
}

template <int kThreads, class T>
QDELTA_DEVICE void copy_rows_in(Tile<T> tile, const View& tensor, const Place& place) {
  for_each_piece<kThreads>(tile, tensor, place, [&](void* to, const void* from, bool exists) {
    ptx::copy_async(to, exists ? from : tensor.data, exists);
  });
}

template <int kThreads, class T>
QDELTA_DEVICE void copy_rows_out(Tile<T> tile, const MutableView& tensor, const Place& place) {
  for_each_piece<kThreads>(tile, tensor, place, [](const void* from, void* to, bool exists) {
    if (exists) *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
  });
}

/// The copy engine knows where a tensor ends, but not where a packed sequence does. So those get
/// three axes for time: a window of 2^30 rows, in which a chunk is placed against the far edge; the
/// token at which that edge lies; and one whose offset wraps round to take the 2^30 rows off again.
inline constexpr int kWindow = 1 << 30;

inline CUtensorMap map_rows(const View& tensor, bool packed) {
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

/// A tensor, for threads and for the copy engine.
template <class Void>
struct Mapped {
  CUtensorMap map;
  BasicView<Void> view;
};

template <class Void>
Mapped<Void> mapped(const Queue& queue, const Problem& p, const BasicView<Void>& tensor) {
  return {queue.hopper && tensor ? map_rows(tensor, bool(p.cu_seqlens)) : CUtensorMap{}, tensor};
}

struct MappedVectors {
  Mapped<const void> x, q, k;
};

#if QDELTA_HOPPER

/// Loads that a barrier counts, and stores. Of `kOffered` threads, one instructs the copy engine.
template <int kOffered>
struct Mover {
  static constexpr int kThreads = 1;
  const Problem& p;
  ptx::Barrier& full;

  template <class T>
  QDELTA_DEVICE void load(Tile<T> tile, const Mapped<const void>& from, const Place& place) const {
    for_each_box(tile, place,
                 [&](void* to, const auto& at) { ptx::load_box(to, from.map, at, full); });
  }
  QDELTA_DEVICE void load(void* to, const void* from, int bytes) const {
    ptx::load_bytes(to, from, bytes, full);
  }
  template <class T>
  QDELTA_DEVICE void store(Tile<T> tile, const Mapped<void>& to, const Place& place) const {
    ptx::publish_to_copy_engine();
    for_each_box(tile, place,
                 [&](void* from, const auto& at) { ptx::store_box(from, to.map, at); });
  }
  /// After the loads: the barrier opens when all their bytes are there.
  QDELTA_DEVICE void announce(int bytes) const { full.arrive_expecting(bytes); }
  QDELTA_DEVICE static void finish_stores() { ptx::wait_for_stores(); }

 private:
  template <class T, class Move>
  QDELTA_DEVICE void for_each_box(Tile<T> tile, const Place& place, Move move) const {
    const Sequence& chunk = place.chunk;
    const bool packed = bool(p.cu_seqlens);
    int at[] = {place.column, static_cast<int>(packed ? kWindow - chunk.length() : chunk.begin),
                place.head, static_cast<int>(packed ? chunk.end : chunk.row), packed ? kWindow : 0};
    for (int i = 0; i < place.panels; ++i, at[0] += kPanel)
      move(tile.base + i * tile.panel_stride, at);
  }
};

#else

/// The same without a copy engine. Each thread moves the same 16-byte pieces in and out.
template <int kOffered>
struct Mover {
  static constexpr int kThreads = kOffered;
  const Problem& p;
  ptx::Barrier& full;

  template <class T>
  QDELTA_DEVICE void load(Tile<T> tile, const Mapped<const void>& from, const Place& place) const {
    copy_rows_in<kThreads>(tile, from.view, place);
  }
  QDELTA_DEVICE void load(void* to, const void* from, int bytes) const {
    for (auto i = static_cast<int>(threadIdx.x % kThreads); i < bytes / 16; i += kThreads) {
      ptx::copy_async(static_cast<uint4*>(to) + i, static_cast<const uint4*>(from) + i);
    }
  }
  template <class T>
  QDELTA_DEVICE void store(Tile<T> tile, const Mapped<void>& to, const Place& place) const {
    copy_rows_out<kThreads>(tile, to.view, place);
  }
  QDELTA_DEVICE void announce(int /*bytes*/) const { full.arrive_after_copies(); }
  QDELTA_DEVICE static void finish_stores() {}
};

#endif

}  // namespace qdelta::detail::gpu
