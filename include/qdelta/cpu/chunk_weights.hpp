// A chunk's triangular solve as two matrices in bf16, so that a matrix unit can do it.
#pragma once

#include "qdelta/cpu/chunk.hpp"

namespace qdelta::detail::cpu {

/// With R = V − X̄ S and T = (I + A)⁻¹ Diag(β), a chunk has Z = T R and P Z = (P T) R. Both T and
/// P T come from forward substitution in f32. Every public `Rows<float>` has pairs of bf16.
template <class S, class Products>
class ChunkWeights {
  using Vec = typename S::Vec;
  static constexpr int kLanes = S::kLanes;
  static constexpr Index kBlock = kMatrixChunk;
  static constexpr Index kHalf = kBlock / 2;

 public:
  Rows<float> to_output;  ///< C × C/2: scale · P T
  Rows<float> to_state;   ///< C × C/2: Diag(`until_end`) T
  /// 2 if the error of rounding `to_state` follows below it. On repeated keys its entries are large
  /// and cancel, and their errors would stay in the state.
  Index state_parts = 1;

  explicit ChunkWeights(Arena& arena)
      : to_output{arena.take<float>(kBlock * kHalf), kHalf},
        to_state{arena.take<float>(2 * kBlock * kHalf), kHalf} {}

  /// `exact` is scratch of 2C × C, for the rows of T and of P T in turn.
  void form(const Chunk<S>& chunk, float scale, Rows<float> exact) {
    const Index count = chunk.count;
    for (Index first = 0; first < count; first += kTokens) {
      for (Index column = 0; column <= first; column += kLanes) {
        substitute(chunk, first, column, exact);
      }
    }
    Vec squares = S::zero();
    float on_diagonal = 0;
    for_each_pair_of_vectors(chunk, exact.alternate(0), [&](Index i, Index at, Vec a, Vec b) {
      const Vec decay(i < count ? chunk.until_end[i] : 0);
      a *= decay;
      b *= decay;
      squares += S::fma(a, a, b * b);
      S::store(to_state[i] + at, Products::pair_neighbours(a, b));
    });
    for (Index i = 0; i < count; ++i) {
      const float entry = chunk.until_end[i] * chunk.beta[i];
      on_diagonal += entry * entry;
    }
    for_each_pair_of_vectors(chunk, exact.alternate(1), [&](Index i, Index at, Vec a, Vec b) {
      S::store(to_output[i] + at, Products::pair_neighbours(Vec(scale) * a, Vec(scale) * b));
    });
    state_parts = S::sum(squares) > (1 + kMostOffDiagonal) * on_diagonal ? 2 : 1;
    if (state_parts == 1) return;
    for_each_pair_of_vectors(chunk, exact.alternate(0), [&](Index i, Index at, Vec a, Vec b) {
      const Vec decay(i < count ? chunk.until_end[i] : 0);
      const auto* rounded = reinterpret_cast<const bf16*>(to_state[i] + at);
      S::store(to_state[kBlock + i] + at,
               Products::pair_neighbours(S::fma(decay, a, -Convert<S>::load(rounded)),
                                         S::fma(decay, b, -Convert<S>::load(rounded + kLanes))));
    });
  }

 private:
  static constexpr int kTokens = 4;

  /// Calls `visit(row, pair, a, b)` with the entries that make each vector of pairs of a whole
  /// block.
  template <class Visit>
  static QDELTA_CPU_INLINE void for_each_pair_of_vectors(const Chunk<S>& chunk, Rows<float> lower,
                                                         const Visit& visit) {
    for (Index i = 0, count = chunk.count; i < kBlock; ++i) {
      const auto get = [&](Index at) QDELTA_INLINE_LAMBDA {
        return i < count && at <= i ? S::load(lower[i] + at) : S::zero();
      };
      QDELTA_UNROLL
      for (Index at = 0; at < kHalf; at += kLanes) visit(i, at, get(2 * at), get(2 * at + kLanes));
    }
  }

  /// One vector of the rows of T and of P T, for the tokens from `first`.
  static QDELTA_CPU_INLINE void substitute(const Chunk<S>& chunk, Index first, Index column,
                                           Rows<float> exact) {
    const Rows<float> scores = chunk.scores.from(2 * first);
    Tile<S, 2 * kTokens, 1> tile;
    const Vec token = S::count_from(column - first);
    QDELTA_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      tile.at[2 * i][0] = lanewise::select(token == Vec(float(i)), Vec(1.0F), S::zero());
    }
    tile.add_product(as_left(scores.from(0, column)), exact.alternate(0).from(column, column),
                     first - column);
    QDELTA_UNROLL
    for (int j = 0; j < kTokens; ++j) {
      tile.scale_row(2 * j, chunk.beta[first + j]);
      QDELTA_UNROLL
      for (int row = 2 * j + 1; row < 2 * kTokens; ++row) {
        tile.add_row(row, scores[row][first + j], tile.at[2 * j]);
      }
    }
    tile.store(exact.from(2 * first, column));
  }
};

}  // namespace qdelta::detail::cpu
