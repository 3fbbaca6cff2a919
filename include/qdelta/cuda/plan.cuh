// What the kernels of a chunked call hand each other.
#pragma once

#include "qdelta/cuda/pieces.cuh"
#include "qdelta/cuda/tile.cuh"

namespace qdelta::detail::gpu {

/// The part of a chunk's equations that does not depend on the state. With raw x, q and k as rows,
///
///     R = V − Diag(x_weight) X S − Diag(q_weight) Q S        U = T R
///     O = Diag(out_weight) Q S + P U                         S ← γ S + Kᵀ Diag(write_weight) U
///
/// β counts as part of the key that writes, so U is Z without it, and T = (I + A)⁻¹ with
/// A_ij = β_j x_iᵀ D_ij k_j. β, norms, λ, the scale and a head's decay are in T, P and the weights.
struct Record {
  std::byte triangles[96 * kRowBytes];  ///< T and P as a tile: see `Triangle`
  float x_weight[kChunk];
  float q_weight[kChunk];
  float out_weight[kChunk];
  float write_weight[kChunk];
  int refined;                         ///< whether T has a `Refinement`
  alignas(128) float gamma[kMaxKeys];  ///< for each key; a stored record ends after the last
};

/// The gates and norms of a chunk's tokens.
struct alignas(16) Factors {
  /// log₂ γ_i as the sum of two floats, so that a difference is accurate after any g.
  float high[kChunk], low[kChunk];
  float beta[kChunk], lambda[kChunk];
  float q_norm[kChunk], k_norm[kChunk];  ///< what normalises q and k

  [[nodiscard]] QDELTA_DEVICE float gamma(int i) const { return ptx::exp2(high[i] + low[i]); }
  /// D_ij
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

/// Where a block of T or P lies in `Record::triangles`. The upper right quarters are left out.
enum class Triangle : int { t, p };
QDELTA_DEVICE constexpr int row_in_record(Triangle which, int block_row) {
  return 16 * block_row + (block_row < 2 ? 0 : 32 * static_cast<int>(which));
}
QDELTA_DEVICE constexpr int column_in_record(Triangle which, int block_row, int block_column) {
  return 16 * block_column + (block_row < 2 ? 32 * static_cast<int>(which) : 0);
}

/// Of a chunk's 4 × 4 blocks, those on or below the diagonal are numbered row by row.
inline constexpr int kLowerBlocks = 10;
QDELTA_DEVICE constexpr int lower(int block_row, int block_column) {
  return block_row * (block_row + 1) / 2 + block_column;
}

/// Calls `visit(block row, block column)` for each of them.
template <class Visit>
QDELTA_DEVICE void for_each_lower(Visit visit) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int j = 0; j <= i; ++j) visit(i, j);
  }
}

/// What rounding took from T, as each lane's fragments.
struct Refinement {
  uint4 blocks[kLowerBlocks][kWarp];
};

/// x_iᵀ D_ij k_j and q_iᵀ D_ij k_j with per-key decay, as each lane's blocks, and the squared
/// norms.
struct StoredGram {
  struct alignas(16) Lane {
    Block block;
  };
  Lane xk[kLowerBlocks][kWarp], qk[kLowerBlocks][kWarp];
  float q_squares[kChunk], k_squares[kChunk];
};

/// A chunk's raw vectors in shared memory. Where x is k, the two are one tile.
template <class T>
struct Vectors {
  Tile<T> x, q, k;
};

/// What a sweep is for. A backward pass replays the states, and carries their gradients in reverse.
enum class Role : int { forward, replay, reverse };

struct Plan {
  Division division;
  Pieces chunks;
  Pieces segments;
  int key_panels;
  int value_panels;
  int sweeps;         ///< that run side by side
  int reader;         ///< which of the query heads that share a state
  bool keeps_states;  ///< only the last reader does

  int record_bytes;
  std::byte* records;       ///< [chunks, Hv]
  Refinement* refinements;  ///< [chunks, Hv]
  Factors* factors;         ///< [chunks, Hv], if a backward pass wants them
  /// If a backward pass wants them, the state with which the sweep comes to each chunk:
  /// [chunks, Hv, value panels, key panels] sheets.
  std::byte* checkpoints;

  /// With per-key decay, Γ x, Γ q and K̂ stand in for x, q and k: [B, T, Hv, K].
  MutableView decayed_x, decayed_q, decayed_k;
  StoredGram* grams;  ///< [chunks, Hv]

  /// For each whole segment that another follows, S_out = M S_in + N: [segments, Hv, K, columns].
  /// The columns hold N, which S_out replaces; then M; then a first segment's S_in.
  MutableView maps;

  [[nodiscard]] QDELTA_DEVICE int map_column() const { return kPanel * value_panels; }
  [[nodiscard]] QDELTA_DEVICE int entry_column() const {
    return kPanel * (value_panels + key_panels);
  }
  /// Whole segments do not overlap, so where they start numbers them.
  [[nodiscard]] QDELTA_DEVICE Index map_of(const Problem& p, const Sequence& whole,
                                           int index) const {
    return (whole.row * p.shape.tokens + whole.begin) / segments.tokens + index;
  }
  [[nodiscard]] QDELTA_DEVICE Record& record(Index number) const {
    return *reinterpret_cast<Record*>(records + number * record_bytes);
  }
  [[nodiscard]] QDELTA_DEVICE std::byte* checkpoint(Index record, int value_panel) const {
    return checkpoints + (record * value_panels + value_panel) * key_panels * kPanelBytes;
  }
};

}  // namespace qdelta::detail::gpu
