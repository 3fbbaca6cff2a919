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
    for (Index d = 0; d < width_; d += S::kLanes) through_decays(d);
    for (Index i = 0; i < c.count; ++i) finish_token(i);
  }

 private:
  /// From the last token to the first. By token i's turn, d_keys[j] holds just what k_j gets
  /// through decays that span token i. So dg_i sums only terms that have α_i in them, and keeps its
  /// relative precision however strong that gate is.
  void through_decays(Index d) const {
    const Chunk<S>& c = chunk_;
    const Rows<Real> keys = c.keys.from(0, d);
    const Rows<Real> alpha = alpha_.from(0, d);
    const Rows<Real> d_keys = k.from(0, d);
    Vec until_end(Real(1));
    for (Index j = c.count - 1; j >= 0; --j) {  // through D_Cj k_j
      S::store(d_keys[j], until_end * S::load(products_.d_leaving[j] + d));
      until_end *= S::load(alpha[j]);
    }

    Vec from_state = S::load(c.whole_decay + d) * S::load(products_.d_whole_decay + d);
    for (Index i = c.count - 1; i >= 0; --i) {
      const Vec minus_x = -S::load(c.pairs[2 * i] + d);
      const Vec query = S::load(c.pairs[2 * i + 1] + d);
      const Real* d_erasing = products_.d_mixing[2 * i];
      const Real* d_reading = products_.d_mixing[2 * i + 1];
      S::store(d_keys[i], S::fma(Vec(d_reading[i]), query, S::load(d_keys[i])));
      Vec d_query = Vec(d_reading[i]) * S::load(keys[i]);
      Vec d_minus_x = S::zero();
      Vec from_tokens = S::zero();
      Vec decay = S::load(alpha[i]);        // D_ij, and in the end Γ_i
      for (Index j = i - 1; j >= 0; --j) {  // through x_iᵀ D_ij k_j and q_iᵀ D_ij k_j
        const Vec erasing = decay * Vec(d_erasing[j]);
        const Vec reading = decay * Vec(d_reading[j]);
        const Vec key = S::load(keys[j]);
        const Vec d_key = S::fma(erasing, minus_x, S::fma(reading, query, S::load(d_keys[j])));
        S::store(d_keys[j], d_key);
        d_minus_x = S::fma(erasing, key, d_minus_x);
        d_query = S::fma(reading, key, d_query);
        from_tokens = S::fma(key, d_key, from_tokens);
        decay *= S::load(alpha[j]);
      }
      // Through Γ_i x_i and Γ_i q_i.
      const Vec erased = decay * S::load(products_.d_entering[2 * i] + d);
      const Vec read = decay * S::load(products_.d_entering[2 * i + 1] + d);
      from_state = S::fma(minus_x, erased, S::fma(query, read, from_state));
      S::store(x[i] + d, -(d_minus_x + erased));
      S::store(q[i] + d, d_query + read);
      S::store(log_decay[i] + d, from_state + from_tokens);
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
