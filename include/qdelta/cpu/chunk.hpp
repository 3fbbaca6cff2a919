// The part of a chunk that does not depend on the state: its packed vectors, A, P and the decays.
#pragma once

#include "qdelta/cpu/operands.hpp"
#include "qdelta/simd/tile.hpp"

namespace qdelta::detail::cpu {

/// What a chunk's erasing rows hold.
enum class Erasing : std::uint8_t {
  shared,   ///< k or the caller's x. For Q-Delta, λ combines the two rows of each product
  spelled,  ///< x itself, whatever the rule
};

/// Each token has a pair of rows, an even one for erasing (e) and an odd one for reading (q), so
/// that one product with a pair serves both.
///
/// Decays between tokens are built from the g between them alone, never from the ratio or the
/// difference of two running totals, which g = −∞ or −1e6 would spoil.
template <class S>
class Chunk {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  static constexpr int kLanes = S::kLanes;

 public:
  Index count = 0;      ///< tokens
  Rows<Real> pairs;     ///< 2C × K: e_i and q_i
  Rows<Real> keys;      ///< C × K: k, if x is spelled out
  Rows<Real> keys_t;    ///< K × C: Kᵀ
  Rows<Real> mixing;    ///< 2C × C: −x_iᵀ D_ij k_j and q_iᵀ D_ij k_j, for j ≤ i only
  Real* beta;           ///< C
  Real* lambda;         ///< C; null unless the rule is Q-Delta
  Real* query_factors;  ///< C: what L2 normalisation multiplied q by
  Real* key_factors;    ///< C: the same for k

  // One decay per head scales rows of the products, and leaves q and k to be shared among heads.
  // One per key has to go into the operands. Either way:
  Rows<Real> entering;  ///< 2C × K: with `since_start`, the rows Γ_i e_i and Γ_i q_i
  Real* since_start;    ///< C
  Rows<Real> leaving;   ///< K × C: with `until_end`, the columns D_Cj k_j
  Real* until_end;      ///< C
  Real* whole_decay;    ///< K: the diagonal of Γ_C
  Rows<Real> alpha;     ///< C × K, per key only
  Rows<Real> ratios;    ///< C × C: D_ij for j ≤ i, per head only

  Chunk(const Problem& problem, Arena& arena, Erasing erasing)
      : problem_(problem), operands_(problem), spelled_(erasing == Erasing::spelled) {
    const Index size = round_up(chunk_size(problem), kLanes);
    const Index width = operands_.key_width();
    entering = pairs = arena.take_rows<Real>(2 * size, width);
    keys = spelled_ ? arena.take_rows<Real>(size, width) : pairs.alternate(0);
    leaving = keys_t = arena.take_rows<Real>(width, size);
    mixing = arena.take_rows<Real>(2 * size, size);
    gram_ = arena.take_rows<Real>(2 * size, size);
    beta = arena.take<Real>(size);
    lambda = problem.lambda ? arena.take<Real>(size) : nullptr;
    query_factors = arena.take<Real>(size);
    key_factors = arena.take<Real>(size);
    since_start = arena.take<Real>(size);
    until_end = arena.take<Real>(size);
    whole_decay = arena.take<Real>(width);
    if (per_key()) {
      entering = arena.take_rows<Real>(2 * size, width);
      leaving = arena.take_rows<Real>(width, size);
      alpha = arena.take_rows<Real>(size, width);
    } else {
      ratios = arena.take_rows<Real>(size, size);
      log_decay_ = arena.take<Real>(size);
    }
  }

  [[nodiscard]] bool per_key() const { return problem_.decay == Decay::per_key; }
  [[nodiscard]] bool erases() const { return problem_.eraser != Eraser::none; }

  /// Sets every member for some tokens of a value head and one of its readers. What the last
  /// call has already packed for these tokens is kept. Without `reading`, P is left out.
  void prepare(Tokens tokens, Index head, Index reader, bool reading = true) {
    count = tokens.count;
    const bool repacked = pack_vectors(tokens, head, reader);
    Operands<S>::read_gate(problem_.beta, tokens, head, 1, beta);
    if (lambda != nullptr) Operands<S>::read_gate(problem_.lambda, tokens, head, 0, lambda);
    if (spelled_ && !problem_.x) spell_out_x();
    if (per_key()) {
      decay_per_key(tokens, head);
      gram_per_key();
    } else {
      decay_per_head(tokens, head);
      if (repacked || spelled_) gram_per_head(reading);
    }
    mix();
  }

 private:
  /// What `pairs` and `keys_t` hold.
  struct Packed {
    Index first_token = -1;
    Index key_head = -1;
    Index x_head = -1;
    Index query_head = -1;
  };

