// A chunk's WY (UT) factors, as they are stored for the state scan.
#pragma once

#include "qdelta/cuda/tile/shared_tile.cuh"

namespace qdelta::detail::gpu {

/// Of a chunk's 16 × 16 blocks, those on or below the diagonal are numbered row by row.
QDELTA_INLINE constexpr int lower(int block_row, int block_column) {
  return block_row * (block_row + 1) / 2 + block_column;
}

/// Calls `visit(block row, block column)` for each of them.
template <int kSide = kChunk / 16, class Visit>
QDELTA_DEVICE void for_each_lower(Visit visit) {
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
#pragma unroll
    for (int j = 0; j <= i; ++j) visit(i, j);
  }
}

/// The part of a chunk's equations that does not depend on the state. With raw x, q and k as rows,
///
///     R = V − Diag(x_weight) X S − Diag(q_weight) Q S        U = T R
///     O = Diag(out_weight) Q S + P U                         S ← γ S + Kᵀ Diag(write_weight) U
///
/// β counts as part of the key that writes, so U is Z without it, and T = (I + A)⁻¹ with
/// A_ij = β_j x_iᵀ D_ij k_j. β, norms, λ, the scale and a head's decay are in T, P and the weights.
/// `kGammas` is the most keys that have a decay of their own, or 1 if all share one.
template <int kChunkTokens, int kGammas>
struct BasicWyFactors {
  static constexpr int kTokens = kChunkTokens;
  static constexpr int kSide = kTokens / 16;  ///< of T and P, in blocks
  static constexpr bool kOneGamma = kGammas == 1;

  /// The low half of T, which rounding it to 16 bits loses, as each lane's fragments.
  struct LowHalfOfT {
    uint4 blocks[lower(kSide, 0)][kWarp];
  };

  std::byte triangles[(2 * kTokens - 32) * kRowBytes];  ///< T and P as a tile: see `Triangle`
  float x_weight[kTokens];
  float q_weight[kTokens];
  float out_weight[kTokens];
  float write_weight[kTokens];
  int has_t_low;  ///< whether this chunk's `LowHalfOfT` was stored
  alignas(kTokens == kChunk
              ? 128
              : 16) float gamma[kGammas];  ///< the decay over the chunk; stored for K keys

  /// Of keys [16 b, 16 b + 16), repeated in each row.
  [[nodiscard]] QDELTA_DEVICE Block gammas(int b) const {
    if constexpr (kOneGamma) return Block::of([&](int) { return gamma[0]; });
    return Block::by_column(gamma + 16 * b);
  }
};
using WyFactors = BasicWyFactors<kChunk, kMaxKeys>;
using LowHalfOfT = WyFactors::LowHalfOfT;

/// The gates and norms of a chunk's tokens. γ_i is the decay from its start through token i.
template <int kTokens>
struct alignas(16) BasicChunkScalars {
  /// log₂ γ_i as a multiple of 2⁻¹⁰ and a rest, so that a difference is accurate after any g.
  float high[kTokens], low[kTokens];
  float beta[kTokens], lambda[kTokens];
  float q_norm[kTokens], k_norm[kTokens];  ///< what normalises q and k

  [[nodiscard]] QDELTA_DEVICE float gamma(int i) const { return ptx::exp2(high[i] + low[i]); }
  /// D_ij = γ_i / γ_j
  [[nodiscard]] QDELTA_DEVICE float decay(int i, int j) const {
    return ptx::exp2((high[i] - high[j]) + (low[i] - low[j]));
  }
  /// The same for the block whose corner is (row, column). Above the diagonal it may be infinite.
  [[nodiscard]] QDELTA_DEVICE Block decays(int row, int column) const {
    const auto difference = [&](const float* logs, int e) {
      return Block::by_row(logs + row)[e] - Block::by_column(logs + column)[e];
    };
    return Block::of([&](int e) { return ptx::exp2(difference(high, e) + difference(low, e)); });
  }
};
using ChunkScalars = BasicChunkScalars<kChunk>;

/// Where a block of T or P lies in `WyFactors::triangles`. The upper right quarters are left out.
enum class Triangle : int { t, p };
QDELTA_DEVICE constexpr int triangle_row(Triangle which, int block_row) {
  return 16 * block_row + (block_row < 2 ? 0 : 32 * static_cast<int>(which));
}
QDELTA_DEVICE constexpr int triangle_column(Triangle which, int block_row, int block_column) {
  return 16 * block_column + (block_row < 2 ? 32 * static_cast<int>(which) : 0);
}

/// A chunk's raw vectors in shared memory. Where x is k, the two are one tile.
template <class T>
struct Vectors {
  Tile<T> x, q, k;
};

}  // namespace qdelta::detail::gpu
