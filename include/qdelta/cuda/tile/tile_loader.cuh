// The tile loader, which moves the rows of a chunk between a [B, T, H, D] tensor and a tile. Tokens
// past the chunk's end and columns past D arrive as zeros, and are not written back.
#pragma once

#include <cuda.h>

#include "qdelta/cuda/tile/shared_tile.cuh"
#include "qdelta/cuda/tile/tensor_map.cuh"

namespace qdelta::detail::gpu {

/// Which panels of which rows.
struct TileCoordinates {
  const Sequence& chunk;
  int head;
  int column;
  int panels;
};

/// Calls `move(address in the tile, address in the tensor, whether that exists)` for each of this
/// thread's 16-byte vectors.
template <int kThreads, class T, class Void, class Move>
QDELTA_DEVICE void for_each_vector(Tile<T> tile, const BasicView<Void>& tensor,
                                   const TileCoordinates& where, Move move) {
  using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;
  const int row = static_cast<int>(threadIdx.x % kThreads / 8);
  const auto rows = static_cast<int>(where.chunk.length());
  for (int column = threadIdx.x % 8 * 8; column < where.panels * kPanel; column += kPanel) {
    Element* vector = static_cast<Element*>(tensor.data) + where.column + column +
                      tensor.offset(where.chunk.row, where.chunk.begin + row, where.head);
    const bool inside = where.column + column < tensor.shape[3];
#pragma unroll 4
    for (int step = 0; step < kChunk; step += kThreads / 8) {
      move(tile.at(0, column, row + step, 0), vector + step * tensor.strides[1],
           inside && row + step < rows);
    }
  }
}

template <int kThreads, class T>
QDELTA_DEVICE void copy_rows_in(Tile<T> tile, const View& tensor, const TileCoordinates& where) {
  for_each_vector<kThreads>(tile, tensor, where, [&](void* to, const void* from, bool exists) {
    ptx::cp_async(to, exists ? from : tensor.data, exists);
  });
}

template <int kThreads, class T>
QDELTA_DEVICE void copy_rows_out(Tile<T> tile, const MutableView& tensor,
                                 const TileCoordinates& where) {
  for_each_vector<kThreads>(tile, tensor, where, [](const void* from, void* to, bool exists) {
    if (exists) *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
  });
}

/// Loads that complete on an mbarrier, and stores. One thread issues them to TMA.
class TmaLoader {
 public:
  static constexpr int kThreads = 1;

  QDELTA_DEVICE explicit TmaLoader(ptx::Mbarrier& full) : full_(full) {}

  /// With `kEitherWay`, the panels may arrive transposed, and are then for `Tile::transpose_panel`.
  template <bool kEitherWay = false, class T>
  QDELTA_DEVICE void load(Tile<T> tile, const TmaTensor<const void>& from,
                          const TileCoordinates& where) {
    for_each_box(tile, from, where, [&](void* to, const auto& at) {
      const bool swap = kEitherWay && from.transposed;
      ptx::tma_load(to, from.map, {swap ? at[1] : at[0], swap ? at[0] : at[1], at[2], at[3], at[4]},
                    full_);
    });
    bytes_ += where.panels * from.rows * kRowBytes;
  }
  QDELTA_DEVICE void load(void* to, const void* from, int bytes) {
    ptx::tma_load_bytes(to, from, bytes, full_);
    bytes_ += bytes;
  }
  /// Follows the loads. The barrier's phase completes when all their bytes have arrived.
  QDELTA_DEVICE void commit() const { full_.arrive_expect_tx(bytes_); }

  template <class T>
  QDELTA_DEVICE static void store(Tile<T> tile, const TmaTensor<void>& to,
                                  const TileCoordinates& where) {
    ptx::fence_async_proxy();
    for_each_box(tile, to, where,
                 [&](void* from, const auto& at) { ptx::tma_store(from, to.map, at); });
  }
  QDELTA_DEVICE static void store(const void* from, void* to, int bytes) {
    ptx::fence_async_proxy();
    ptx::tma_store_bytes(from, to, bytes);
  }
  /// Until the stored tiles may be overwritten.
  QDELTA_DEVICE static void wait_for_stores() { ptx::tma_store_wait(); }

 private:
  template <class T, class Void, class Move>
  QDELTA_DEVICE static void for_each_box(Tile<T> tile, const TmaTensor<Void>& tensor,
                                         const TileCoordinates& where, Move move) {
    const auto row = static_cast<int>(where.chunk.row);
    const auto begin = static_cast<int>(where.chunk.begin);
    const auto end = static_cast<int>(where.chunk.end);
    const auto tokens = static_cast<int>(tensor.view.shape[1]);
    const bool windowed = tensor.windowed;
    int at[] = {where.column, windowed ? kWindow - (end - begin) : begin, where.head,
                windowed ? row * tokens + end : row, windowed ? kWindow : 0};
#pragma unroll 2
    for (int i = 0; i < where.panels; ++i, at[0] += kPanel) {
      move(tile.base + i * tile.panel_stride, at);
    }
  }

  ptx::Mbarrier& full_;
  int bytes_ = 0;
};

/// The same with cp.async. Each thread loads the very vectors that it stores, so it need not wait
/// for the others in between.
template <int kCount>
class CpAsyncLoader {
 public:
  static constexpr int kThreads = kCount;

  QDELTA_DEVICE explicit CpAsyncLoader(ptx::Mbarrier& full) : full_(full) {}

  template <class T>
  QDELTA_DEVICE void load(Tile<T> tile, const TmaTensor<const void>& from,
                          const TileCoordinates& where) const {
    copy_rows_in<kThreads>(tile, from.view, where);
  }
  QDELTA_DEVICE void load(void* to, const void* from, int bytes) const {
    for (auto i = static_cast<int>(threadIdx.x % kThreads); i < bytes / 16; i += kThreads) {
      ptx::cp_async(static_cast<uint4*>(to) + i, static_cast<const uint4*>(from) + i);
    }
  }
  QDELTA_DEVICE void commit() const { full_.arrive_on_cp_async(); }

  template <class T>
  QDELTA_DEVICE static void store(Tile<T> tile, const TmaTensor<void>& to,
                                  const TileCoordinates& where) {
    copy_rows_out<kThreads>(tile, to.view, where);
  }
  QDELTA_DEVICE static void store(const void* from, void* to, int bytes) {
    for (auto i = static_cast<int>(threadIdx.x % kThreads); i < bytes / 16; i += kThreads) {
      static_cast<uint4*>(to)[i] = static_cast<const uint4*>(from)[i];
    }
  }
  QDELTA_DEVICE static void wait_for_stores() {}

 private:
  ptx::Mbarrier& full_;
};

/// The target's loader. The first `kThreads` of a group of `kAvailable` threads run it.
template <int kAvailable>
using TileLoader = std::conditional_t<kTarget.tma, TmaLoader, CpAsyncLoader<kAvailable>>;

template <int kAvailable>
QDELTA_DEVICE bool runs_tile_loader() {
  return threadIdx.x % kAvailable < TileLoader<kAvailable>::kThreads;
}

}  // namespace qdelta::detail::gpu
