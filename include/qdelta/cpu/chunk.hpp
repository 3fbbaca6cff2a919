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
  Rows<Real> decayed_pairs;    ///< 2C × K: with `since_start`, the rows Γ_i e_i and Γ_i q_i
  Real* since_start;           ///< C
  Rows<Real> decayed_keys;     ///< C × K: with `until_end`, the rows D_Cj k_j
  Real* until_end;             ///< C
  StateDecay<S> state_decay;   ///< the diagonal of Γ_C
  Rows<Real> alpha;            ///< C × K, per key only
  Rows<Real> ratios;           ///< C × C: D_ij for j ≤ i, per head only
  double total_log_decay = 0;  ///< log Γ_C, per head only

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
    } else {
      ratios = arena.take_rows<Real>(size, size);
      log_decay_ = arena.take<Real>(size);
    }
  }

  [[nodiscard]] bool per_key() const { return problem_.decay == Decay::per_key; }
  [[nodiscard]] bool erases() const { return problem_.x_kind != XKind::none; }

  /// Sets every member for some tokens of a value head and one query head of its group.
  void prepare(const Packing<S>& packing, Tokens tokens, Index head, Index query_in_group) {
    const bool new_gram = packing.update(problem_, tokens, head, query_in_group);
    start(packing, tokens, head);
    if (per_key()) {
      decay_per_key(tokens, head);
      if (new_gram) {
        gram_per_key();
      } else {
        decay_keys_until_end();
      }
    } else {
      decay_per_head(tokens, head);
      if (new_gram) gram_per_head();
    }
    form_scores();
  }

  /// The same under one decay per head, where the packing has its Gram matrix already.
  void prepare_around_gram(const Packing<S>& packing, Tokens tokens, Index head) {
    start(packing, tokens, head);
    decay_per_head(tokens, head);
    form_scores();
  }

  /// Queues what `prepare` would read. Gates of one number mostly share their cache lines with
  /// those of the head before, so it leaves them out `after_neighbour`.
  void prefetch(Prefetcher& prefetcher, const Packing<S>& packing, Tokens tokens, Index head,
                Index query_in_group, bool after_neighbour = false) const {
    packing.prefetch(prefetcher, problem_, tokens, head, query_in_group);
    const View& g = problem_.log_decay.values;
    if (per_key()) prefetcher.add(token_block(g, tokens, head));
    const auto add_gate = [&](const View& gate) {
      if (!after_neighbour || gate.strides[2] > 1) prefetcher.add(gate_block(gate, tokens, head));
    };
    if (!per_key()) add_gate(g);
    add_gate(problem_.beta.values);
    add_gate(problem_.lambda.values);
  }

  /// Queues what the stages read of a chunk that another thread has prepared.
  void prefetch_results(Prefetcher& prefetcher) const {
    const auto add = [&](Rows<Real> matrix, Index rows) {
      prefetcher.add(matrix.data, rows * matrix.stride * Index{sizeof(Real)});
    };
    add(decayed_pairs, 2 * count);
    add(scores, 2 * count);
    if (per_key() || problem_.x) add(decayed_keys, count);
    for (Real* gate : {beta, lambda, since_start, until_end}) {
      if (gate != nullptr) add({gate, 1}, count);
    }
    add({state_decay.whole, operands_.key_width()}, state_decay.is_split ? 3 : 1);
  }

 private:
  void start(const Packing<S>& packing, Tokens tokens, Index head) {
    Packing<S>::operator=(packing);
    count = tokens.count;
    Operands<S>::read_gate(problem_.beta, tokens, head, 1, beta);
    if (lambda != nullptr) Operands<S>::read_gate(problem_.lambda, tokens, head, 0, lambda);
  }

  void decay_per_head(Tokens tokens, Index head) {
    decayed_pairs = pairs;
    decayed_keys = keys;
    Operands<S>::read_gate(problem_.log_decay, tokens, head, 0, log_decay_);
    double total = 0;
    for (Index i = 0; i < count; ++i) since_start[i] = static_cast<Real>(total += log_decay_[i]);
    total_log_decay = total;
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
    const Rows<Real> from = pairs;
    const Rows<Real> to = decayed_pairs;
    const Rows<Real> factors = alpha;
    for (Index d = 0, width = operands_.key_width(), end = count; d < width; d += kLanes) {
      Vec total = S::zero();
      Vec gamma(Real(1));
      for (Index i = 0; i < end; ++i) {
        const Vec g = S::load(factors[i] + d);
        const Vec factor = S::exp(g);
        total += g;
        gamma *= factor;
        S::store(factors[i] + d, factor);
        S::store(to[2 * i] + d, gamma * S::load(from[2 * i] + d));
        S::store(to[2 * i + 1] + d, gamma * S::load(from[2 * i + 1] + d));
      }
      S::store(state_decay.whole + d, total);
    }
    state_decay.exponentiate();
  }

  /// e_i·k_j and q_i·k_j, leaving out whole tiles above the diagonal. As dot products they need no
  /// transpose, and half a load for each FMA where broadcasts would need more than one.
  void gram_per_head() {
    constexpr int kKeys = kGramKeys;
    constexpr int kRows = 2 * kKeysPerTile / kKeys;
    const Index per_token = erases() ? 2 : 1;
    const Index rows = per_token * count;
    const Index width = operands_.key_width();
    const Rows<Real> left = erases() ? pairs : pairs.alternate(1);
    const Rows<Real> right = keys;
    const Rows<Real> to = erases() ? gram : gram.alternate(1);
    for (Index row = 0; row < rows; row += kRows) {
      for (Index j = 0; j * per_token < row + kRows; j += kKeys) {
        Tile<S, kRows * kKeys, 1> sums;
        sums.template add_dots<kKeys>(left.from(row), right.from(j), width);
        Real entries[kRows * kKeys];
        sums.store_row_sums(entries);
        QDELTA_UNROLL
        for (int i = 0; i < kRows; ++i)
          std::memcpy(to[row + i] + j, entries + i * kKeys, kKeys * sizeof(Real));
      }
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
  Real* log_decay_ = nullptr;  ///< C, per head only
};

}  // namespace qdelta::detail::cpu
