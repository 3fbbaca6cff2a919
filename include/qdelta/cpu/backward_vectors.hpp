// The rest of a chunk's backward pass: through the decays, to q, k, x, λ and g.
#pragma once

#include "qdelta/cpu/backward_state.hpp"

namespace qdelta::detail::cpu {

/// Keys are independent here, so the work goes one vector of keys at a time. One decay per head is
/// taken as the same α for every key.
template <class S>
class VectorGradients {
  using Real = typename S::Real;
  using Vec = typename S::Vec;

 public:
  Rows<Real> q, k, x;    ///< C × K. Those of q and k include what reaches them through x
  Rows<Real> log_decay;  ///< C × K
  Real* head_decay;      ///< C: the sums of those rows
  Real* lambda;          ///< C

  VectorGradients(const Chunk<S>& chunk, const StateProducts<S>& products, const Problem& problem,
                  Arena& arena)
      : chunk_(chunk),
        products_(products),
        problem_(problem),
        width_(round_up(problem.shape.key_dim, S::kLanes)) {
    const Index size = round_up(chunk_size(problem), S::kLanes);
    q = arena.take_rows<Real>(size, width_);
    k = arena.take_rows<Real>(size, width_);
    x = arena.take_rows<Real>(size, width_);
    log_decay = arena.take_rows<Real>(size, width_);
    head_decay = arena.take<Real>(size);
    lambda = arena.take<Real>(size);
    alpha_ = chunk.per_key() ? chunk.alpha : arena.take_rows<Real>(size, width_);
  }

  void compute() {
    const Chunk<S>& c = chunk_;
    for (Index i = 0; !c.per_key() && i < c.count; ++i) {
      Pack<S>::fill(alpha_.from(i), 1, width_, i == 0 ? c.since_start[0] : c.ratios[i][i - 1]);
    }
    for (Index d = 0; d < width_; d += S::kLanes) {
      between_tokens(d);
      through_states(d);
    }
    for (Index i = 0; i < c.count; ++i) finish_token(i);
  }

 private:
  /// Through x_iᵀ D_ij k_j and q_iᵀ D_ij k_j for j < i, and through Γ_i x_i and Γ_i q_i.
  void between_tokens(Index d) const {
    const Rows<Real> pairs = chunk_.pairs.from(0, d);
    const Rows<Real> keys = chunk_.keys.from(0, d);
    const Rows<Real> alpha = alpha_.from(0, d);
    const Rows<Real> d_keys = k.from(0, d);
    for (Index i = 0; i < chunk_.count; ++i) {
      const Vec minus_x = -S::load(pairs[2 * i]);
      const Vec query = S::load(pairs[2 * i + 1]);
      const Real* d_erasing = products_.d_mixing[2 * i];
      const Real* d_reading = products_.d_mixing[2 * i + 1];
      Vec d_minus_x = S::zero();
      Vec d_query = S::zero();
      Vec decay = S::load(alpha[i]);  // D_ij, and in the end Γ_i
      for (Index j = i - 1; j >= 0; --j) {
        const Vec erasing(d_erasing[j]);
        const Vec reading(d_reading[j]);
        const Vec key = decay * S::load(keys[j]);
        d_minus_x = S::fma(erasing, key, d_minus_x);
        d_query = S::fma(reading, key, d_query);
        const Vec pull = S::fma(erasing, minus_x, reading * query);
        S::store(d_keys[j], S::fma(decay, pull, S::load(d_keys[j])));
        decay *= S::load(alpha[j]);
      }
      S::store(x[i] + d, -S::fma(decay, S::load(products_.d_entering[2 * i] + d), d_minus_x));
      S::store(q[i] + d, S::fma(decay, S::load(products_.d_entering[2 * i + 1] + d), d_query));
      S::store(d_keys[i], S::zero());
    }
  }

  /// Through D_Cj k_j and Γ_C, and to g: g_t is in every decay that spans token t. Terms with no
  /// decay in them stay out of its sums, where they would cancel and leave their rounding behind.
  void through_states(Index d) const {
    const Chunk<S>& c = chunk_;
    Vec later = S::load(c.whole_decay + d) * S::load(products_.d_whole_decay + d);
    Vec until_end(Real(1));
    for (Index i = c.count - 1; i >= 0; --i) {
      const Vec key = S::load(c.keys[i] + d);
      const Vec query = S::load(c.pairs[2 * i + 1] + d);
      const Vec d_key = S::load(k[i] + d);
      const Vec d_query = S::load(q[i] + d);
      later += S::fma(S::load(c.pairs[2 * i] + d), S::load(x[i] + d),
                      S::fma(query, d_query, -(key * d_key)));
      S::store(log_decay[i] + d, later);

      const Vec leaving = until_end * S::load(products_.d_leaving[i] + d);
      const Vec diagonal(products_.d_mixing[2 * i + 1][i]);
      S::store(products_.d_leaving[i] + d, key * leaving);
      S::store(k[i] + d, S::fma(diagonal, query, d_key + leaving));
      S::store(q[i] + d, S::fma(diagonal, key, d_query));
      until_end *= S::load(alpha_[i] + d);
    }
    Vec earlier = S::zero();
    for (Index i = 1; i < c.count; ++i) {
      earlier += S::load(products_.d_leaving[i - 1] + d);
      S::store(log_decay[i] + d, S::load(log_decay[i] + d) + earlier);
    }
  }

  void finish_token(Index i) const {
    const Chunk<S>& c = chunk_;
    const Real* query = c.pairs[2 * i + 1];
    if (!c.per_key()) {
      Vec total = S::zero();
      for (Index d = 0; d < width_; d += S::kLanes) total += S::load(log_decay[i] + d);
      head_decay[i] = S::sum(total);
    }
    if (c.erases() && !problem_.x) S::add(k[i], 1, x[i], width_);
    if (c.lambda != nullptr) {  // x = k + λq
      S::add(q[i], c.lambda[i], x[i], width_);
      lambda[i] = S::dot(query, x[i], width_);
    }
    if (!problem_.l2norm) return;
    through_normalisation(q[i], query, c.query_factors[i]);
    through_normalisation(k[i], c.keys[i], c.key_factors[i]);
  }

  /// For â = factor · a:  da = factor (dâ − â (â·dâ)).
  void through_normalisation(Real* gradient, const Real* unit, Real factor) const {
    S::add(gradient, -S::dot(unit, gradient, width_), unit, width_);
    S::scale(gradient, factor, gradient, width_);
  }

  const Chunk<S>& chunk_;
  const StateProducts<S>& products_;
  const Problem& problem_;
  Index width_;
  Rows<Real> alpha_;
};

}  // namespace qdelta::detail::cpu
