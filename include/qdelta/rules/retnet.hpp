// RetNet: linear attention with the fixed decay α = 1 − 2^(−5−h) in head h.
#pragma once

#include <cmath>

#include "qdelta/rules/rewrite.hpp"

namespace qdelta {
namespace detail {

/// Calls `run(inputs)` with RetNet's decay in them.
template <class Run>
void with_retnet_decay(Inputs in, const Options& options, const Run& run) {
  require_absent({"log_decay", in.log_decay}, "RetNet's decay is fixed");
  require_absent({"x", in.x}, "RetNet does not erase");
  if (in.rule != Rule::automatic && in.rule != Rule::linear) {
    QDELTA_FAIL("rule", name_of(Rule::linear), name_of(in.rule));
  }
  const Shape shape = in.shape();
  Tensor by_head({shape.value_heads}, working_type(options, {in.q, in.k, in.v}));
  for (Index head = 0; head < shape.value_heads; ++head) {
    by_head.view().set(std::log1p(-std::exp2(-5.0 - static_cast<double>(head))), head);
  }
  in.log_decay = {by_head.view().data, by_head.dtype(),
                  Dims{shape.batch, shape.tokens, shape.value_heads}, Dims{0, 0, 1}};
  in.rule = Rule::linear;
  run(in);
}

}  // namespace detail

/// Called as `forward` is, without a decay.
template <HostExecutor Where>
void retnet(Where&& executor, const Inputs& in, const States& states, const MutableView& out,
            const Options& options = {}) {
  detail::with_retnet_decay(in, options, [&](const Inputs& whole) {
    qdelta::forward(executor, whole, states, out, options);
  });
}

/// Called as `backward` is, without a decay.
template <HostExecutor Where>
void retnet_backward(Where&& executor, const Inputs& in, const States& states,
                     const OutputGradients& given, const InputGradients& wanted,
                     const Options& options = {}) {
  detail::with_retnet_decay(in, options, [&](const Inputs& whole) {
    qdelta::backward(executor, whole, states, given, wanted, options);
  });
}

}  // namespace qdelta
