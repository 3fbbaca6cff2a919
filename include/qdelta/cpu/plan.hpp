// Cuts a forward call into tasks. No cut changes a bit of the result: heads are independent, and
// so are the columns of a state.
#pragma once

#include <algorithm>
#include <cmath>

#include "qdelta/cpu/task.hpp"

namespace qdelta::detail::cpu {

/// Threads that are worth waking for this many tokens of a call.
inline int useful_threads(const Shape& shape, Index tokens, int threads) {
  const double work = double(tokens) * double(shape.output_heads()) * double(shape.key_dim) *
                      double(shape.value_dim);
  return static_cast<int>(std::clamp(work / kWorkPerThread, 1.0, double(threads)));
}

class Plan {
 public:
  Index longest = 0;  ///< in tokens
  Index shortest = 0;
  int threads = 1;

  Plan(const Problem& problem, int available_threads) : shape_(problem.shape) {
    shortest = shape_.tokens + 1;
    Index tokens = 0;
    for (Index n = 0; n < shape_.sequences; ++n) {
      const Sequence sequence = problem.sequence(n);
      if (sequence.slot < 0) continue;
      longest = max_of(longest, sequence.length());
      shortest = min_of(shortest, sequence.length());
      tokens += max_of(sequence.length(), 1);
    }
    shortest = min_of(shortest, longest);
    threads = useful_threads(shape_, tokens, available_threads);
    const double like_longest = double(max_of(tokens, 1)) / double(max_of(longest, 1));
    choose_cut(problem, like_longest);
    const bool in_pairs = problem.options.precision == Precision::bf16 ||
                          problem.initial.dtype == DType::bf16 ||
                          problem.final.dtype == DType::bf16;
    if (columns_ == kColumnGrain && !in_pairs && 2 * count() < threads) columns_ = kNarrowestSlice;
  }

  [[nodiscard]] Index count() const { return shape_.sequences * per_sequence(); }
  [[nodiscard]] Index per_sequence() const { return shape_.value_heads / heads_ * slices(); }

  [[nodiscard]] Task task(Index index) const {
    const Index within = index % per_sequence();
    const Index first_column = within % slices() * columns_;
    return {.sequence = index / per_sequence(),
            .first_place = within / slices() * heads_,
            .heads = heads_,
            .first_column = first_column,
            .columns = min_of(columns_, shape_.value_dim - first_column),
            .slice = within % slices()};
  }

  /// The tasks that have one head, which are neighbours.
  [[nodiscard]] Index slices() const { return ceil_div(shape_.value_dim, columns_); }

 private:
  /// Large tasks share more work, and small ones fill more threads. Takes the cut that finishes
  /// first, counting the batch as `sequences` copies of its longest sequence.
  void choose_cut(const Problem& problem, double sequences) {
    const Index group = shape_.value_heads / shape_.key_heads;
    const Index grains = ceil_div(shape_.value_dim, kColumnGrain);
    // With time innermost heads share no pages, and many together would overflow the TLB.
    const bool time_innermost = problem.v.strides[1] < problem.v.strides[3];
    const Index most = time_innermost ? min_of(group, kMostHeadsTogether) : kMostHeadsTogether;
    double best = HUGE_VAL;
    for (Index heads = most; heads >= 1; --heads) {
      if (shape_.value_heads % heads != 0 || (group % heads != 0 && heads % group != 0)) continue;
      const Index shared_work = ceil_div(heads, group) * kSharedWorkInColumns;
      for (Index slices = 1; slices <= min_of(grains, threads); ++slices) {
        const Index columns = ceil_div(grains, slices) * kColumnGrain;
        if (heads > 1 && heads * state_bytes(problem, columns) > kGroupStateBytes) continue;
        const Index each = shape_.value_heads / heads * ceil_div(shape_.value_dim, columns);
        const double rounds = std::ceil(sequences * double(each) / threads);
        const double time = rounds * double(heads * columns + shared_work);
        if (time >= best) continue;
        best = time;
        heads_ = heads;
        columns_ = columns;
      }
    }
  }

  Shape shape_;
  Index heads_ = 1;
  Index columns_ = 1;
};

}  // namespace qdelta::detail::cpu
