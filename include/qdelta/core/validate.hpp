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
      QDELTA_FAIL(argument.name, "at least one head, of size 1 or more", describe(argument.tensor));
    }
  }
  require_shape({"k", in.k}, "[B, T, Hk, K]", {s.batch, s.tokens, s.key_heads, s.key_dim});
  require_shape({"v", in.v}, "[B, T, Hv, V]", {s.batch, s.tokens, s.value_heads, s.value_dim});
  const auto value_heads = [&] { return "v's " + std::to_string(s.value_heads); };
  if (s.value_heads % s.key_heads != 0) {
    QDELTA_FAIL("k", "a number of heads that divides " + value_heads(), describe(in.k));
  }
  if (s.value_heads % s.query_heads != 0 && s.query_heads % s.value_heads != 0) {
    QDELTA_FAIL("q", "a number of heads that divides or is a multiple of " + value_heads(),
                describe(in.q));
  }
  if (in.x) {
    const bool per_key_head = in.x.rank() == 4 && in.x.shape[2] == s.key_heads;
    require_shape({"x", in.x}, "[B, T, Hk or Hv, K]",
                  {s.batch, s.tokens, per_key_head ? s.key_heads : s.value_heads, s.key_dim});
  }
}

/// Checks that a tensor can be used, and widens an automatic precision to f64 if it is f64.
QDELTA_NEVER_INLINE inline void admit(Problem& problem, const Argument& argument,
                                      const View& tensor, const Options& options, Device device) {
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
  if (options.chunk < 0) QDELTA_FAIL("chunk", "0 or more", std::to_string(options.chunk));
  tensor_table([&]<class Field>(const Argument& argument, auto in_call, Field in_problem) {
    if (!in_call(call)) return;
    admit(problem, argument, in_call(call), options, device);
    if constexpr (std::is_invocable_v<Field, Problem&>) in_problem(problem) = in_call(call);
  });
  require_heads(in, problem.shape);
  set_gates(problem, in);

  problem.scale = in.scale.value_or(1.0 / std::sqrt(static_cast<double>(problem.shape.key_dim)));
  if (!std::isfinite(problem.scale)) {
    QDELTA_FAIL("scale", "a finite number", std::to_string(problem.scale));
  }
  if (in.cu_seqlens) {
    if (problem.shape.batch != 1) QDELTA_FAIL("cu_seqlens", "B = 1", "q of " + describe(in.q));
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

/// A tensor that a call has. One of the two pointers is null.
struct Present {
  const char* name;
  const View* input;
  const MutableView* result;
  ByteRange bytes;

  QDELTA_NEVER_INLINE static Present of(const char* name, const View& in) {
    return {name, &in, nullptr, byte_range(in)};
  }
  QDELTA_NEVER_INLINE static Present of(const char* name, const MutableView& out) {
    return {name, nullptr, &out, byte_range(out)};
  }
  [[nodiscard]] View view() const { return input != nullptr ? *input : View(*result); }
};

/// No result shares an element with itself, an input or another result, but for a state that is
/// updated in place.
inline void require_writable(const CallTensors& call) {
  Present storage[kTensorCount];
  Present* end = storage;
  for_each_tensor(
      [&](const Argument& argument, const auto& tensor) {
        if (tensor) *end++ = Present::of(argument.name, tensor);
      },
      call);
  const States& states = call.states;
  for (const Present* own = storage; own != end; ++own) {
    if (own->result == nullptr) continue;
    const Named result{own->name, *own->result};
    require_distinct_elements(result);
    for (const Present* other = storage; other != end; ++other) {
      if ((other->result != nullptr && other >= own) || lie_apart(own->bytes, other->bytes))
        continue;
      const bool states_pair = own->result == &states.final && other->input == &states.initial;
      if (states_pair && same_elements(states.initial, states.final)) continue;
      require_apart(result, other->name, other->view());
    }
  }
}

/// A template only so that the compiled library can hold the one copy of it.
template <class = void>
Problem validate(const Inputs& in, const States& states, const MutableView& out,
                 const Options& options = {}, Device device = Device::cpu) {
  const CallTensors call{in, states, out};
  Problem problem = validate_call(call, options, device);
  require_shape({"out", out}, "[B, T, max(Hq, Hv), V]", problem.shape.output());
  require_writable(call);
  return problem;
}

#ifdef QDELTA_COMPILED
extern template Problem validate(const Inputs&, const States&, const MutableView&, const Options&,
                                 Device);
#endif

}  // namespace qdelta::detail
