// The part of a chunk that does not depend on the state: A, P and the decays.
#pragma once

#include "qdelta/cpu/packing.hpp"
#include "qdelta/simd/tile.hpp"

namespace qdelta::detail::cpu {

/// Decays between tokens are built from the g between them alone, never from the ratio or the
/// difference of two running totals, which g = −∞ or −1e6 would spoil.
template <class S>
class Chunk : public Packing<S> {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  static constexpr int kLanes = S::kLanes;

 public:
  using Packing<S>::pairs, Packing<S>::keys, Packing<S>::gram;

  Index count = 0;    ///< tokens
  Rows<Real> mixing;  ///< 2C × C: −x_iᵀ D_ij k_j and q_iᵀ D_ij k_j, for j ≤ i only
  Real* beta;         ///< C
  Real* lambda;       ///< C: x = e + λq. Null unless the rule is Q-Delta

  // One decay per head scales rows of the products, and leaves q and k to be shared among heads.
  // One per key has to go into the operands. Either way:
  Rows<Real> entering;  ///< 2C × K: with `since_start`, the rows Γ_i e_i and Γ_i q_i
  Real* since_start;    ///< C
  Rows<Real> leaving;   ///< C × K: with `until_end`, the rows D_Cj k_j
  Real* until_end;      ///< C
  Real* whole_decay;    ///< K: the diagonal of Γ_C
  Rows<Real> alpha;     ///< C × K, per key only
  Rows<Real> ratios;    ///< C × C: D_ij for j ≤ i, per head only

  Chunk(const Problem& problem, Arena& arena) : problem_(problem), operands_(problem) {
    const Index size = round_up(chunk_size(problem), kLanes);
    const Index width = operands_.key_width();
    keys_t_ = arena.take_rows<Real>(width, size);
    mixing = arena.take_rows<Real>(2 * size, size);
    beta = arena.take<Real>(size);
    lambda = problem.lambda ? arena.take<Real>(size) : nullptr;
    since_start = arena.take<Real>(size);
    until_end = arena.take<Real>(size);
    whole_decay = arena.take<Real>(width);
    if (per_key()) {
      entering = arena.take_rows<Real>(2 * size, width);
      leaving = arena.take_rows<Real>(size, width);
      alpha = arena.take_rows<Real>(size, width);
    } else {
      ratios = arena.take_rows<Real>(size, size);
      log_decay_ = arena.take<Real>(size);
    }
  }

  [[nodiscard]] bool per_key() const { return problem_.decay == Decay::per_key; }
  [[nodiscard]] bool erases() const { return problem_.eraser != Eraser::none; }

  /// Sets every member for some tokens of a value head and one of its readers.
  void prepare(const Packing<S>& packing, Tokens tokens, Index head, Index reader) {
    Packing<S>::operator=(packing);
    count = tokens.count;
    const bool new_gram = packing.update(problem_, tokens, head, reader);
    Operands<S>::read_gate(problem_.beta, tokens, head, 1, beta);
    if (lambda != nullptr) Operands<S>::read_gate(problem_.lambda, tokens, head, 0, lambda);
    if (new_gram) Pack<S>::transpose(keys, count, problem_.shape.key_dim, keys_t_);
    if (per_key()) {
      decay_per_key(tokens, head);
      if (new_gram) gram_per_key();
    } else {
      decay_per_head(tokens, head);
      if (new_gram) gram_per_head();
    }
    mix();
  }

  /// Queues what `prepare` would read.
  void prefetch(Prefetcher& ahead, const Packing<S>& packing, Tokens tokens, Index head,
                Index reader) const {
    packing.prefetch(ahead, problem_, tokens, head, reader);
    const View& g = problem_.log_decay.values;
    ahead.add(per_key() ? token_block(g, tokens, head) : gate_block(g, tokens, head));
    ahead.add(gate_block(problem_.beta.values, tokens, head));
    ahead.add(gate_block(problem_.lambda.values, tokens, head));
  }

 private:
  void decay_per_head(Tokens tokens, Index head) {
    entering = pairs;
    leaving = keys;
    Operands<S>::read_gate(problem_.log_decay, tokens, head, 0, log_decay_);
    double total = 0;
    for (Index i = 0; i < count; ++i) since_start[i] = static_cast<Real>(total += log_decay_[i]);
    Operands<S>::exponentiate(since_start, count);
    // Its error compounds from chunk to chunk, so this one is rounded once.
    Pack<S>::fill({whole_decay, 0}, 1, operands_.key_width(), Real(__builtin_exp(total)));

    for (Index j = 0; j < count; j += kLanes) {
      const Vec token = S::count_from(j);
      Vec exponent = S::zero();
      for (Index i = j; i < count; ++i) {  // log D_ij = g_{j+1} + … + g_i
        exponent += xsimd::select(token < Vec(Real(i)), Vec(log_decay_[i]), S::zero());
        S::store(ratios[i] + j, S::exp(exponent));
      }
      S::store(until_end + j, S::load(ratios[count - 1] + j));
    }
  }

