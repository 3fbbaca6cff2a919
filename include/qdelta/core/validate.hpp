// From the caller's arguments to a Problem, or to an Error.
#pragma once

#include <cmath>
#include <string>

#include "qdelta/core/validate_gates.hpp"
#include "qdelta/core/validate_states.hpp"

namespace qdelta::detail {

inline constexpr OutputGradients kNoneGiven{};
inline constexpr InputGradients kNoneWanted{};

/// The tensors of a forward or backward call, where the table of arguments looks for them.
struct CallTensors {
  const Inputs& inputs;
  const States& states;
  MutableView out{};  ///< a copy, so that no two fields have one address
  const OutputGradients& given = kNoneGiven;
  const InputGradients& wanted = kNoneWanted;
};

inline void require_heads(const Inputs& in, const Shape& s) {
  for (const Named& argument : {Named{"q", in.q}, Named{"k", in.k}, Named{"v", in.v}}) {
    if (argument.tensor.shape[2] < 1 || argument.tensor.shape[3] < 1) {
      throw Error(argument.name, "at least one head, of size 1 or more", describe(argument.tensor));
    }
  }
  require_shape({"k", in.k}, "[B, T, Hk, K]", {s.batch, s.tokens, s.key_heads, s.key_dim});
  require_shape({"v", in.v}, "[B, T, Hv, V]", {s.batch, s.tokens, s.value_heads, s.value_dim});
  const auto value_heads = [&] { return "v's " + std::to_string(s.value_heads); };
  if (s.value_heads % s.key_heads != 0) {
    throw Error("k", "a number of heads that divides " + value_heads(), describe(in.k));
  }
  if (s.value_heads % s.query_heads != 0 && s.query_heads % s.value_heads != 0) {
    throw Error("q", "a number of heads that divides or is a multiple of " + value_heads(),
                describe(in.q));
  }
  if (in.x) {
    const bool per_key_head = in.x.rank() == 4 && in.x.shape[2] == s.key_heads;
    require_shape({"x", in.x}, "[B, T, Hk or Hv, K]",
                  {s.batch, s.tokens, per_key_head ? s.key_heads : s.value_heads, s.key_dim});
  }
}

/// Checks that a tensor can be used, and widens an automatic precision to f64 if it is f64.
inline void admit(Problem& problem, const Argument& argument, const View& tensor,
                  const Options& options, Device device) {
  require_usable({argument.name, tensor}, device, !argument.is(kIndices));
  if (tensor.dtype == DType::f64 && options.precision == Precision::automatic) {
    problem.options.precision = Precision::f64;
  }
}

/// Checks each tensor by itself, and the inputs and states against each other.
inline Problem validate_call(const CallTensors& call, const Options& options, Device device) {
  const Inputs& in = call.inputs;
  Problem problem{
      .shape = in.shape(), .head_map = in.head_map, .l2norm = in.l2norm, .options = options};
  if (options.precision == Precision::automatic) problem.options.precision = Precision::f32;
  if (options.batch_invariant && options.method == Method::automatic) {
    problem.options.method = Method::chunked;
  }
  if (options.chunk < 0) throw Error("chunk", "0 or more", std::to_string(options.chunk));
  tensor_table([&]<class Field>(const Argument& argument, auto in_call, Field in_problem) {
    if (!in_call(call)) return;
    admit(problem, argument, in_call(call), options, device);
    if constexpr (std::is_invocable_v<Field, Problem&>) in_problem(problem) = in_call(call);
  });
  require_heads(in, problem.shape);
  set_gates(problem, in);

  problem.scale = in.scale.value_or(1.0 / std::sqrt(static_cast<double>(problem.shape.key_dim)));
  if (!std::isfinite(problem.scale)) {
    throw Error("scale", "a finite number", std::to_string(problem.scale));
  }
  if (in.cu_seqlens) {
    if (problem.shape.batch != 1) throw Error("cu_seqlens", "B = 1", "q of " + describe(in.q));
    if (device == Device::cpu) require_bounds(in.cu_seqlens, problem.shape.tokens);
  }
  set_states(problem, call.states, device);
  return problem;
}

/// Everything but the output: for code that only reads a call's inputs.
inline Problem validate_inputs(const Inputs& in, const States& states = {},
                               const Options& options = {}, Device device = Device::cpu) {
  return validate_call({in, states}, options, device);
}

/// A result, at `field` of the call, shares no element with itself, an input or an earlier result.
inline void require_own_memory(const CallTensors& call, const Named& result, const void* field) {
  if (may_overlap_itself(result.tensor)) {
    throw Error(result.name, "a separate address for each element",
                describe(result.tensor) + " with strides " + to_string(result.tensor.strides));
  }
  const States& states = call.states;
  const bool in_place = field == &states.final && same_elements(states.initial, states.final);
  bool earlier = true;
  for_each_tensor(
      [&](const Argument& argument, const auto& other) {
        const void* address = &other;
        earlier = earlier && address != field;
        if (!other || (argument.is(kWritten) && !earlier)) return;
        if (!in_place || address != &states.initial) require_apart(result, argument.name, other);
      },
      call);
}

inline void require_writable(const CallTensors& call) {
  for_each_tensor(
      [&](const Argument& argument, const auto& tensor) {
        if (!argument.is(kWritten) || !tensor) return;
        require_own_memory(call, {argument.name, tensor}, &tensor);
      },
      call);
}

inline Problem validate(const Inputs& in, const States& states, const MutableView& out,
                        const Options& options = {}, Device device = Device::cpu) {
  const CallTensors call{in, states, out};
  Problem problem = validate_call(call, options, device);
  require_shape({"out", out}, "[B, T, max(Hq, Hv), V]", problem.shape.output());
  require_writable(call);
  return problem;
}

}  // namespace qdelta::detail
