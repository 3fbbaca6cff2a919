// Tiles of a chunk in shared memory, and how fragments move in and out of them.
#pragma once

#include "qdelta/cuda/arch/tuning.hpp"
#include "qdelta/cuda/tile/fragment.cuh"

namespace qdelta::detail::gpu {

inline constexpr int kRowBytes = 2 * kPanel;
inline constexpr int kPanelBytes = kChunk * kRowBytes;

/// A chunk's rows of 16-bit numbers in shared memory, in panels of 64 columns. The 16-byte vectors
/// of a row are permuted by TMA's 128-byte swizzle, which avoids bank conflicts.
template <class T>
struct Tile {
  std::byte* base;
  int panel_stride = kPanelBytes;

  /// Element (i, j) of the block whose corner is (row, column), both multiples of 8. The bits of j
  /// and of the column must not overlap.
  [[nodiscard]] QDELTA_DEVICE std::byte* at(int row, unsigned column, unsigned i,
                                            unsigned j) const {
    const unsigned within = (i * kRowBytes + 2 * j) ^ (i % 8 * 16);
    return base + column / kPanel * panel_stride + row * kRowBytes +
           (within ^ (column % kPanel * 2));
  }

  /// The block whose corner is (row, column).
  [[nodiscard]] QDELTA_DEVICE Fragment<T> load(int row, int column) const {
    Fragment<T> fragment;
    ptx::ldmatrix(fragment.words, plain_row(row, column));
    return fragment;
  }
  /// The same, into the pairs of registers that the right operand of a product needs.
  [[nodiscard]] QDELTA_DEVICE Fragment<T> load_right(int row, int column) const {
    Fragment<T> fragment;
    ptx::ldmatrix(fragment.words, transposed_row(row, column));
    const Word second = fragment.words[2];
    fragment.words[2] = fragment.words[1];
    fragment.words[1] = second;
    return fragment;
  }
  /// Eight of its rows over the same of `other`, which has the same stride.
  [[nodiscard]] QDELTA_DEVICE Fragment<T> load_over(Tile other, int row, int column) const {
    const Tile own{base + ((lane_id() & 8) != 0 ? other.base - base : 0), panel_stride};
    Fragment<T> fragment;
    ptx::ldmatrix(fragment.words, own.at(row, column, lane_id() % 8, lane_id() / 16 * 8));
    return fragment;
  }
  [[nodiscard]] QDELTA_DEVICE Fragment<T> load_transposed(int row, int column) const {
    Fragment<T> fragment;
    ptx::ldmatrix_trans(fragment.words, transposed_row(row, column));
    return fragment;
  }

  QDELTA_DEVICE void store(int row, int column, const Fragment<T>& fragment) const {
    if constexpr (kTarget.stmatrix) {
      ptx::stmatrix(fragment.words, plain_row(row, column));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        *reinterpret_cast<Word*>(at(row + i % 2 * 8, column + i / 2 * 8, Block::row(0),
                                    Block::column(0))) = fragment.words[i];
      }
    }
  }
  QDELTA_DEVICE void store_transposed(int row, int column, const Fragment<T>& fragment) const {
    if constexpr (kTarget.stmatrix) {
      ptx::stmatrix_trans(fragment.words, transposed_row(row, column));
    } else {
      store(row, column, fragment.transposed());
    }
  }

  /// By one warp, in place. The panel has arrived as 64 runs of 32 tokens, one for each column, in
  /// TMA's 64-byte swizzle.
  QDELTA_DEVICE void transpose_panel(int panel) const {
    constexpr int kRunBytes = 64;
    const int run = lane_id() % 8 + lane_id() / 16 * 8;
    const int within = (run * kRunBytes + 2 * (lane_id() & 8)) ^ (run / 2 % 4 * 16);
    Fragment<T> blocks[8];
#pragma unroll
    for (int b = 0; b < 8; ++b) {
      ptx::ldmatrix_trans(blocks[b].words, base + panel * panel_stride + b / 2 * 16 * kRunBytes +
                                               (within ^ (b % 2 * 32)));
    }
    __syncwarp();
#pragma unroll
    for (int b = 0; b < 8; ++b) store(b % 2 * 16, panel * kPanel + b / 2 * 16, blocks[b]);
    __syncwarp();
  }

 private:
  [[nodiscard]] QDELTA_DEVICE std::byte* plain_row(int row, int column) const {
    return at(row, column, lane_id() % 16, lane_id() / 16 * 8);
  }
  [[nodiscard]] QDELTA_DEVICE std::byte* transposed_row(int row, int column) const {
    return at(row, column, lane_id() % 8 + lane_id() / 16 * 8, lane_id() & 8);
  }
};

/// 64 × 64 numbers in the order of the fragments that make them up, so that a warp can store its
/// registers straight to device memory, 128 bytes at a time.
template <class T>
struct FragmentTile {
  static constexpr int kMatrixBytes = 4 * kWarp;  ///< of 8 × 8 numbers, one word of a fragment
  std::byte* base;

  [[nodiscard]] QDELTA_DEVICE std::byte* block(int row, int column) const {
    return base + row * kRowBytes + column / 16 * 4 * kMatrixBytes;
  }

  QDELTA_DEVICE void store(int row, int column, const Fragment<T>& fragment) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reinterpret_cast<Word*>(block(row, column))[i * kWarp + lane_id()] = fragment.words[i];
    }
  }
  /// From shared memory.
  [[nodiscard]] QDELTA_DEVICE Fragment<T> load_transposed(int row, int column) const {
    const int matrix = lane_id() / 16 + (lane_id() & 8) / 4;
    Fragment<T> fragment;
    ptx::ldmatrix_trans(fragment.words,
                        block(row, column) + matrix * kMatrixBytes + lane_id() % 8 * 16);
    return fragment;
  }
};

}  // namespace qdelta::detail::gpu
