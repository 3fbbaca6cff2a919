// A whole call in host memory: what a case file holds.
#pragma once

#include <optional>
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

/// A tensor under its name in a case file. Stored files hold these names, so none may change.
template <class Owner>
using StoredField = std::pair<const char*, Tensor Owner::*>;

inline constexpr StoredField<Case> kInputFields[] = {{"q", &Case::q},
                                                     {"k", &Case::k},
                                                     {"v", &Case::v},
                                                     {"g", &Case::log_decay},
                                                     {"beta", &Case::beta},
                                                     {"lambda", &Case::lambda},
                                                     {"x", &Case::x},
                                                     {"initial_state", &Case::initial_state},
                                                     {"cu_seqlens", &Case::cu_seqlens}};
inline constexpr StoredField<Results> kResultFields[] = {{"o", &Results::out},
                                                         {"final_state", &Results::final_state}};
inline constexpr StoredField<Results> kIncomingFields[] = {
    {"grad_o", &Results::out}, {"grad_final_state", &Results::final_state}};
inline constexpr StoredField<Gradients> kGradientFields[] = {
    {"grad_q", &Gradients::q},       {"grad_k", &Gradients::k},
    {"grad_v", &Gradients::v},       {"grad_g", &Gradients::log_decay},
    {"grad_beta", &Gradients::beta}, {"grad_lambda", &Gradients::lambda},
    {"grad_x", &Gradients::x},       {"grad_initial_state", &Gradients::initial_state}};

/// Calls `visit(name, tensor)` for each tensor that a case file can hold, absent ones too.
void for_each_stored(auto& inputs, auto& results, auto& incoming, auto& gradients,
                     const auto& visit) {
  for (const auto& [name, field] : kInputFields) visit(name, inputs.*field);
  for (const auto& [name, field] : kResultFields) visit(name, results.*field);
  for (const auto& [name, field] : kIncomingFields) visit(name, incoming.*field);
  for (const auto& [name, field] : kGradientFields) visit(name, gradients.*field);
}

}  // namespace detail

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
