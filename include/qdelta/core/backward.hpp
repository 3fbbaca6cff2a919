// The backward pass, on any executor.
#pragma once

#include "qdelta/core/forward.hpp"

namespace qdelta {
namespace detail {

inline void require_differentiable(const CallTensors& call) {
  for_each_tensor(
      [](const Argument& argument, const auto& tensor) {
        if (!tensor) return;
        if (argument.is(kRawGate)) {
          require_absent({argument.name, tensor}, "backward takes the gates themselves");
        } else if (argument.is(kWritten) && !argument.is(kGradient)) {
          require_absent({argument.name, tensor}, "backward only reads the initial state");
        } else if (argument.is(kServing)) {
          require_absent({argument.name, tensor}, "backward takes one state for each sequence");
        }
      },
      call);
}

/// The gradient of a tensor of tokens is shaped like it.
inline void require_gradient_shapes(const CallTensors& call) {
  const Dims* shapes[sizeof(InputGradients) / sizeof(MutableView)] = {};
  int inputs = 0;
  int gradients = 0;
  for_each_tensor(
      [&](const Argument& argument, const auto& tensor) {
        if (argument.is(kDifferentiable)) shapes[inputs++] = &tensor.shape;
        if (!argument.is(kGradient | kWritten | kPerToken)) return;
        const Dims& input = *shapes[gradients++];
        if (!tensor) return;
        if (input.rank() == 0) require_absent({argument.name, tensor}, "that input is not given");
        require_shape({argument.name, tensor}, "the shape of its input", input);
      },
      call);
}

template <class = void>
BackwardProblem validate_backward(const Inputs& in, const States& states,
                                  const OutputGradients& given, const InputGradients& wanted,
                                  const Options& options = {}, Device device = Device::cpu) {
  const CallTensors call{in, states, {}, given, wanted};
  require_differentiable(call);
  BackwardProblem problem{validate_call(call, options, device), given, wanted};
  const Shape& shape = problem.forward.shape;
  if (given.out) require_shape({"grad_out", given.out}, "[B, T, max(Hq, Hv), V]", shape.output());
  require_state({"grad_final_state", given.final_state}, shape, states.layout);
  require_gradient_shapes(call);
  require_state({"grad_initial_state", wanted.initial_state}, shape, states.layout);
  require_writable(call);

  problem.given.final_state = key_first(given.final_state, states.layout);
  problem.wanted.initial_state = key_first(wanted.initial_state, states.layout);
  return problem;
}

#ifdef QDELTA_COMPILED
extern template BackwardProblem validate_backward(const Inputs&, const States&,
                                                  const OutputGradients&, const InputGradients&,
                                                  const Options&, Device);
#endif

}  // namespace detail

/// The gradients of the inputs of `forward`, from those of its results. It needs nothing saved:
/// `in`, `states.initial` and `states.layout` are what the forward call was given.
template <Executor Where>
void backward(Where&& executor, const Inputs& in, const States& states,
              const OutputGradients& given, const InputGradients& wanted,
              const Options& options = {}) {
  executor.run(detail::validate_backward(in, states, given, wanted, options,
                                         std::remove_cvref_t<Where>::device));
}

}  // namespace qdelta
