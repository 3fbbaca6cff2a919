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
struct Site {
  Sequence sequence;
  Index output_head;
};

struct Hypothesis {
  Problem problem{};  ///< the inputs, under the kernel's conventions
  StateLayout final_layout = StateLayout::kv;
  std::function<void(Head&, const Sequence&, Index value_head)> edit{};  ///< alters the inputs
  Algorithm algorithm{};  ///< the recurrence if empty
  bool leaks = false;     ///< each sequence starts where the one before it ended

  [[nodiscard]] Index value_head(const Site& site) const {
    const Shape& s = problem.shape;
    return problem.shared_head(site.output_head, s.output_heads(), s.value_heads);
  }

  [[nodiscard]] Head inputs(const Site& site) const {
    const Index reader = problem.head_map == HeadMap::tiled
                             ? site.output_head / problem.shape.value_heads
                             : site.output_head % problem.query_group_size();
    Head head = gather_head(problem, site.sequence, value_head(site), reader);
    if (edit) edit(head, site.sequence, value_head(site));
    return head;
  }

  [[nodiscard]] Mat initial(const Site& site) const {
    return gather_state(problem, problem.initial, site.sequence.slot, value_head(site));
  }

  [[nodiscard]] Mat run(const Head& head, Mat& state) const {
    return algorithm ? algorithm(head, state) : reference::recurrent(head, state);
  }

  /// The K × V part of row-major final states that belongs to a site.
  template <class Void>
  [[nodiscard]] BasicView<Void> final(const BasicView<Void>& states, const Site& site) const {
    return read_as(states, problem.shape, final_layout)
        .select(0, site.sequence.slot)
        .select(0, value_head(site));
  }

  /// Calls `visit(site, inputs, state)`, which has to take the state to the sequence's end.
  template <class Visit>
  void for_each_site(const Visit& visit) const {
    for (Index head = 0; head < problem.shape.output_heads(); ++head) {
      Mat state;
      for (Index n = 0; n < problem.shape.sequences; ++n) {
        const Site site{problem.sequence(n), head};
        if (n == 0 || !leaks) state = initial(site);
        visit(site, inputs(site), state);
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
