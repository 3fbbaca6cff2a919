// What the executors on the host do with padding: a sequence without a slot, and the tokens after
// the last packed sequence.
#pragma once

#include "qdelta/core/problem.hpp"
#include "qdelta/core/tensor.hpp"

namespace qdelta::detail {

/// Zeros for the tokens of a sequence, in a tensor that is [B, T, ...] or absent.
inline void zero_tokens(const MutableView& tensor, const Sequence& sequence) {
  if (sequence.length() == 0) return;
  fill(tensor.select(0, sequence.row).slice(0, sequence.begin, sequence.end), 0.0);
}

/// Padding touches no state, and its output is zero.
inline void write_padding(const Problem& problem, const Sequence& sequence) {
  zero_tokens(problem.out, sequence);
}

/// The gradients of the tokens after the last sequence are zero.
inline void write_trailing_padding(const BackwardProblem& problem) {
  const Sequence padding = problem.forward.trailing_padding();
  for_each_tensor(
      [&]<class Void>(const Argument& argument, const BasicView<Void>& gradient) {
        if constexpr (!std::is_const_v<Void>) {
          if (gradient && argument.is(kPerToken)) zero_tokens(gradient, padding);
        }
      },
      problem);
}

}  // namespace qdelta::detail
