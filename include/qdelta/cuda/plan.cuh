// What the kernels of a chunked call share: who does which tokens, and what they hand each other.
#pragma once

#include "qdelta/cuda/tile.cuh"

namespace qdelta::detail::gpu {

/// The part of a chunk's equations that does not depend on the state. With raw x, q and k as rows,
///
///     R = V − Diag(x_weight) X S − Diag(q_weight) Q S        Z = T R
///     O = Diag(out_weight) Q S + P Z                         S ← γ S + Kᵀ Diag(write_weight) Z
///
/// T = (I + A)⁻¹ Diag(β). Norms, λ, the scale and a head's decay are all in T, P and the weights.
struct Record {
  std::byte triangles[96 * kRowBytes];  ///< T and P as a tile: see `Triangle`
  float x_weight[kChunk];
  float q_weight[kChunk];
  float out_weight[kChunk];
  float write_weight[kChunk];
  int refined;                         ///< whether T has a `Refinement`
  alignas(128) float gamma[kMaxKeys];  ///< for each key; a stored record ends after the last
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

/// The `index`-th chunk or segment of a sequence.
struct Piece {
  int sequence;  ///< negative for none
  int index;
  int first_chunk;  ///< the number of the sequence's first chunk among all
};

/// The chunks, or the segments, of all sequences.
struct Pieces {
  Index tokens;  ///< in each but a sequence's last
  Index count;   ///< for packed sequences, an upper bound
  Piece* table;  ///< for packed sequences

  [[nodiscard]] QDELTA_DEVICE Piece at(const Problem& p, unsigned number) const {
    if (p.cu_seqlens) return table[number];
    const unsigned each = static_cast<unsigned>(count) / static_cast<unsigned>(p.shape.sequences);
    const auto n = static_cast<int>(number / each);
    return {n, static_cast<int>(number % each),
            n * static_cast<int>(ceil_div(p.shape.tokens, kChunk))};
  }

  [[nodiscard]] QDELTA_DEVICE Sequence cut(Sequence sequence, int index) const {
    sequence.begin += index * tokens;
    sequence.end = min_of(sequence.end, sequence.begin + tokens);
    return sequence;
  }
};

struct Plan {
  Division division;
  Pieces chunks;
  Pieces segments;
  int key_panels;
  int value_panels;
  int reader;         ///< which of the query heads that share a state
  bool keeps_states;  ///< only the last reader does

  int record_bytes;
  std::byte* records;       ///< [chunks, Hv]
  Refinement* refinements;  ///< [chunks, Hv]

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
};

/// The chunk and the head that a record is for. A negative slot means that there is none.
struct ChunkJob {
  Sequence chunk{0, 0, 0, -1};
  int head;

  QDELTA_DEVICE ChunkJob(const Problem& p, const Plan& plan, unsigned record) {
    const auto heads = static_cast<unsigned>(p.shape.value_heads);
    head = static_cast<int>(record % heads);
    if (record / heads >= plan.chunks.count) return;
    const Piece piece = plan.chunks.at(p, record / heads);
    if (piece.sequence >= 0)
      chunk = plan.chunks.cut(guarded_sequence(p, piece.sequence), piece.index);
  }
};

/// Lists the pieces of packed sequences, in any order. One block does it all.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    list_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan plan) {
  __shared__ unsigned long long chunks_listed, segments_listed;
  ptx::follow_previous_kernel();
  if (threadIdx.x == 0) chunks_listed = segments_listed = 0;
  for (Index i = threadIdx.x; i < plan.chunks.count; i += kThreads) plan.chunks.table[i] = {-1};
  for (Index i = threadIdx.x; i < plan.segments.count; i += kThreads) plan.segments.table[i] = {-1};
  __syncthreads();
  for (auto n = static_cast<int>(threadIdx.x); n < p.shape.sequences; n += kThreads) {
    const Sequence sequence = guarded_sequence(p, n);
    if (!plan.division.chunked(sequence)) continue;
    const Index chunks = ceil_div(sequence.length(), kChunk);
    const Index segments = ceil_div(sequence.length(), plan.segments.tokens);
    const auto chunk = static_cast<Index>(atomicAdd(&chunks_listed, chunks));
    const auto segment = static_cast<Index>(atomicAdd(&segments_listed, segments));
    // Only bounds that go backwards can give more than there is room for.
    if (chunk + chunks > plan.chunks.count || segment + segments > plan.segments.count) continue;
    const auto first = static_cast<int>(chunk);
    for (int i = 0; i < chunks; ++i) plan.chunks.table[chunk + i] = {n, i, first};
    for (int i = 0; i < segments; ++i) plan.segments.table[segment + i] = {n, i, first};
  }
}

}  // namespace qdelta::detail::gpu
