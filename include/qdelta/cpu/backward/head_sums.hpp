// Sums the gradient of an input over the output heads that share it.
#pragma once

#include "qdelta/cpu/prefetch.hpp"
#include "qdelta/simd/pack.hpp"

namespace qdelta::detail::cpu {

/// A task visits its output heads in rising order. Partial sums stay in scratch, in the type of
/// the arithmetic, and the last sharer writes the caller's tensor: once, and rounded once.
template <class S>
class SharedGradient {
  using Real = typename S::Real;

 public:
  /// The tensor has `heads` heads. Each comes in `parts` blocks of up to `rows` × `columns`.
  SharedGradient(const Problem& problem, const BackwardTask& task, Arena& arena, Index heads,
                 Index parts, Index rows, Index columns)
      : tiled_(problem.head_map == HeadMap::tiled),
        heads_(heads),
        sharers_(heads > 0 ? problem.shape.output_heads() / heads : 1),
        groups_(task.groups),
        parts_(parts),
        rows_(rows) {
    if (sharers_ > 1) sums_ = arena.take_rows<Real>(heads / groups_ * parts * rows, columns);
  }

  /// Takes one output head's share of a block, and overwrites `share`.
  void add(Index out_head, Index part, Rows<Real> share, const MutableBlock& to) const {
    if (!to) return;
    if (sharers_ == 1) return Pack<S>::write(share, to);
    const Rows<Real> sum = partial_sum(out_head, part);
    const bool first = place_in_sum(out_head) == 0;
    const bool last = is_last(out_head);
    for (Index row = 0; row < to.rows; ++row) {
      if (!first) S::add(share[row], 1, sum[row], to.columns);
      if (!last) S::scale(sum[row], 1, share[row], to.columns);
    }
    if (last) Pack<S>::write(share, to);
  }

  /// Queues the memory that `add` will touch.
  void prefetch(Prefetcher& prefetcher, Index out_head, Index part, const MutableBlock& to) const {
    if (!to) return;
    if (sharers_ > 1)
      prefetcher.add(partial_sum(out_head, part).data, rows_ * sums_.stride * Index{sizeof(Real)});
    if (is_last(out_head)) prefetcher.add(to);
  }

 private:
  [[nodiscard]] Rows<Real> partial_sum(Index out_head, Index part) const {
    const Index head_in_task =
        tiled_ ? out_head % heads_ / groups_ : out_head / sharers_ % (heads_ / groups_);
    return sums_.from((head_in_task * parts_ + part) * rows_);
  }

  [[nodiscard]] bool is_last(Index out_head) const {
    return sharers_ == 1 || place_in_sum(out_head) + 1 == sharers_;
  }

  [[nodiscard]] Index place_in_sum(Index out_head) const {
    return tiled_ ? out_head / heads_ : out_head % sharers_;
  }

  bool tiled_;
  Index heads_;
  Index sharers_;
  Index groups_;
  Index parts_;
  Index rows_;
  Rows<Real> sums_;
};

}  // namespace qdelta::detail::cpu
