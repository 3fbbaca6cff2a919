// The inner products within a chunk, for j ≤ i, in the registers of one warp.
#pragma once

#include "qdelta/cuda/chunk/gram_weights.cuh"

namespace qdelta::detail::gpu {

/// Adds the squared norms of a panel's rows.
template <class T>
QDELTA_DEVICE void add_squares(Tile<T> panel, float* squares) {
#pragma unroll
  for (int row = 0; row < kChunk; row += 16) {
    Block products{};
#pragma unroll
    for (int key = 0; key < kPanel; key += 16) {
      const Fragment<T> rows = panel.load(row, key);
      multiply_add(products, rows, rows);
    }
    products.put_diagonal(squares + row, true);
  }
}

/// X Kᵀ and Q Kᵀ of the raw vectors.
struct Gram {
  Block xk[kLowerBlocks], qk[kLowerBlocks];

  template <class T>
  QDELTA_DEVICE void add_panel(const Vectors<T>& in) {
#pragma unroll 2
    for (int key = 0; key < kPanel; key += 16) {
      Fragment<T> k[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        k[i] = in.k.load_right(16 * i, key);
        const Fragment<T> x = in.x.load(16 * i, key);
        const Fragment<T> q = in.q.load(16 * i, key);
#pragma unroll
        for (int j = 0; j <= i; ++j) {
          multiply_add(xk[lower(i, j)], x, k[j]);
          multiply_add(qk[lower(i, j)], q, k[j]);
        }
      }
    }
  }

  /// Those of per-key decay, which a kernel of their own has computed.
  QDELTA_DEVICE void load(const StoredGram& from, GramWeights& weights) {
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
