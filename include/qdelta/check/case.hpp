// A whole call in host memory: what a case file holds.
#pragma once

#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>

#include "qdelta/core/backward.hpp"

namespace qdelta {

/// What `forward` gives.
struct Results {
  Tensor out{};
  Tensor final_state{};
};

/// What `backward` gives. Those of absent inputs are absent.
struct Gradients {
  Tensor q{}, k{}, v{}, log_decay{}, beta{}, lambda{}, x{}, initial_state{};

  [[nodiscard]] InputGradients views() {
    return {q, k, v, log_decay, beta, lambda, x, initial_state};
  }
};

/// Inputs that own their memory, with their conventions. See `Inputs` for the fields.
struct Case {
  Tensor q{}, k{}, v{}, log_decay{}, beta{}, lambda{}, x{}, cu_seqlens{}, initial_state{};

  Rule rule = Rule::automatic;
  std::optional<double> scale{};
  bool l2norm = false;
  HeadMap head_map = HeadMap::interleaved;
  StateLayout state_layout = StateLayout::kv;
  /// Asks a kernel under test to run on copies of the tensors whose strides are not row-major.
  bool strided = false;

  [[nodiscard]] Inputs inputs() const {
    return {q, k, v, log_decay, beta, lambda, x, cu_seqlens, {}, rule, scale, l2norm, head_map};
  }
  [[nodiscard]] Shape shape() const { return inputs().shape(); }
  [[nodiscard]] States states(const MutableView& final = {}) const {
    return {.initial = initial_state, .final = final, .layout = state_layout};
  }

  /// Zeros in the shapes of the results.
  [[nodiscard]] Results blank_results(DType out_type, DType state_type) const {
    return {Tensor(shape().output(), out_type),
            Tensor(state_shape(shape(), state_layout), state_type)};
  }

  /// Zeros in the shapes of the gradients.
  [[nodiscard]] Gradients blank_gradients(DType type) const {
    const auto like = [&](const Tensor& input) { return Tensor(input.shape(), type); };
    Gradients blank{like(q), like(k), like(v), like(log_decay), like(beta), like(lambda), like(x)};
    blank.initial_state = like(initial_state);
    return blank;
  }
};

namespace detail {

/// A case and its results, under the paths of members that core/arguments.hpp knows.
template <class AnyCase, class AnyResults, class AnyGradients>
struct StoredCall {
  template <class Owner, class Field>
  using Member = std::conditional_t<std::is_const_v<Owner>, const Field, Field>&;

  StoredCall(AnyCase& c, AnyResults& results, AnyResults& incoming, AnyGradients& gradients)
      : inputs(c),
        states{c.initial_state, results.final_state, c.state_layout},
        out(results.out),
        given(incoming),
        wanted(gradients) {}

  AnyCase& inputs;
  struct {
    Member<AnyCase, Tensor> initial;
    Member<AnyResults, Tensor> final;
    Member<AnyCase, StateLayout> layout;
  } states;
  Member<AnyResults, Tensor> out;
  AnyResults& given;
  AnyGradients& wanted;
};

/// Calls `visit(name, tensor)` for each tensor that a case file can hold, absent ones too.
void for_each_stored(auto& inputs, auto& results, auto& incoming, auto& gradients,
                     const auto& visit) {
  StoredCall call(inputs, results, incoming, gradients);
  for_each_tensor([&](const Argument& argument, auto& tensor) { visit(argument.file, tensor); },
                  call);
}

constexpr const char* file_name(std::string_view name) {
  return name_in(&Argument::file, name).data();
}

/// Each gradient, under its name in a case file.
inline constexpr std::pair<const char*, Tensor Gradients::*> kGradientFields[] = {
    {file_name("grad_q"), &Gradients::q},
    {file_name("grad_k"), &Gradients::k},
    {file_name("grad_v"), &Gradients::v},
    {file_name("grad_log_decay"), &Gradients::log_decay},
    {file_name("grad_beta"), &Gradients::beta},
    {file_name("grad_lambda"), &Gradients::lambda},
    {file_name("grad_x"), &Gradients::x},
    {file_name("grad_initial_state"), &Gradients::initial_state}};

/// The values of a raw gate.
inline Tensor evaluated(const Gate& gate, const Dims& shape, DType type) {
  Tensor values(shape, DType::f64);
  const Index keys = shape.rank() == 4 ? shape[3] : 1;
  Index at = 0;
  for (double& value : values.elements<double>()) {
    const Index token = at / keys / shape[2];
    value = gate.at<double>(token / shape[1], token % shape[1], at / keys % shape[2], at % keys);
    ++at;
  }
  return {values, type};
}

}  // namespace detail

/// A copy of a call on host tensors, with its raw gates evaluated. It takes no pool of states.
inline Case to_case(const Inputs& in, const States& states = {}) {
  const detail::Problem problem = detail::validate_inputs(in, states);
  Case c;
  Results none;
  Gradients no_gradients;
  detail::StoredCall copy(c, none, none, no_gradients);
  const struct {
    const Inputs& inputs;
    const States& states;
  } call{in, states};
  detail::for_each_tensor(
      [](const detail::Argument& argument, const View& tensor) {
        if (!argument.is(detail::kServing) || !tensor) return;
        throw Error(argument.name, "none, as a case has one state for each sequence", "a tensor");
      },
      call);
  detail::for_each_tensor(
      [](const detail::Argument& argument, const View& from, Tensor& to) {
        if (from && !argument.is(detail::kWritten)) to = Tensor(from);
      },
      call, copy);
  detail::for_each_option([](const detail::Argument&, const auto& from, auto& to) { to = from; },
                          call, copy);
  const Shape& s = problem.shape;
  const DType type = problem.options.precision == Precision::f64 ? DType::f64 : DType::f32;
  const Dims per_head{s.batch, s.tokens, s.value_heads};
  if (problem.log_decay && !c.log_decay) {
    const bool per_key = problem.decay == Decay::per_key;
    c.log_decay = detail::evaluated(problem.log_decay,
                                    per_key ? per_head.with(3, s.key_dim) : per_head, type);
  }
  if (problem.beta && !c.beta) c.beta = detail::evaluated(problem.beta, per_head, type);
  if (problem.lambda && !c.lambda) c.lambda = detail::evaluated(problem.lambda, per_head, type);
  return c;
}

/// Runs a case on a host executor, with results of the given type.
template <Executor Where>
Results evaluate(Where&& executor, const Case& c, DType type = DType::f64,
                 const Options& options = {}) {
  detail::validate_inputs(c.inputs(), c.states(), options);  // before shapes size any memory
  Results results = c.blank_results(type, type);
  forward(executor, c.inputs(), c.states(results.final_state), results.out, options);
  return results;
}

}  // namespace qdelta