  void decay_per_key(Tokens tokens, Index head) {
    operands_.read_key_gates(tokens, head, alpha, whole_decay);
    Pack<S>::fill({since_start, 0}, 1, count, 1);
    Pack<S>::fill({until_end, 0}, 1, count, 1);
    for (Index d = 0; d < operands_.key_width(); d += kLanes) {
      Vec total = S::zero();
      Vec gamma(Real(1));
      for (Index i = 0; i < count; ++i) {
        const Vec g = S::load(alpha[i] + d);
        const Vec factor = S::exp(g);
        total += g;
        gamma *= factor;
        S::store(alpha[i] + d, factor);
        S::store(entering[2 * i] + d, gamma * S::load(pairs[2 * i] + d));
        S::store(entering[2 * i + 1] + d, gamma * S::load(pairs[2 * i + 1] + d));
      }
      S::store(whole_decay + d, S::exp(total));
      Vec remaining(Real(1));
      for (Index j = count - 1; j >= 0; --j) {
        S::store(leaving[j] + d, remaining * S::load(keys[j] + d));
        remaining *= S::load(alpha[j] + d);
      }
    }
  }

  /// e_i·k_j and q_i·k_j, leaving out whole vectors above the diagonal.
  void gram_per_head() {
    const Index per_token = erases() ? 2 : 1;
    const Rows<Real> left = erases() ? pairs : pairs.alternate(1);
    const Rows<Real> to = erases() ? gram : gram.alternate(1);
    for (Index i = 0; i < count; i += kLanes) {
      const Index rows = min_of(kLanes, count - i);
      multiply<S>(left.from(per_token * i), keys_t_, per_token * rows, i + rows,
                  problem_.shape.key_dim, to.from(per_token * i));
    }
  }

  /// e_iᵀ D_ij k_j and q_iᵀ D_ij k_j. The keys decay token by token on the way.
  void gram_per_key() {
    for (Index j = 0; j < count; j += kLanes) {
      for_each_tile<4>(count - j, [&]<int kTokens>(Index offset, Constant<kTokens>) {
        decaying_gram_tile<kTokens>(j + offset, j);
      });
    }
  }

  template <int kTokens>
  void decaying_gram_tile(Index first, Index j) {
    typename Vec::batch_bool_type earlier[kTokens];
    QDELTA_UNROLL
    for (int i = 0; i < kTokens; ++i) earlier[i] = S::count_from(j) < Vec(Real(first + i));
    const Rows<Real> left = pairs.from(2 * first);
    const Rows<Real> decay = alpha.from(first);
    const Rows<Real> decayed = keys_t_;
    Tile<S, 2 * kTokens, 1> tile;
    for (Index d = 0, depth = problem_.shape.key_dim; d < depth; ++d) {
      Vec key[1] = {S::load(decayed[d] + j)};
      QDELTA_UNROLL
      for (int i = 0; i < kTokens; ++i) {
        key[0] = xsimd::select(earlier[i], key[0] * Vec(decay[i][d]), key[0]);
        tile.add_row(2 * i, left[2 * i][d], key);
        tile.add_row(2 * i + 1, left[2 * i + 1][d], key);
      }
      S::store(decayed[d] + j, key[0]);
    }
    tile.store(gram.from(2 * first, j));
  }

  /// X Kᵀ = E Kᵀ + Diag(λ) Q Kᵀ, and the decay per head.
  void mix() {
    for (Index i = 0; i < count; ++i) {
      for (Index j = 0; j <= i; j += kLanes) {
        const Vec ratio = per_key() ? Vec(Real(1)) : S::load(ratios[i] + j);
        const Vec reading = S::load(gram[2 * i + 1] + j);
        Vec erasing = erases() ? S::load(gram[2 * i] + j) : S::zero();
        if (lambda != nullptr) erasing = S::fma(Vec(lambda[i]), reading, erasing);
        S::store(mixing[2 * i] + j, -(ratio * erasing));
        S::store(mixing[2 * i + 1] + j, ratio * reading);
      }
    }
  }

  const Problem& problem_;
  Operands<S> operands_;
  Rows<Real> keys_t_;  ///< K × C
  Real* log_decay_ = nullptr;
};

}  // namespace qdelta::detail::cpu
