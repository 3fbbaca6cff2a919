// A chunk's q, k and x in scratch rows.
#pragma once

#include "qdelta/cpu/operands.hpp"
#include "qdelta/cpu/prefetch.hpp"

namespace qdelta::detail::cpu {

/// The heads of k, x and q that a packing still lacks, each negative if it has that one.
struct Unpacked {
  Index k;
  Index x;
  Index q;
  bool gram;  ///< whether the Gram matrix is out of date
};

/// Each token has a pair of rows, an even one for erasing (e, which is k or the caller's x) and an
/// odd one for reading (q), so that one product with a pair serves both.
///
/// This is a view. The memory says what it holds, so that heads and passes that want the same
/// vectors pack them once.
template <class S>
class Packing {
  using Real = typename S::Real;

 public:
  Rows<Real> pairs;     ///< 2C × K: e_i and q_i
  Rows<Real> keys;      ///< C × K: k, among the pairs unless x is given
  Rows<Real> gram;      ///< 2C × C: the pairs times the keys, which `Chunk` fills in
  Real* query_factors;  ///< C: what L2 normalisation multiplied q by
  Real* key_factors;    ///< C: the same for k

  Packing() = default;
  Packing(const Problem& problem, Arena& arena) : contents_(arena.take<Contents>(1)) {
    const Index size = chunk_size(problem);
    const Index rows = round_up(size, max_of(S::kLanes, kGramKeys));  // whole tiles and squares
    pairs = arena.take_rows<Real>(2 * rows, problem.shape.key_dim);
    keys = problem.x ? arena.take_rows<Real>(rows, problem.shape.key_dim) : pairs.alternate(0);
    gram = arena.take_rows<Real>(2 * round_up(size, kGramKeys), size);
    query_factors = arena.take<Real>(size);
    key_factors = arena.take<Real>(size);
  }

  /// Comes before any other use of the memory.
  void clear() const { *contents_ = Contents{}; }

  /// Packs what is not here yet, and returns whether `gram` is out of date.
  [[nodiscard]] bool update(const Problem& problem, Tokens tokens, Index head,
                            Index query_in_group) const {
    const Unpacked heads = claim(problem, tokens, head, query_in_group);
    const Operands<S> operands(problem);
    if (heads.k >= 0) operands.read_normalised(problem.k, tokens, heads.k, keys, key_factors);
    if (heads.x >= 0) operands.read_plain(problem.x, tokens, heads.x, pairs.alternate(0));
    if (heads.q >= 0) {
      operands.read_normalised(problem.q, tokens, heads.q, pairs.alternate(1), query_factors);
    }
    return heads.gram;
  }

  /// Counts these vectors as packed from now on, and returns those that the caller has to pack.
  [[nodiscard]] Unpacked claim(const Problem& problem, Tokens tokens, Index head,
                               Index query_in_group) const {
    const Contents now = contents_for(problem, tokens, head, query_in_group);
    const Unpacked heads = missing(now, tokens);
    *contents_ = now;
    return heads;
  }

  /// Queues what `update` would read.
  void prefetch(Prefetcher& prefetcher, const Problem& problem, Tokens tokens, Index head,
                Index query_in_group) const {
    const Unpacked heads = missing(contents_for(problem, tokens, head, query_in_group), tokens);
    if (heads.k >= 0) prefetcher.add(token_block(problem.k, tokens, heads.k));
    if (heads.x >= 0) prefetcher.add(token_block(problem.x, tokens, heads.x));
    if (heads.q >= 0) prefetcher.add(token_block(problem.q, tokens, heads.q));
  }

 private:
  static constexpr Index kNone = -1;

  /// The head of each tensor.
  struct Contents {
    Index first_token = kNone;
    Index k = kNone;
    Index x = kNone;
    Index q = kNone;
    Index decay = kNone;  ///< a decay per key is part of the Gram matrix
  };

  static Contents contents_for(const Problem& problem, Tokens tokens, Index head,
                               Index query_in_group) {
    return {.first_token = tokens.first,
            .k = problem.key_head(head),
            .x = problem.x ? problem.x_head(head) : kNone,
            .q = problem.query_head(problem.output_head(head, query_in_group)),
            .decay = problem.decay == Decay::per_key ? head : kNone};
  }

  [[nodiscard]] Unpacked missing(const Contents& now, Tokens tokens) const {
    const Contents old = contents_->first_token == tokens.first ? *contents_ : Contents{};
    return {now.k != old.k ? now.k : kNone, now.x != old.x ? now.x : kNone,
            now.q != old.q ? now.q : kNone,
            now.k != old.k || now.x != old.x || now.q != old.q || now.decay != old.decay};
  }

  Contents* contents_ = nullptr;
};

}  // namespace qdelta::detail::cpu
