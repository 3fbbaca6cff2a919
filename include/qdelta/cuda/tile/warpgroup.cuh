// Matrix products by a warpgroup, which is four consecutive warps.
#pragma once

#include "qdelta/cuda/tile/shared_tile.cuh"

namespace qdelta::detail::gpu {

/// Each warp has its own rows of a and c, and all have the same b. With wgmma the products are
/// asynchronous, from `fence` until `wait`. With mma.sync each warp does its own at once, and the
/// registers are laid out alike.
namespace warpgroup {

/// Makes the compiler compute a value before this point, and use it only after.
QDELTA_DEVICE void fence_operand(Block& block) {
#pragma unroll
  for (float& value : block.values) ptx::fence_operand(value);
}
template <class T>
QDELTA_DEVICE void fence_operand(Fragment<T>& fragment) {
#pragma unroll
  for (Word& word : fragment.words) ptx::fence_operand(word);
}
template <class Registers, int kCount>
QDELTA_DEVICE void fence_operand(Registers (&all)[kCount]) {
#pragma unroll
  for (Registers& one : all) fence_operand(one);
}

/// Opens a batch of products. Name the registers that were written for it.
template <class... Registers>
QDELTA_DEVICE void fence([[maybe_unused]] Registers&... registers) {
  if constexpr (kTarget.wgmma) {
    (fence_operand(registers), ...);
    ptx::wgmma_fence();
  }
}

QDELTA_DEVICE void commit() {
  if constexpr (kTarget.wgmma) {
    ptx::wgmma_commit();
  }
}

/// Waits for all batches but the last `kPending`. Name the results that are about to be read.
template <int kPending = 0, class... Registers>
QDELTA_DEVICE void wait([[maybe_unused]] Registers&... registers) {
  if constexpr (kTarget.wgmma) {
    ptx::wgmma_wait<kPending>();
    (fence_operand(registers), ...);
  }
}

/// Which axis of b a product sums over.
enum class Over : bool { columns, rows };

/// How wgmma finds the part of a tile that starts at (row, column). In units of 16 bytes: the
/// address, the step to the next panel, and that to the next 8 rows.
template <class T>
QDELTA_DEVICE std::uint64_t descriptor(Tile<T> tile, int row, int column) {
  constexpr std::uint64_t kSwizzled = 1ULL << 62 | 64ULL << 32;
  const Word offset = column / kPanel * tile.panel_stride + row * kRowBytes + column % kPanel * 2;
  return kSwizzled | (ptx::shared_address(tile.base) / 16 % (1 << 14) +
                      (tile.panel_stride / 16 << 16) + offset / 16);
}
/// This one is not swizzled, and its steps are those to the next 8 rows and columns.
template <class T>
QDELTA_DEVICE std::uint64_t descriptor(FragmentTile<T> tile, int row, int column) {
  constexpr std::uint64_t kMatrix = FragmentTile<T>::kMatrixBytes / 16;
  const Word address = ptx::shared_address(tile.base) / 16 % (1 << 14);
  return 2 * kMatrix << 32 |
         (address + (kMatrix << 16) + (tile.block(row, column) - tile.base) / 16);
}

/// c[0 … kBlocks) = a bᵀ or a b, plus c if `add`, with the part of b that starts at (row, column).
template <int kBlocks, Over kOver, class T>
QDELTA_DEVICE void multiply(Block* c, const Fragment<T>& a, Tile<T> b, int row, int column,
                            bool add = true) {
  if constexpr (kTarget.wgmma) {
    if (add) {
      ptx::wgmma<T, kBlocks, true, kOver == Over::rows>(c, a.words, descriptor(b, row, column));
    } else {
      ptx::wgmma<T, kBlocks, false, kOver == Over::rows>(c, a.words, descriptor(b, row, column));
    }
  } else {
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      if (!add) c[n] = {};
      multiply_add(c[n], a,
                   kOver == Over::rows ? b.load_transposed(row, column + 16 * n)
                                       : b.load_right(row + 16 * n, column));
    }
  }
}

/// c += a b, with 16 rows of b.
template <class T>
QDELTA_DEVICE void multiply(Block (&c)[4], const Fragment<T>& a, FragmentTile<T> b, int row) {
  if constexpr (kTarget.wgmma) {
    ptx::wgmma<T, 4, true, true>(c, a.words, descriptor(b, row, 0));
  } else {
#pragma unroll
    for (int n = 0; n < 4; ++n) multiply_add(c[n], a, b.load_transposed(row, 16 * n));
  }
}

/// With wgmma alone, and both operands in shared memory. It sums over 16 rows or columns of each,
/// from `first`. The other axis of b starts at `other`.
template <Over kOverA, Over kOverB, class T, int kBlocks>
QDELTA_DEVICE void multiply_tiles(Block (&c)[kBlocks], Tile<T> a, Tile<T> b, int first,
                                  bool add = true, int other = 0) {
  constexpr bool kRowsA = kOverA == Over::rows, kRowsB = kOverB == Over::rows;
  const std::uint64_t left = descriptor(a, kRowsA ? first : 0, kRowsA ? 0 : first);
  const std::uint64_t right = descriptor(b, kRowsB ? first : other, kRowsB ? other : first);
  add ? ptx::wgmma_shared<T, kBlocks, true, kRowsA, kRowsB>(c, left, right)
      : ptx::wgmma_shared<T, kBlocks, false, kRowsA, kRowsB>(c, left, right);
}

}  // namespace warpgroup

}  // namespace qdelta::detail::gpu
