// The backward pass, on any executor.
#pragma once

#include "qdelta/core/forward.hpp"

namespace qdelta {
namespace detail {

inline void require_differentiable(const Inputs& in, const States& states) {
  for (const Named& raw : {Named{"raw.decay", in.raw.decay}, Named{"raw.a", in.raw.a},
                           Named{"raw.beta_logit", in.raw.beta_logit},
                           Named{"raw.lambda_logit", in.raw.lambda_logit}}) {
    require_absent(raw, "backward takes log_decay, beta and lambda themselves");
  }
  require_absent({"slots", states.slots}, "backward takes one state for each sequence");
  require_absent({"snapshots", states.snapshots}, "snapshots have no gradient");
  require_absent({"final_state", states.final}, "backward only reads the initial state");
}

inline void require_gradient_of(const Named& gradient, const View& input) {
  if (!input) require_absent(gradient, "that input is not given");
  if (gradient.tensor) require_shape(gradient, "the shape of its input", input.shape);
}

inline BackwardProblem validate_backward(const Inputs& in, const States& states,
                                         const OutputGradients& given, const InputGradients& wanted,
                                         const Options& options = {}, Device device = Device::cpu) {
  require_differentiable(in, states);
  BackwardProblem problem{validate_inputs(in, states, options, device), given, wanted};
  const Shape& shape = problem.forward.shape;
  const Named read[] = {{"grad_out", given.out},
                        {"grad_final_state", given.final_state},
                        {"initial_state", states.initial}};
  const Named written[] = {
      {"grad_q", wanted.q},       {"grad_k", wanted.k},
      {"grad_v", wanted.v},       {"grad_log_decay", wanted.log_decay},
      {"grad_beta", wanted.beta}, {"grad_lambda", wanted.lambda},
      {"grad_x", wanted.x},       {"grad_initial_state", wanted.initial_state}};
  admit(problem.forward, read, options, device);
  admit(problem.forward, written, options, device);

  if (given.out) require_shape(read[0], "[B, T, max(Hq, Hv), V]", shape.output());
  require_state(read[1], shape, states.layout);
  const Named* gradient = written;
  for (const View& input : {in.q, in.k, in.v, in.log_decay, in.beta, in.lambda, in.x}) {
    require_gradient_of(*gradient++, input);
  }
  require_state(*gradient, shape, states.layout);
  require_inputs_untouched(written, in, states);
  require_writable(written, read);

  problem.given.final_state = key_first(given.final_state, states.layout);
  problem.wanted.initial_state = key_first(wanted.initial_state, states.layout);
  return problem;
}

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
