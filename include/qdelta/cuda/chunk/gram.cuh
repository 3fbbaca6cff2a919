// The inner products within a chunk, for j ≤ i, in the registers of one warp.
#pragma once

#include "qdelta/cuda/chunk/gram_weights.cuh"

namespace qdelta::detail::gpu {

/// Adds the squared norms of a chunk's rows, over the first `kKeys` columns.
template <int kKeys, class T>
QDELTA_DEVICE void add_squares(Tile<T> vectors, float (&squares)[kChunk]) {
#pragma unroll
  for (int row = 0; row < kChunk; row += 32) {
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

/// The same in the fused kernel, where the tensor cores are seldom free. Each lane has a row.
template <int kKeys, class T>
QDELTA_DEVICE void add_squares(Tile<T> vectors, float (&squares)[kFusedChunk]) {
  float sums[4] = {};
#pragma unroll 4
  for (unsigned key = 0; key < kKeys; key += 8) {
    const auto own = *reinterpret_cast<AlignedVector<T, 8>*>(vectors.at(0, key, lane_id(), 0));
#pragma unroll
    for (int e = 0; e < 8; ++e) sums[e % 4] += own[e] * own[e];
  }
  squares[lane_id()] += (sums[0] + sums[1]) + (sums[2] + sums[3]);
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

  /// Eight rows of X over the same rows of Q make one operand, so that no product lies wholly above
  /// the diagonal.
  template <int kKeys, class T>
  QDELTA_DEVICE void add_products(const Vectors<T>& in) {
    constexpr int kUnrolled = kSide > 2 ? 2 : kKeys / 16;
#pragma unroll kUnrolled
    for (int key = 0; key < kKeys; key += 16) {
      Fragment<T> k[kSide];
#pragma unroll
      for (int i = 0; i < 2 * kSide; ++i) {
        if (i % 2 == 0) k[i / 2] = in.k.load_right(8 * i, key);
        const Fragment<T> readers = in.x.load_over(in.q, 8 * i, key);
#pragma unroll
        for (int j = 0; j <= i; ++j) add_product(i, j, readers, k[j / 2]);
      }
    }
  }

  /// Q Kᵀ alone.
  template <int kKeys, class T>
  QDELTA_DEVICE void add_query_products(const Vectors<T>& in) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      Fragment<T> q[kSide], k[kSide];
#pragma unroll
      for (int i = 0; i < kSide; ++i) {
        q[i] = in.q.load(16 * i, key);
        k[i] = in.k.load_right(16 * i, key);
      }
      for_each_lower<kSide>([&](int i, int j) { multiply_add(qk[lower(i, j)], q[i], k[j]); });
    }
  }

 private:
  /// Adds to the 8 × 8 numbers from (8 i, 8 j) of both matrices.
  template <class T>
  QDELTA_DEVICE void add_product(int i, int j, const Fragment<T>& readers, const Fragment<T>& k) {
    float* const of_x = xk[lower(i / 2, j / 2)].values + i % 2 * 2 + j % 2 * 4;
    float* const of_q = qk[lower(i / 2, j / 2)].values + i % 2 * 2 + j % 2 * 4;
    float sums[] = {of_x[0], of_x[1], of_q[0], of_q[1]};
    ptx::mma<T>(sums, readers.words, k.words[j % 2], k.words[j % 2 + 2]);
    of_x[0] = sums[0], of_x[1] = sums[1], of_q[0] = sums[2], of_q[1] = sums[3];
  }
};

}  // namespace qdelta::detail::gpu