  bool pack_vectors(Tokens tokens, Index head, Index reader) {
    const Packed now{tokens.first, problem_.key_head(head), problem_.x ? problem_.x_head(head) : 0,
                     problem_.query_head(problem_.output_head(head, reader))};
    const bool new_tokens = now.first_token != packed_.first_token;
    const bool new_keys = new_tokens || now.key_head != packed_.key_head;
    const bool new_x = new_keys || now.x_head != packed_.x_head;
    const bool new_queries = new_tokens || now.query_head != packed_.query_head;
    packed_ = now;
    if (new_keys) {
      operands_.read_normalised(problem_.k, tokens, now.key_head, keys, key_factors);
      Pack<S>::transpose(keys, count, problem_.shape.key_dim, keys_t);
    }
    if (new_x && problem_.x) {  // over k, which has been kept in keys_t
      operands_.read_plain(problem_.x, tokens, now.x_head, pairs.alternate(0));
    }
    if (new_queries) {
      operands_.read_normalised(problem_.q, tokens, now.query_head, pairs.alternate(1),
                                query_factors);
    }
    return new_x || new_queries;
  }

  void spell_out_x() {
    for (Index i = 0; i < count; ++i) {
      for (Index d = 0; d < operands_.key_width(); d += kLanes) {
        Vec x = erases() ? S::load(keys[i] + d) : S::zero();
        if (lambda != nullptr) x = S::fma(Vec(lambda[i]), S::load(pairs[2 * i + 1] + d), x);
        S::store(pairs[2 * i] + d, x);
      }
    }
  }

  void decay_per_head(Tokens tokens, Index head) {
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
    }
  }

  /// e_i·k_j and q_i·k_j, leaving out whole vectors above the diagonal.
  void gram_per_head(bool reading) {
    const bool both = reading && (erases() || spelled_);
    const Index per_token = both ? 2 : 1;
    const Rows<Real> left = both ? pairs : pairs.alternate(reading ? 1 : 0);
    const Rows<Real> to = both ? gram_ : gram_.alternate(reading ? 1 : 0);
    for (Index i = 0; i < count; i += kLanes) {
      const Index rows = min_of(kLanes, count - i);
      multiply<S>(left.from(per_token * i), keys_t, per_token * rows, i + rows,
                  problem_.shape.key_dim, to.from(per_token * i));
    }
  }

  /// e_iᵀ D_ij k_j and q_iᵀ D_ij k_j. The keys decay token by token on the way, and end as K̂.
  void gram_per_key() {
    for (Index j = 0; j < count; j += kLanes) {
      for_each_tile<4>(count - j, [&]<int kTokens>(Index offset, Constant<kTokens>) {
        decaying_gram_tile<kTokens>(j + offset, j, offset == 0 ? keys_t : leaving);
      });
    }
  }

  template <int kTokens>
  void decaying_gram_tile(Index first, Index j, Rows<Real> source) {
    typename Vec::batch_bool_type earlier[kTokens];
    QDELTA_UNROLL
    for (int i = 0; i < kTokens; ++i) earlier[i] = S::count_from(j) < Vec(Real(first + i));
    const Rows<Real> left = pairs.from(2 * first);
    const Rows<Real> decay = alpha.from(first);
    const Rows<Real> decayed = leaving;
    Tile<S, 2 * kTokens, 1> tile;
    for (Index d = 0, depth = problem_.shape.key_dim; d < depth; ++d) {
      Vec key[1] = {S::load(source[d] + j)};
      QDELTA_UNROLL
      for (int i = 0; i < kTokens; ++i) {
        key[0] = xsimd::select(earlier[i], key[0] * Vec(decay[i][d]), key[0]);
        tile.add_row(2 * i, left[2 * i][d], key);
        tile.add_row(2 * i + 1, left[2 * i + 1][d], key);
      }
      S::store(decayed[d] + j, key[0]);
    }
    tile.store(gram_.from(2 * first, j));
  }

  /// X Kᵀ = E Kᵀ + Diag(λ) Q Kᵀ, and the decay per head.
  void mix() {
    for (Index i = 0; i < count; ++i) {
      for (Index j = 0; j <= i; j += kLanes) {
        const Vec ratio = per_key() ? Vec(Real(1)) : S::load(ratios[i] + j);
        const Vec reading = S::load(gram_[2 * i + 1] + j);
        Vec erasing = S::load(gram_[2 * i] + j);
        if (lambda != nullptr && !spelled_) erasing = S::fma(Vec(lambda[i]), reading, erasing);
        S::store(mixing[2 * i] + j, -(ratio * erasing));
        S::store(mixing[2 * i + 1] + j, ratio * reading);
      }
    }
  }

  const Problem& problem_;
  Operands<S> operands_;
  bool spelled_;
  Packed packed_;
  Rows<Real> gram_;
  Real* log_decay_ = nullptr;
};

}  // namespace qdelta::detail::cpu
