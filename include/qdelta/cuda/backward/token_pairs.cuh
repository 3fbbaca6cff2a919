// The sums over pairs of tokens in one chunk's gradients, with a decay for each key. One warp finds
// them for sixteen keys, from blocks whose rows are keys and whose columns are tokens.
#pragma once

#include "qdelta/cuda/backward/products.cuh"
#include "qdelta/cuda/tile/patch.cuh"

namespace qdelta::detail::gpu {

/// In shared memory: dO_i·U_j at (i, j) for j ≤ i, and dV_i·U_j at (j, i) for j < i.
struct TokenPairs {
  float* data;

  /// Rows are padded so that neither way of reading an operand has bank conflicts.
  QDELTA_INLINE static constexpr int offset(int row, int column) {
    return row * (kChunk + 8) + row / 4 * 8 + column;
  }
  QDELTA_DEVICE float& operator()(int row, int column) const { return data[offset(row, column)]; }
  /// The part whose corner is (row, column), both multiples of 8.
  [[nodiscard]] QDELTA_DEVICE TokenPairs from(int row, int column) const {
    return {data + offset(row, column)};
  }

  /// Where this lane's element e of a block lies, and where that of its transpose does.
  [[nodiscard]] QDELTA_DEVICE float& element(int e) const {
    return from((e & 2) * 4, (e & 4) * 2)(Block::row(0), Block::column(e % 2));
  }
  [[nodiscard]] QDELTA_DEVICE float& transposed_element(int e) const {
    return (&from((e & 4) * 2, (e & 2) * 4)(Block::column(0), Block::row(0)))[offset(e % 2, 0)];
  }
  /// The first 8 × 8 numbers, for a product that sums over their columns, or over their rows.
  [[nodiscard]] QDELTA_DEVICE Pair<float> over_columns() const {
    return reinterpret_cast<const Pair<float>&>(element(0));
  }
  [[nodiscard]] QDELTA_DEVICE Pair<float> over_rows() const {
    return {{transposed_element(0), transposed_element(1)}};
  }
  /// Of the first sixteen tokens, repeated in each row.
  [[nodiscard]] QDELTA_DEVICE Block diagonal() const {
    return Block::of([&](int e) {
      const TokenPairs half = from((e & 4) * 2, (e & 4) * 2);
      return (&half(Block::column(0), Block::column(0)))[offset(e % 2, e % 2)];
    });
  }
};

/// A block's vectors as they enter the terms: scale · q̂, −x and w = β k̂.
struct TermVectors {
  Block q, x, w;
};

/// A block's gradients: those of `TermVectors`, and that of g.
struct TermGradients {
  Block q, x, w, g;
};

/// The gradients of `TermVectors`, which start as the products with S and G. Unless the rule
/// erases, x and its gradient are left out.
template <bool kErases>
class PairSums {
 public:
  static constexpr int kBlocks = kChunk / 16;

  QDELTA_DEVICE PairSums(Products& products, TokenPairs pairs)
      : d_q_(products.out_s),
        d_x_(products.v_s),
        d_w_(products.u_g),
        g_s_(Block::of([&](int e) { return products.g_s[e / 2 % 2]; })),
        pairs_(pairs) {}

 protected:
  QDELTA_DEVICE static Block with_x(const Block& terms, const Block& of_x) {
    return kErases ? terms + of_x : terms;
  }

  /// Adds the terms between the eight tokens from i and the eight from j, in TF32. Where those are
  /// the same tokens, it takes only the pairs that `joins(later, earlier)`.
  template <class Joins>
  QDELTA_DEVICE void add_pairs(TokenPairs pairs, int i, int j, const Patch<float>& q,
                               const Patch<float>& x, const Patch<float>& w, Joins joins) {
    const auto add = [&](Block(&sums)[kBlocks], int token, const Patch<float>& a, Pair<float> b,
                         bool to_later) {
#pragma unroll
      for (int e = 0; e < 2 && i == j; ++e) {
        const int result = Block::row(0), other = Block::column(e);
        if (!(to_later ? joins(result, other) : joins(other, result))) b.values[e] = 0;
      }
      multiply_add_tf32(sums[token / 16].values + token % 16 / 2, a.values, b.values);
    };
    add(d_q_, i, w, pairs.from(i, j).over_columns(), true);
    add(d_w_, j, q, pairs.from(i, j).over_rows(), false);
    if (!kErases) return;
    add(d_x_, i, w, pairs.from(j, i).over_rows(), true);
    add(d_w_, j, x, pairs.from(j, i).over_columns(), false);
  }
  /// The same for all pairs of different tokens.
  QDELTA_DEVICE void add_pairs(int i, int j, const Patch<float>& q, const Patch<float>& x,
                               const Patch<float>& w) {
    add_pairs(pairs_, i, j, q, x, w, [](int later, int earlier) { return earlier < later; });
  }

  Block (&d_q_)[kBlocks], (&d_x_)[kBlocks], (&d_w_)[kBlocks];
  Block g_s_;  ///< this lane's part, for each key
  TokenPairs pairs_;
};

}  // namespace qdelta::detail::gpu
