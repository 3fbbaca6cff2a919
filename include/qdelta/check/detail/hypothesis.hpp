// One account of what a kernel computes: the recurrence, or the recurrence with a mistake.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "qdelta/check/case.hpp"
#include "qdelta/check/detail/chunk_form.hpp"
#include "qdelta/reference/gather.hpp"

namespace qdelta::detail::checker {

/// Takes the state over the tokens of one head, and returns the outputs.
using Algorithm = std::function<Mat(const Head&, Mat& state)>;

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

using Edit = std::function<void(Head&, const Sequence&, Index value_head)>;

struct Hypothesis {
  Problem problem{};  ///< the inputs, under the kernel's conventions
  StateLayout final_layout = StateLayout::kv;
  std::vector<Edit> edits{};  ///< each alters the inputs
  Chunked chunked{};          ///< the method, if it has a size
  Algorithm algorithm{};      ///< or else this, or else the recurrence
  bool leaks = false;         ///< each sequence starts where the one before it ended

  [[nodiscard]] bool is_recurrence() const { return chunked.size == 0 && !algorithm; }

  [[nodiscard]] Index value_head(const HeadSlice& slice) const {
    const Shape& s = problem.shape;
    return problem.shared_head(slice.output_head, s.output_heads(), s.value_heads);
  }

  [[nodiscard]] Head inputs(const HeadSlice& slice) const {
    const Index group_member = problem.head_map == HeadMap::tiled
                                   ? slice.output_head / problem.shape.value_heads
                                   : slice.output_head % problem.query_group_size();
    Head head = gather_head(problem, slice.sequence, value_head(slice), group_member);
    for (const Edit& edit : edits) edit(head, slice.sequence, value_head(slice));
    return head;
  }

  [[nodiscard]] Mat initial(const HeadSlice& slice) const {
    return gather_state(problem, problem.initial, slice.sequence.slot, value_head(slice));
  }

  [[nodiscard]] Mat run(const Head& head, Mat& state) const {
    if (chunked.size > 0) return chunked.run(head, state);
    return algorithm ? algorithm(head, state) : reference::recurrent(head, state);
  }

  /// The K × V part of row-major final states that belongs to a slice.
  template <class Void>
  [[nodiscard]] BasicView<Void> final(const BasicView<Void>& states, const HeadSlice& slice) const {
    return read_as(states, problem.shape, final_layout)
        .select(0, slice.sequence.slot)
        .select(0, value_head(slice));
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
