// The part of a chunk that does not depend on the state: A, P and the decays.
#pragma once

#include <cstring>

#include "qdelta/cpu/decay.hpp"
#include "qdelta/cpu/packing.hpp"
#include "qdelta/simd/tile.hpp"

namespace qdelta::detail::cpu {

/// Decays between tokens are built from the g between them alone, never from the ratio or the
/// difference of two running totals, which g = −∞ or −1e6 would make NaN or imprecise.
template <class S>
class Chunk : public Packing<S> {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  static constexpr int kLanes = S::kLanes;
  /// With two sums each, enough to fill a vector and to hide the latency of an FMA.
  static constexpr int kKeysPerTile = max_of(kLanes / 2, 4);

 public:
  using Packing<S>::pairs, Packing<S>::keys, Packing<S>::gram;

  Index count = 0;    ///< tokens
  Rows<Real> scores;  ///< 2C × C: −x_iᵀ D_ij k_j and q_iᵀ D_ij k_j, for j ≤ i only
  Real* beta;         ///< C
  Real* lambda;       ///< C: x = e + λq. Null unless the rule is Q-Delta

  // One decay per head scales rows of the products, and leaves q and k to be shared among heads.
  // One per key has to go into the operands. Either way:
  Rows<Real> decayed_pairs;   ///< 2C × K: with `since_start`, the rows Γ_i e_i and Γ_i q_i
  Real* since_start;          ///< C
  Rows<Real> decayed_keys;    ///< C × K: with `until_end`, the rows D_Cj k_j
  Real* until_end;            ///< C
  StateDecay<S> state_decay;  ///< the diagonal of Γ_C
  Rows<Real> alpha;           ///< C × K, per key only
  Rows<Real> ratios;          ///< C × C: D_ij for j ≤ i, per head only

  Chunk(const Problem& problem, Arena& arena)
      : state_decay(round_up(problem.shape.key_dim, kLanes), arena),
        problem_(problem),
        operands_(problem) {
    const Index size = round_up(chunk_size(problem), kLanes);
    const Index width = operands_.key_width();
    scores = arena.take_rows<Real>(2 * size, size);
    beta = arena.take<Real>(size);
    lambda = problem.lambda ? arena.take<Real>(size) : nullptr;
    since_start = arena.take<Real>(size);
    until_end = arena.take<Real>(size);
    if (per_key()) {
      decayed_pairs = arena.take_rows<Real>(2 * size, width);
      decayed_keys = arena.take_rows<Real>(round_up(size, kKeysPerTile), width);
      alpha = arena.take_rows<Real>(size + 1, width);
      gamma_ = arena.take<Real>(width);
    } else {
      keys_t_ = arena.take_rows<Real>(width, size);
      ratios = arena.take_rows<Real>(size, size);
      log_decay_ = arena.take<Real>(size);
    }
  }

  [[nodiscard]] bool per_key() const { return problem_.decay == Decay::per_key; }
  [[nodiscard]] bool erases() const { return problem_.x_kind != XKind::none; }

  /// Sets every member for some tokens of a value head and one query head of its group.
  void prepare(const Packing<S>& packing, Tokens tokens, Index head, Index query_in_group) {
    prepare(packing, tokens, head, query_in_group, [this] { gram_per_head(); });
  }

  /// The same, with another way to set `gram` under one decay per head.
  template <class FormGram>
  void prepare(const Packing<S>& packing, Tokens tokens, Index head, Index query_in_group,
               const FormGram& form_gram) {
    Packing<S>::operator=(packing);
    count = tokens.count;
    const bool new_gram = packing.update(problem_, tokens, head, query_in_group);
    Operands<S>::read_gate(problem_.beta, tokens, head, 1, beta);
    if (lambda != nullptr) Operands<S>::read_gate(problem_.lambda, tokens, head, 0, lambda);
    if (per_key()) {
      decay_per_key(tokens, head);
      if (new_gram) {
        gram_per_key();
      } else {
        decay_keys_until_end();
      }
    } else {
      decay_per_head(tokens, head);
      if (new_gram) form_gram();
    }
    form_scores();
  }

  /// Queues what `prepare` would read.
  void prefetch(Prefetcher& prefetcher, const Packing<S>& packing, Tokens tokens, Index head,
                Index query_in_group) const {
    packing.prefetch(prefetcher, problem_, tokens, head, query_in_group);
    const View& g = problem_.log_decay.values;
    prefetcher.add(per_key() ? token_block(g, tokens, head) : gate_block(g, tokens, head));
    prefetcher.add(gate_block(problem_.beta.values, tokens, head));
    prefetcher.add(gate_block(problem_.lambda.values, tokens, head));
  }

 private:
  void decay_per_head(Tokens tokens, Index head) {
    decayed_pairs = pairs;
    decayed_keys = keys;
    Operands<S>::read_gate(problem_.log_decay, tokens, head, 0, log_decay_);
    double total = 0;
    for (Index i = 0; i < count; ++i) since_start[i] = static_cast<Real>(total += log_decay_[i]);
    Operands<S>::exponentiate(since_start, count);
    state_decay.set_for_all_keys(total);

    Real* factors = log_decay_;
    Operands<S>::exponentiate(factors, count);
    for (Index j = 0; j < count; j += kLanes) {
      const Vec token = S::count_from(j);
      Vec ratio(Real(1));
      for (Index i = j; i < count; ++i) {  // D_ij = α_{j+1} ⋯ α_i
        ratio *= lanewise::select(token < Vec(Real(i)), Vec(factors[i]), Vec(Real(1)));
        S::store(ratios[i] + j, ratio);
      }
      S::store(until_end + j, ratio);
    }
  }

