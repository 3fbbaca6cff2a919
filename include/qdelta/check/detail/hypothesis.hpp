// One account of what a kernel computes: the recurrence, or the recurrence with a mistake.
#pragma once

#include <functional>
#include <utility>

#include "qdelta/check/case.hpp"
#include "qdelta/check/detail/arithmetic.hpp"
#include "qdelta/reference/gather.hpp"

namespace qdelta::detail::checker {

using Mat = reference::Matrix<double>;
using Head = reference::Head<double>;

/// Takes the state over the tokens of one head, and returns the outputs.
using Algorithm = std::function<Mat(const Head&, Mat& state)>;

inline Mat rounded(Mat values, int bits) {
  for (double& value : std::span(values.data(), static_cast<std::size_t>(values.size()))) {
    value = round_to_bits(value, bits);
  }
  return values;
}

/// Row-major states as [N, Hv, K, V], their memory taken to be in `layout` whatever their shape.
template <class Void>
BasicView<Void> read_as(const BasicView<Void>& states, const Shape& shape, StateLayout layout) {
  return key_first(states.reshaped(state_shape(shape, layout)), layout);
}

/// The tokens of one sequence, or the first of them, for one output head.
struct HeadSlice {
  Sequence sequence;
  Index output_head;
};

struct Hypothesis {
  Problem problem{};  ///< the inputs, under the kernel's conventions
  StateLayout final_layout = StateLayout::kv;
  std::function<void(Head&, const Sequence&, Index value_head)> edit{};  ///< alters the inputs
  Algorithm algorithm{};  ///< the recurrence if empty
  bool leaks = false;     ///< each sequence starts where the one before it ended

  [[nodiscard]] Index value_head(const HeadSlice& slice) const {
    const Shape& s = problem.shape;
    return problem.shared_head(slice.output_head, s.output_heads(), s.value_heads);
  }

  [[nodiscard]] Head inputs(const HeadSlice& slice) const {
    const Index group_member = problem.head_map == HeadMap::tiled
                                   ? slice.output_head / problem.shape.value_heads
                                   : slice.output_head % problem.query_group_size();
    Head head = gather_head(problem, slice.sequence, value_head(slice), group_member);
    if (edit) edit(head, slice.sequence, value_head(slice));
    return head;
  }

  [[nodiscard]] Mat initial(const HeadSlice& slice) const {
    return gather_state(problem, problem.initial, slice.sequence.slot, value_head(slice));
  }

  [[nodiscard]] Mat run(const Head& head, Mat& state) const {
    return algorithm ? algorithm(head, state) : reference::recurrent(head, state);
  }

  /// The K × V part of row-major final states that belongs to a slice.
  template <class Void>
  [[nodiscard]] BasicView<Void> final(const BasicView<Void>& states, const HeadSlice& slice) const {
    return read_as(states, problem.shape, final_layout)
        .select(0, slice.sequence.slot)
        .select(0, value_head(slice));
  }

  /// Calls `visit(slice, inputs, state)`, which has to take the state to the sequence's end.
  template <class Visit>
  void for_each_slice(const Visit& visit) const {
    for (Index head = 0; head < problem.shape.output_heads(); ++head) {
      Mat state;
      for (Index n = 0; n < problem.shape.sequences; ++n) {
        const HeadSlice slice{problem.sequence(n), head};
        if (n == 0 || !leaks) state = initial(slice);
        visit(slice, inputs(slice), state);
      }
    }
  }
};

inline Index longest_sequence(const Problem& problem) {
  Index longest = 0;
  for (Index n = 0; n < problem.shape.sequences; ++n) {
    longest = max_of(longest, problem.sequence(n).length());
  }
  return longest;
}

}  // namespace qdelta::detail::checker
