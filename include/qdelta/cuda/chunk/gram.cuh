// The inner products within a chunk, for j ≤ i, in the registers of one warp.
#pragma once

#include "qdelta/cuda/chunk/gram_weights.cuh"

namespace qdelta::detail::gpu {

/// Adds the squared norms of the rows, over the first `kKeys` columns.
template <int kSide, int kKeys, class T>
QDELTA_DEVICE void add_squares(Tile<T> vectors, float* squares) {
#pragma unroll
  for (int row = 0; row < 16 * kSide; row += 32) {
    Block products[2] = {};
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int b = 0; b < 2; ++b) {
        const Fragment<T> rows = vectors.load(row + 16 * b, key);
        multiply_add(products[b], rows, rows);
      }
    }
#pragma unroll
    for (int b = 0; b < 2; ++b) products[b].put_diagonal(squares + row + 16 * b, true);
  }
}

/// The inner products of sixteen rows with their counterparts, without the tensor cores.
struct RowProducts {
  float sums[2];

  QDELTA_DEVICE void add(const Block& a, const Block& b) {
#pragma unroll
    for (int e = 0; e < 8; ++e) sums[e / 2 % 2] += a[e] * b[e];
  }
  /// Each in all of its row.
  [[nodiscard]] QDELTA_DEVICE Block totals() const {
    const float2 rows = Block{{sums[0], 0, sums[1]}}.row_sums();
    return Block::of([&](int e) { return (e & 2) != 0 ? rows.y : rows.x; });
  }
  QDELTA_DEVICE void put(float* numbers) const {
    Block{{sums[0], 0, sums[1]}}.put_row_sums(numbers);
  }
};

/// X Kᵀ and Q Kᵀ of the raw vectors.
template <int kSide>
struct Gram {
  Block xk[lower(kSide, 0)], qk[lower(kSide, 0)];

  /// `visit(i, q)` sees each fragment of the queries.
  template <int kKeys, bool kWithX, class T, class Visit>
  QDELTA_DEVICE void add_keys(const Vectors<T>& in, Visit visit) {
    constexpr int kUnrolled = kSide > 2 ? 2 : kKeys / 16;
#pragma unroll kUnrolled
    for (int key = 0; key < kKeys; key += 16) {
      Fragment<T> k[kSide];
#pragma unroll
      for (int i = 0; i < kSide; ++i) {
        k[i] = in.k.load_right(16 * i, key);
        const Fragment<T> x = in.x.load(16 * i, key);
        const Fragment<T> q = in.q.load(16 * i, key);
#pragma unroll
        for (int j = 0; j <= i; ++j) {
          if (kWithX) multiply_add(xk[lower(i, j)], x, k[j]);
          multiply_add(qk[lower(i, j)], q, k[j]);
        }
        visit(i, q);
      }
    }
  }

  /// Those of per-key decay, which a kernel of their own has computed.
  QDELTA_DEVICE void load(const StoredGram& from, GramWeights<kChunk>& weights) {
#pragma unroll
    for (int b = 0; b < kLowerBlocks; ++b) {
      xk[b] = StoredGram::Lane(from.xk[b][lane_id()]).block;
      qk[b] = StoredGram::Lane(from.qk[b][lane_id()]).block;
    }
    for (const int i : {lane_id(), lane_id() + kWarp}) {
      weights.q_norm[i] = from.q_squares[i];
      weights.k_norm[i] = from.k_squares[i];
    }
  }
};

}  // namespace qdelta::detail::gpu
