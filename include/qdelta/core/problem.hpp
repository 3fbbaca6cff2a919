// A validated call, in the one form that every executor takes.
#pragma once

#include <cmath>

#include "qdelta/core/gradients.hpp"
#include "qdelta/core/inputs.hpp"

namespace qdelta::detail {

inline constexpr double kL2Epsilon = 1e-6;

/// What x is in the recurrence: 0, k, k + λq, or a tensor of the caller's.
enum class XKind : std::uint8_t { none, key, key_and_query, given };

/// How a stored number becomes a gate.
enum class GateForm : std::uint8_t { plain, linear_decay, softplus_decay, logit, bounded_decay };

/// g, β or λ. Axes that the caller left out or broadcast have stride 0.
struct Gate {
  View values{};
  GateForm form = GateForm::plain;
  View a_log{};
  View dt_bias{};
  double ceiling = 1.0;
  double lower_bound = 0.0;

  QDELTA_INLINE explicit operator bool() const { return static_cast<bool>(values); }

  template <class Real>
  [[nodiscard]] QDELTA_INLINE Real at(Index row, Index token, Index head, Index key = 0) const {
    const Real stored = values.get<Real>(row, token, head, key);
    switch (form) {
      case GateForm::plain: return stored;
      case GateForm::linear_decay: return Real(::log(double{stored}));
      case GateForm::logit: return Real(ceiling / (1.0 + ::exp(-double{stored})));
      case GateForm::bounded_decay: {
        const double a = stored + (dt_bias ? dt_bias.get(head, key) : 0.0);
        const double rate = a_log && a != 0 ? ::exp(a_log.get(head)) : 1.0;  // never ∞ · 0
        return Real(lower_bound / (1.0 + ::exp(-rate * a)));
      }
      default: {
        const double a = stored + (dt_bias ? dt_bias.get(head, key) : 0.0);
        if (a < -40) return Real(-::exp(a_log.get(head) + a));  // softplus is exp here
        const double softplus = (a > 0 ? a : 0.0) + ::log1p(::exp(-::fabs(a)));
        return Real(-::exp(a_log.get(head)) * softplus);
      }
    }
  }
};

/// An entry of a tensor of i32 or i64.
QDELTA_INLINE Index index_at(const View& indices, Index n, Index m = 0) {
  const Index at = indices.offset(n, m);
  return indices.dtype == DType::i32 ? static_cast<const std::int32_t*>(indices.data)[at]
                                     : load<Index>(indices.data, DType::i64, at);
}

QDELTA_INLINE constexpr Index clamped(Index value, Index low, Index high) {
  return min_of(max_of(value, low), high);
}

/// Tokens [begin, end) of one row of the batch, and their own entry of the states. Where the state
/// is read and written is for `Problem::initial_slot` and `final_slot` to say.
struct Sequence {
  Index row;
  Index begin;
  Index end;
  Index slot;  ///< negative for padding

  [[nodiscard]] QDELTA_INLINE Index length() const { return end - begin; }
};

/// Trivially copyable, so that a CUDA kernel can take it. States are seen as [.., K, V] whatever
/// their layout: a value-first state is one whose K stride is 1.
struct Problem {
  Shape shape{};
  XKind x_kind = XKind::none;
  Decay decay = Decay::none;
  HeadMap head_map = HeadMap::interleaved;
  bool l2norm = false;
  double scale = 1.0;
  Options options{};  ///< with the precision decided

  View q{}, k{}, v{}, x{};
  Gate log_decay{}, beta{}, lambda{};  ///< absent: g = 0, β = 1, λ = 0
  View cu_seqlens{}, slots{};
  View initial{};
  MutableView final{}, snapshots{}, out{};
  Index snapshot_every = 1;

  /// With `snapshot_slots`, `snapshots` is the final pool once for each sequence, [N, pool, ...].
  View initial_slots{}, snapshot_slots{}, commit{};
  Index padding_slot = -1;

  // Validation cannot read indices in device memory. So whatever they hold, the functions below
  // stay in bounds: tokens are clamped, and a slot outside its pool counts as negative.

  [[nodiscard]] QDELTA_INLINE Sequence sequence(Index n) const {
    if (!cu_seqlens) return {n, 0, shape.tokens, slot(n)};
    const Index begin = clamped(index_at(cu_seqlens, n), 0, shape.tokens);
    return {0, begin, clamped(index_at(cu_seqlens, n + 1), begin, shape.tokens), slot(n)};
  }

