// Takes a chunk's gradients back through one decay per head.
#pragma once

#include "qdelta/cpu/backward/state_products.hpp"

namespace qdelta::detail::cpu {

/// The decays are numbers here, so the sums over tokens are triangular matrix products.
template <class S>
class ThroughHeadDecay {
  using Real = typename S::Real;
  using Vec = typename S::Vec;

 public:
  ThroughHeadDecay(const Chunk<S>& chunk, const StateProducts<S>& products, const Problem& problem,
                   Arena& arena)
      : chunk_(chunk),
        products_(products),
        width_(round_up(problem.shape.key_dim, S::kLanes)),
        to_pairs_(arena.take_rows<Real>(2 * chunk_size(problem), chunk_size(problem))),
        to_keys_(arena.take_rows<Real>(2 * chunk_size(problem), chunk_size(problem))),
        spanning_(arena.take<Real>(chunk_size(problem))) {}

  /// Turns `d_decayed_pairs` into dx and dq, and `d_decayed_keys` into dk. dg is one number for
  /// each token.
  void run(Real* d_log_decay) const {
    sum_spanning_terms(d_log_decay);
    set_weights();
    const Index count = chunk_.count;
    for_each_strip<S>(width_, [&]<int kVectors>(Index d, Constant<kVectors>) {
      for_each_tile<2>(count, [&]<int kTokens>(Index first, Constant<kTokens>) {
        pairs_tile<kTokens, kVectors>(first, d);
      });
      for_each_tile<4>(count, [&]<int kTokens>(Index first, Constant<kTokens>) {
        keys_tile<kTokens, kVectors>(first, d);
      });
    });
  }

 private:
  /// dg_t sums the terms whose decay spans token t. All have α_t in them, so it keeps its relative
  /// precision however strong that gate is.
  void sum_spanning_terms(Real* d_log_decay) const {
    const Chunk<S>& c = chunk_;
    const StateProducts<S>& p = products_;
    Vec whole = S::zero();
    for (Index d = 0; d < width_; d += S::kLanes) whole += S::load(p.d_whole_decay + d);
    Real from_state = c.state_decay.whole[0] * S::sum(whole);
    for (Index j = 0; j < c.count; ++j) {  // through D_Cj k_j
      spanning_[j] = c.until_end[j] * S::dot(c.keys[j], p.d_decayed_keys[j], width_);
    }
    for (Index i = c.count - 1; i >= 0; --i) {
      const Real* query = c.pairs[2 * i + 1];
      const Real* d_minus_x = p.d_decayed_pairs[2 * i];
      Vec own =
          S::products(query, p.d_decayed_pairs[2 * i + 1], width_);  // through Γ_i q_i, Γ_i x_i
      if (c.erases()) own -= S::products(c.pairs[2 * i], d_minus_x, width_);
      if (c.lambda != nullptr) own -= Vec(c.lambda[i]) * S::products(query, d_minus_x, width_);
      from_state += c.since_start[i] * S::sum(own);

      Vec from_tokens = S::zero();
      for (Index j = 0; j < i; j += S::kLanes) {  // through M_ij and P_ij
        Vec terms = S::load(spanning_ + j);
        for (const Index row : {2 * i, 2 * i + 1}) {
          terms = S::fma(S::load(p.d_scores[row] + j), S::load(c.scores[row] + j), terms);
        }
        S::store(spanning_ + j, terms);
        from_tokens += lanewise::select(S::count_from(j) < Vec(Real(i)), terms, S::zero());
      }
      d_log_decay[i] = from_state + S::sum(from_tokens);
    }
  }

  /// dM_ij D_ij and dP_ij D_ij; and the same as weights of e_i and q_i, for x = e + λq.
  void set_weights() const {
    const Chunk<S>& c = chunk_;
    for (Index i = 0; i < c.count; ++i) {
      for (Index j = 0; j <= i; j += S::kLanes) {
        const Vec ratio = S::load(c.ratios[i] + j);
        const Vec erasing =
            c.erases() ? -(ratio * S::load(products_.d_scores[2 * i] + j)) : S::zero();
        const Vec reading = ratio * S::load(products_.d_scores[2 * i + 1] + j);
        S::store(to_pairs_[2 * i] + j, erasing);
        S::store(to_pairs_[2 * i + 1] + j, reading);
        S::store(to_keys_[2 * i] + j, erasing);
        S::store(to_keys_[2 * i + 1] + j,
                 c.lambda != nullptr ? S::fma(Vec(c.lambda[i]), erasing, reading) : reading);
      }
    }
  }

  /// dx_i = Γ_i dX̄_i + Σ_{j<i} dM_ij D_ij k_j, and dq_i = Γ_i dQ̄_i + Σ_{j≤i} dP_ij D_ij k_j
  template <int kTokens, int kVectors>
  QDELTA_CPU_INLINE void pairs_tile(Index first, Index d) const {
    const Rows<Real> own = products_.d_decayed_pairs.from(2 * first, d);
    const Rows<Real> weights = to_pairs_.from(2 * first);
    const Rows<Real> keys = chunk_.keys.from(0, d);
    Tile<S, 2 * kTokens, kVectors> tile;
    tile.add_product(as_left(weights), keys, first);
    QDELTA_UNROLL
    for (int j = 0; j < kTokens; ++j) {
      QDELTA_UNROLL
      for (int row = 2 * j + 1; row < 2 * kTokens; ++row) {
        tile.add_row(row, weights[row][first + j], keys[first + j]);
      }
      tile.add_row(2 * j, -chunk_.since_start[first + j], own[2 * j]);
      tile.add_row(2 * j + 1, chunk_.since_start[first + j], own[2 * j + 1]);
    }
    tile.store(own);
  }

  /// dk_j = D_Cj dK̂_j + Σ_{i≥j} dP_ij D_ij q_i + Σ_{i>j} dM_ij D_ij x_i
  template <int kTokens, int kVectors>
  QDELTA_CPU_INLINE void keys_tile(Index first, Index d) const {
    const Rows<Real> own = products_.d_decayed_keys.from(first, d);
    const Rows<Real> weights = to_keys_.from(2 * first, first);
    const Rows<Real> pairs = chunk_.pairs.from(2 * first, d);
    Tile<S, kTokens, kVectors> tile;
    tile.add_product(as_left_transposed(weights.from(2 * kTokens)), pairs.from(2 * kTokens),
                     2 * (chunk_.count - first - kTokens));
    QDELTA_UNROLL
    for (int j = 0; j < kTokens; ++j) {
      tile.add_row(j, chunk_.until_end[first + j], own[j]);
      tile.add_row(j, to_pairs_[2 * (first + j) + 1][first + j], pairs[2 * j + 1]);
      QDELTA_UNROLL
      for (int row = 2 * j + 2; row < 2 * kTokens; ++row) {
        tile.add_row(j, weights[row][j], pairs[row]);
      }
    }
    tile.store(own);
  }

  const Chunk<S>& chunk_;
  const StateProducts<S>& products_;
  Index width_;
  Rows<Real> to_pairs_;  ///< 2C × C
  Rows<Real> to_keys_;   ///< 2C × C
  Real* spanning_;  ///< C: for each j, the terms whose decay runs from j past the current token
};

}  // namespace qdelta::detail::cpu
