// A whole call in host memory: what a case file holds.
#pragma once

#include <optional>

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
