// The rest of a chunk's backward pass: through the decays, to q, k, x, λ and g.
#pragma once

#include "qdelta/cpu/backward/head_decay.hpp"
#include "qdelta/cpu/backward/key_decay.hpp"

namespace qdelta::detail::cpu {

/// Works in place, on what `StateProducts` has left.
template <class S>
class VectorGradients {
  using Real = typename S::Real;

 public:
  Rows<Real> log_decay;  ///< C × K, or 1 × C for a decay per head
  Real* lambda;          ///< C

  VectorGradients(const Chunk<S>& chunk, const StateProducts<S>& products, const Problem& problem,
                  Arena& arena)
      : chunk_(chunk),
        products_(products),
        problem_(problem),
        width_(round_up(problem.shape.key_dim, S::kLanes)),
        through_head_decay_(chunk, products, problem, arena) {
    const Index size = chunk_size(problem);
    log_decay =
        chunk.per_key() ? arena.take_rows<Real>(size, width_) : arena.take_rows<Real>(1, size);
    lambda = arena.take<Real>(size);
  }

  /// C × K. Those of q and k include what reaches them through x.
  [[nodiscard]] Rows<Real> q() const { return products_.d_decayed_pairs.alternate(1); }
  [[nodiscard]] Rows<Real> k() const { return products_.d_decayed_keys; }
  [[nodiscard]] Rows<Real> x() const { return products_.d_decayed_pairs.alternate(0); }

  void compute() const {
    if (chunk_.per_key()) {
      for (Index d = 0; d < width_; d += S::kLanes) {
        through_key_decay(chunk_, products_, d, log_decay);
      }
    } else {
      through_head_decay_.run(log_decay[0]);
    }
    for (Index i = 0; i < chunk_.count; ++i) finish_token(i);
  }

 private:
  void finish_token(Index i) const {
    const Chunk<S>& c = chunk_;
    const Real* query = c.pairs[2 * i + 1];
    if (c.erases() && !problem_.x) S::add(k()[i], 1, x()[i], width_);
    if (c.lambda != nullptr) {  // x = k + λq
      S::add(q()[i], c.lambda[i], x()[i], width_);
      lambda[i] = S::dot(query, x()[i], width_);
    }
    if (!problem_.l2norm) return;
    through_normalisation(q()[i], query, c.query_factors[i]);
    through_normalisation(k()[i], c.keys[i], c.key_factors[i]);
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
  ThroughHeadDecay<S> through_head_decay_;
};

}  // namespace qdelta::detail::cpu
