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
enum class GateForm : std::uint8_t { plain, linear_decay, softplus_decay, logit };

/// g, β or λ. Axes that the caller left out or broadcast have stride 0.
struct Gate {
  View values{};
  GateForm form = GateForm::plain;
  View a_log{};
  View dt_bias{};
  double ceiling = 1.0;

  QDELTA_INLINE explicit operator bool() const { return static_cast<bool>(values); }

  template <class Real>
  [[nodiscard]] QDELTA_INLINE Real at(Index row, Index token, Index head, Index key = 0) const {
    const Real stored = values.get<Real>(row, token, head, key);
    switch (form) {
      case GateForm::plain: return stored;
      case GateForm::linear_decay: return Real(::log(double{stored}));
      case GateForm::logit: return Real(ceiling / (1.0 + ::exp(-double{stored})));
      default: {
        const double a = stored + (dt_bias ? dt_bias.get(head, key) : 0.0);
        const double softplus = (a > 0 ? a : 0.0) + ::log1p(::exp(-::fabs(a)));
        return Real(-::exp(a_log.get(head)) * softplus);
      }
    }
  }
};

/// Tokens [begin, end) of one row of the batch, and the entry of the states that they use.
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

  /// Trusts cu_seqlens and slots, which validation has read only if they are in host memory.
  [[nodiscard]] QDELTA_INLINE Sequence sequence(Index n) const {
    const Index slot = slots ? slots.get<Index>(n) : n;
    if (!cu_seqlens) return {n, 0, shape.tokens, slot};
    return {0, cu_seqlens.get<Index>(n), cu_seqlens.get<Index>(n + 1), slot};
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

}  // namespace qdelta::detail
