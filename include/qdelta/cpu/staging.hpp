// Stand-ins for the gradients that a kernel cannot sum in the caller's memory.
#pragma once

#include <vector>

#include "qdelta/core/problem.hpp"
#include "qdelta/core/tensor.hpp"

namespace qdelta::detail::cpu {

/// Heads that share an input add to its gradient one after another. That needs a type as wide as
/// the arithmetic; and a gate shared by all heads needs a place for each, as threads would meet.
class GradientStaging {
 public:
  explicit GradientStaging(const BackwardProblem& given) : problem_(given) {
    InputGradients& wanted = problem_.wanted;
    const Index value_heads = given.forward.shape.value_heads;
    staged_.reserve(8);
    for (MutableView* vectors : {&wanted.q, &wanted.k, &wanted.v, &wanted.x}) {
      stage(*vectors, 2, vectors->shape[2]);
    }
    for (MutableView* gate : {&wanted.log_decay, &wanted.beta, &wanted.lambda}) {
      stage(*gate, 2, value_heads);
    }
    stage(wanted.initial_state, 1, value_heads);
  }

  [[nodiscard]] const BackwardProblem& problem() const { return problem_; }

  /// Moves the sums to the caller's tensors.
  void finish() const {
    for (const Staged& entry : staged_) {
      if (entry.sums.shape() == entry.target.shape) {
        copy(entry.sums, entry.target);
      } else {
        sum_over_heads(entry.sums, entry.target);
      }
    }
  }

 private:
  struct Staged {
    MutableView target;
    Tensor sums;
  };

  void stage(MutableView& gradient, int head_axis, Index heads) {
    if (!gradient) return;
    const Problem& forward = problem_.forward;
    const DType wide = forward.options.precision == Precision::f64 ? DType::f64 : DType::f32;
    const bool shared = heads < forward.shape.output_heads();
    const bool narrow = size_of(gradient.dtype) < size_of(wide);
    if (!(shared && narrow) && gradient.shape[head_axis] == heads) return;
    Dims shape = gradient.shape;
    shape[head_axis] = heads;
    staged_.push_back({gradient, Tensor(shape, wide)});
    gradient = staged_.back().sums.view();
  }

  static void sum_over_heads(const View& from, const MutableView& to) {
    for (Index row = 0; row < from.shape[0]; ++row) {
      for (Index token = 0; token < from.shape[1]; ++token) {
        double total = 0;
        for (Index head = 0; head < from.shape[2]; ++head) total += from.get(row, token, head);
        to.set(total, row, token);
      }
    }
  }

  BackwardProblem problem_;
  std::vector<Staged> staged_;
};

}  // namespace qdelta::detail::cpu