  void decay_per_key(Tokens tokens, Index head) {
    operands_.read_key_gates(tokens, head, alpha, state_decay.whole);
    Pack<S>::fill({since_start, 0}, 1, count, 1);
    Pack<S>::fill({until_end, 0}, 1, count, 1);
    const Index width = operands_.key_width();
    Real* gamma = gamma_;
    Pack<S>::fill({gamma, 0}, 1, width, 1);
    Pack<S>::fill({state_decay.whole, 0}, 1, width, 0);
    for (Index i = 0; i < count; ++i) {
      S::add(state_decay.whole, 1, alpha[i], width);
      Operands<S>::exponentiate(alpha[i], width);
      const Real* factor = alpha[i];
      const Rows<Real> from = pairs.from(2 * i);
      const Rows<Real> to = decayed_pairs.from(2 * i);
      for (Index d = 0; d < width; d += kLanes) {
        const Vec so_far = S::load(gamma + d) * S::load(factor + d);
        S::store(gamma + d, so_far);
        S::store(to[0] + d, so_far * S::load(from[0] + d));
        S::store(to[1] + d, so_far * S::load(from[1] + d));
      }
    }
    state_decay.exponentiate();
  }

  /// e_i·k_j and q_i·k_j, leaving out whole vectors above the diagonal.
  void gram_per_head() {
    Pack<S>::transpose(keys, count, problem_.shape.key_dim, keys_t_);
    const Index per_token = erases() ? 2 : 1;
    const Rows<Real> left = erases() ? pairs : pairs.alternate(1);
    const Rows<Real> to = erases() ? gram : gram.alternate(1);
    for (Index i = 0; i < count; i += kLanes) {
      const Index rows = min_of(kLanes, count - i);
      multiply<S>(left.from(per_token * i), keys_t_, per_token * rows, i + rows,
                  problem_.shape.key_dim, to.from(per_token * i));
    }
  }

  /// e_iᵀ D_ij k_j and q_iᵀ D_ij k_j. The keys decay token by token on the way, and end as K̂.
  void gram_per_key() {
    Pack<S>::fill(alpha.from(count), 1, operands_.key_width(), 1);  // no decay after the last
    for (Index i = 0; i < count; ++i) {
      S::scale(decayed_keys[i], 1, keys[i], operands_.key_width());
      for (Index j = 0; j <= i; j += kKeysPerTile) multiply_and_decay_keys(i, j);
    }
  }

  /// Multiplies some keys with token i's pair, and takes them on to the next token. Those that have
  /// not come yet are whatever the memory holds, and give entries that nothing uses.
  QDELTA_CPU_INLINE void multiply_and_decay_keys(Index i, Index first) {
    const Rows<Real> pair = pairs.from(2 * i);
    const Rows<Real> decayed = decayed_keys.from(first);
    const Real* decay = alpha[i + 1];
    Tile<S, 2 * kKeysPerTile, 1> sums;
    for (Index d = 0, width = operands_.key_width(); d < width; d += kLanes) {
      const Vec factor = S::load(decay + d);
      const Vec erasing = S::load(pair[0] + d);
      const Vec reading = S::load(pair[1] + d);
      QDELTA_UNROLL
      for (int j = 0; j < kKeysPerTile; ++j) {
        const Vec key = S::load(decayed[j] + d);
        S::store(decayed[j] + d, factor * key);
        sums.at[j][0] = S::fma(erasing, key, sums.at[j][0]);
        sums.at[kKeysPerTile + j][0] = S::fma(reading, key, sums.at[kKeysPerTile + j][0]);
      }
    }
    Real entries[2 * kKeysPerTile];
    sums.store_row_sums(entries);
    std::memcpy(gram[2 * i] + first, entries, sizeof entries / 2);
    std::memcpy(gram[2 * i + 1] + first, entries + kKeysPerTile, sizeof entries / 2);
  }

  /// K̂ alone, where the Gram matrix is known.
  void decay_keys_until_end() {
    for (Index d = 0; d < operands_.key_width(); d += kLanes) {
      Vec remaining(Real(1));
      for (Index j = count - 1; j >= 0; --j) {
        S::store(decayed_keys[j] + d, remaining * S::load(keys[j] + d));
        remaining *= S::load(alpha[j] + d);
      }
    }
  }

  /// X Kᵀ = E Kᵀ + Diag(λ) Q Kᵀ, and the decay per head.
  void form_scores() {
    for (Index i = 0; i < count; ++i) {
      for (Index j = 0; j <= i; j += kLanes) {
        const Vec ratio = per_key() ? Vec(Real(1)) : S::load(ratios[i] + j);
        const Vec reading = S::load(gram[2 * i + 1] + j);
        Vec erasing = erases() ? S::load(gram[2 * i] + j) : S::zero();
        if (lambda != nullptr) erasing = S::fma(Vec(lambda[i]), reading, erasing);
        S::store(scores[2 * i] + j, -(ratio * erasing));
        S::store(scores[2 * i + 1] + j, ratio * reading);
      }
    }
  }

  const Problem& problem_;
  Operands<S> operands_;
  Rows<Real> keys_t_;          ///< K × C, per head only
  Real* log_decay_ = nullptr;  ///< C, per head only
  Real* gamma_ = nullptr;      ///< K, per key only
};

}  // namespace qdelta::detail::cpu