  /// The tokens after the last packed sequence, if any. Their outputs and gradients are zero.
  [[nodiscard]] QDELTA_INLINE Sequence trailing_padding() const {
    const Index begin = cu_seqlens ? index_at(cu_seqlens, shape.sequences) : shape.tokens;
    return {0, clamped(begin, 0, shape.tokens), shape.tokens, -1};
  }

  /// `sequence(n).slot`: −1 for padding, which has zero output and reads and writes no state.
  [[nodiscard]] QDELTA_INLINE Index slot(Index n) const {
    return slots ? in_pool(index_at(slots, n), pool_size()) : n;
  }

  /// The entry of `initial`, if that is given, from which sequence n starts; −1 to start from zero.
  [[nodiscard]] QDELTA_INLINE Index initial_slot(Index n) const {
    const Index own = slot(n);
    if (own < 0 || !initial_slots) return own;
    return in_pool(index_at(initial_slots, n), initial.shape[0]);
  }

  /// After how many of its tokens sequence n has its final state.
  [[nodiscard]] QDELTA_INLINE Index committed(Index n) const {
    const Index length = sequence(n).length();
    return commit ? clamped(index_at(commit, n), 0, length) : length;
  }

  /// The entry of `final`, if that is given, which gets that state; −1 if none does.
  [[nodiscard]] QDELTA_INLINE Index final_slot(Index n) const {
    return commit && committed(n) == 0 ? -1 : slot(n);
  }

  /// The state of sequence n after (m + 1) · snapshot_every tokens goes to snapshots[n, entry].
  /// Returns that entry, or −1 if the state is not kept. It may be the row that n started from.
  [[nodiscard]] QDELTA_INLINE Index snapshot_entry(Index n, Index m) const {
    if (slot(n) < 0) return -1;
    if (!snapshot_slots) return m < snapshots.shape[1] ? m : -1;
    if (m >= snapshot_slots.shape[1]) return -1;
    return in_pool(index_at(snapshot_slots, n, m), pool_size());
  }

  /// The number of states that `slots` and `snapshot_slots` choose from.
  [[nodiscard]] QDELTA_INLINE Index pool_size() const {
    return final ? final.shape[0] : initial.shape[0];
  }

  [[nodiscard]] QDELTA_INLINE Index in_pool(Index entry, Index size) const {
    return entry >= 0 && entry < size && entry != padding_slot ? entry : -1;
  }

  /// The one of `few` heads that serves `head` of `many`.
  [[nodiscard]] QDELTA_INLINE Index shared_head(Index head, Index many, Index few) const {
    return head_map == HeadMap::tiled ? head % few : head / (many / few);
  }
  /// The inverse: the `member`-th of the `many / few` heads that `shared` serves.
  [[nodiscard]] QDELTA_INLINE Index sharing_head(Index shared, Index member, Index many,
                                                 Index few) const {
    return head_map == HeadMap::tiled ? member * few + shared : shared * (many / few) + member;
  }

  [[nodiscard]] QDELTA_INLINE Index key_head(Index value_head) const {
    return shared_head(value_head, shape.value_heads, shape.key_heads);
  }
  [[nodiscard]] QDELTA_INLINE Index x_head(Index value_head) const {
    return shared_head(value_head, shape.value_heads, x.shape[2]);
  }
  /// How many query heads read each state, as in grouped-query attention (GQA).
  [[nodiscard]] QDELTA_INLINE Index query_group_size() const {
    return shape.output_heads() / shape.value_heads;
  }
  [[nodiscard]] QDELTA_INLINE Index output_head(Index value_head, Index member = 0) const {
    return sharing_head(value_head, member, shape.output_heads(), shape.value_heads);
  }
  [[nodiscard]] QDELTA_INLINE Index query_head(Index output_head) const {
    return shared_head(output_head, shape.output_heads(), shape.query_heads);
  }
};

/// A validated backward pass. `forward` has no results, slots or raw gates. State gradients are
/// seen as [N, Hv, K, V]. A gate's gradient keeps the caller's shape, so [B, T, 1] sums over heads.
struct BackwardProblem {
  Problem forward{};
  OutputGradients given{};
  InputGradients wanted{};
};

/// Calls `visit(view)` once for each view of a Problem or a BackwardProblem, absent ones too.
template <class AnyProblem, class Visit>
void for_each_view(AnyProblem& problem, const Visit& visit) {
  if constexpr (requires { problem.forward; }) for_each_view(problem.forward, visit);
  tensor_table([&]<class Field>(const Argument& argument, auto, Field field) {
    if constexpr (std::is_invocable_v<Field, AnyProblem&>) {
      // A raw gate is held in the place of the gate that it stands in for.
      if (!argument.is(kRawGate | kPerToken)) visit(field(problem));
    }
  });
}

}  // namespace qdelta::detail
