// (I + A)⁻¹ for a strictly lower 64 × 64 matrix A, by substitution in f32 accuracy. Each of four
// warps has a band of 16 rows.
#pragma once

#include "qdelta/cuda/tile.cuh"

namespace qdelta::detail::gpu {

/// An f32 as the sum of two TF32 numbers.
struct Split {
  Word high, low;

  QDELTA_DEVICE explicit Split(float value)
      : high(bits_as<Word>(value) & 0xffffe000U),
        low(bits_as<Word>(value - bits_as<float>(high))) {}
};

/// −A in shared memory. The blocks on the diagonal turn into those of the inverse.
struct Lower {
  /// Four more than 64, so that the rows of an operand fall into different banks.
  alignas(16) float values[kChunk][kChunk + 4];

  QDELTA_DEVICE void store(int block_row, int block_column, const Block& block) {
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
      reinterpret_cast<float2&>(at(block_row, block_column, e)) = {block[e], block[e + 1]};
    }
  }

  /// Forward substitution within a diagonal block, a column to a lane.
  QDELTA_DEVICE void invert_diagonal(int band) {
    const int corner = 16 * band;
    const int column = lane_id() % 16;
    float inverse[16];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      inverse[i] = i == column ? 1.0F : 0.0F;
#pragma unroll
      for (int j = 0; j < i; j += 4) {
        const auto four = reinterpret_cast<const float4&>(values[corner + i][corner + j]);
        inverse[i] += four.x * inverse[j];
        if (j + 1 < i) inverse[i] += four.y * inverse[j + 1];
        if (j + 2 < i) inverse[i] += four.z * inverse[j + 2];
        if (j + 3 < i) inverse[i] += four.w * inverse[j + 3];
      }
    }
    __syncwarp();
    if (lane_id() >= 16) return;
#pragma unroll
    for (int i = 0; i < 16; ++i) values[corner + i][corner + column] = inverse[i];
  }

  /// A band of the inverse U, from the diagonal leftwards: U_bj = −(Σ_{j<m≤b} U_bm A_mj) U_jj.
  QDELTA_DEVICE void substitute(int band, Block (&inverse)[4]) {
    Block sums[4] = {};
    inverse[0] = Block::of([&](int e) { return at(band, band, e); });
#pragma unroll
    for (int d = 1; d < 4; ++d) {
      if (d > band) break;
#pragma unroll
      for (int further = d; further < 4; ++further) {
        if (further > band) break;
        multiply_add(sums[further], inverse[d - 1], band - d + 1, band - further);
      }
      inverse[d] = {};
      multiply_add(inverse[d], sums[d], band - d, band - d);
    }
  }

 private:
  QDELTA_DEVICE float& at(int block_row, int block_column, int e) {
    return values[16 * block_row + Block::row(e)][16 * block_column + Block::column(e)];
  }

  /// c += a · (one of our blocks), as three TF32 products, which keep 21 bits. The sum runs over
  /// the columns in the order in which the lanes happen to hold them.
  QDELTA_DEVICE void multiply_add(Block& c, const Block& a, int block_row, int block_column) const {
#pragma unroll
    for (int e = 0; e < 8; e += 4) {
      const Split left[] = {Split(a[e]), Split(a[e + 2]), Split(a[e + 1]), Split(a[e + 3])};
      const Word high[] = {left[0].high, left[1].high, left[2].high, left[3].high};
      const Word low[] = {left[0].low, left[1].low, left[2].low, left[3].low};
      const int row = 16 * block_row + Block::column(e);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int column = 16 * block_column + Block::row(2 * half);
        const Split even(values[row][column]);
        const Split odd(values[row + 1][column]);
        ptx::mma<float>(c.values + 4 * half, low, even.high, odd.high);
        ptx::mma<float>(c.values + 4 * half, high, even.low, odd.low);
        ptx::mma<float>(c.values + 4 * half, high, even.high, odd.high);
      }
    }
  }
};

}  // namespace qdelta::detail::gpu
