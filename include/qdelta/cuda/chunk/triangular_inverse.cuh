// T = (I + A)⁻¹ for a strictly lower matrix A, by one warp: forward substitution within
// the 16 × 16 blocks on the diagonal, and then over blocks, all in f32 accuracy.
#pragma once

#include "qdelta/cuda/chunk/wy_factors.cuh"

namespace qdelta::detail::gpu {

/// A block as the sum of a high and a low half in TF32.
struct Tf32Split {
  Word high[8], low[8];

  QDELTA_DEVICE explicit Tf32Split(const Block& block) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      high[e] = bits_as<Word>(block[e]) & kTf32Bits;
      low[e] = bits_as<Word>(block[e] - bits_as<float>(high[e]));
    }
  }
};

/// c += a bᵀ, as three TF32 products, which keep 21 bits. The sum runs over the columns in the
/// order in which the lanes happen to hold them.
QDELTA_DEVICE void multiply_add(Block& c, const Tf32Split& a, const Tf32Split& b) {
  const auto add = [&](const Word(&left)[8], const Word(&right)[8]) {
#pragma unroll
    for (int e = 0; e < 8; e += 4) {
      const Word words[] = {left[e], left[e + 2], left[e + 1], left[e + 3]};
      ptx::mma<float>(c.values, words, right[e], right[e + 1]);
      ptx::mma<float>(c.values + 4, words, right[e + 2], right[e + 3]);
    }
  };
  add(a.low, b.high);
  add(a.high, b.low);
  add(a.high, b.high);
}

/// The diagonal blocks of −A in shared memory, which turn into those of T.
template <int kSide>
struct Diagonal {
  /// Rows and blocks are padded, so that the lanes' accesses fall into different banks.
  alignas(16) float values[kSide][16 + 2][16 + 4];

  QDELTA_DEVICE void store(int b, const Block& block) {
#pragma unroll
    for (const int e : {0, 2, 6}) {
      reinterpret_cast<float2&>(values[b][Block::row(e)][Block::column(e)]) = {block[e],
                                                                               block[e + 1]};
    }
  }
  [[nodiscard]] QDELTA_DEVICE Block load(int b) const {
    return Block::of(
        [&](int e) { return e / 2 == 2 ? 0 : values[b][Block::row(e)][Block::column(e)]; });
  }
  [[nodiscard]] QDELTA_DEVICE Block load_transposed(int b) const {
    return Block::of(
        [&](int e) { return e / 2 == 1 ? 0 : values[b][Block::column(e)][Block::row(e)]; });
  }

  /// Each lane has one column of a block, or of four blocks one in each half.
  QDELTA_DEVICE void invert() {
    constexpr int kLanes = kWarp / kSide;  // to a block
    auto& block = values[lane_id() / kLanes];
    const int column = lane_id() % kLanes;
    float left[16], right[16];
    auto place = static_cast<float>(column);
    ptx::fence_operand(place);  // or a loop around this would keep the identity in registers
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      left[i] = static_cast<float>(i) == place ? 1.0F : 0.0F;
      right[i] = static_cast<float>(i - kLanes) == place ? 1.0F : 0.0F;
      AlignedVector<float, 4> row;
#pragma unroll
      for (int j = 0; j < i; ++j) {
        if (j % 4 == 0) row = reinterpret_cast<const AlignedVector<float, 4>&>(block[i][j]);
        left[i] += row[j % 4] * left[j];
        if (j >= kLanes) right[i] += row[j % 4] * right[j];
      }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      block[i][column] = left[i];
      if (i >= kLanes) block[i][column + kLanes] = right[i];
    }
    __syncwarp();
  }
};

/// T for A = 0. A product that overflowed still reaches it, and so the state, where it is noticed.
template <int kSide>
QDELTA_DEVICE void set_identity(Block (&blocks)[lower(kSide, 0)]) {
  for_each_lower<kSide>([&](int i, int j) {
    Block& block = blocks[lower(i, j)];
    block = Block::of([&](int e) {
      if (j < i || Block::column(e) < Block::row(e)) return 0 * block[e];
      return Block::row(e) == Block::column(e) ? 1.0F : 0.0F;
    });
  });
}

/// Replaces each block of −A by the transpose of that of T, a row of blocks at a time:
/// T_ij = T_ii Σ_{j≤m<i} (−A_im) T_mj. Transposed, every operand is as the lanes already hold it.
template <int kSide>
QDELTA_DEVICE void substitute(Block (&blocks)[lower(kSide, 0)], Diagonal<kSide>& diagonal) {
#pragma unroll
  for (int i = 0; i < kSide; ++i) diagonal.store(i, blocks[lower(i, i)]);
  diagonal.invert();
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    Block sums[kSide - 1] = {};
#pragma unroll
    for (int m = 0; m < i; ++m) {
      const Tf32Split a(blocks[lower(i, m)]);
#pragma unroll
      for (int j = 0; j <= m; ++j) multiply_add(sums[j], Tf32Split(blocks[lower(m, j)]), a);
    }
    const Tf32Split inverse(diagonal.load(i));
#pragma unroll
    for (int j = 0; j < i; ++j) {
      blocks[lower(i, j)] = {};
      multiply_add(blocks[lower(i, j)], Tf32Split(sums[j]), inverse);
    }
    blocks[lower(i, i)] = diagonal.load_transposed(i);
  }
}

}  // namespace qdelta::detail::gpu
