// A backward pass to try, and the means to judge its gradients.
#pragma once

#include <cmath>

#include "properties/cases.hpp"

namespace qdelta::test {

/// A case with random gradients for its results.
struct Loss {
  Trial& trial;
  Case c = generate(sturdy(trial.recipe));
  Tensor d_out = draw(c.shape().output());
  Tensor d_final = draw(state_shape(c.shape(), c.state_layout));

  /// Normalising a zero vector multiplies its gradient by 1,000, and that has to fit in the result.
  [[nodiscard]] Tensor draw(const Dims& shape) const {
    Tensor drawn = trial.random.normal(shape, trial.result_type());
    if (rounds_to_fp16() && trial.recipe.kind == InputKind::tiny_and_padded) {
      for (float& value : drawn.elements<float>()) value /= 16;
    }
    return drawn;
  }

  [[nodiscard]] bool rounds_to_fp16() const {
    return trial.backend.rounds_operands && trial.recipe.dtype == DType::f16;
  }

  /// With one key, a normalised vector has no direction to move in, and its gradient is all
  /// rounding. With a few tokens, a gate's gradient is a handful of numbers.
  static Recipe& sturdy(Recipe& recipe) {
    recipe.key_dim = detail::max_of(recipe.key_dim, 3);
    recipe.batch = detail::max_of(recipe.batch, 16 / recipe.tokens);
    return recipe;
  }

  [[nodiscard]] Gradients gradients(DType type) const {
    Gradients got = c.blank_gradients(type);
    for (const auto& [name, field] : detail::kGradientFields) {
      got.*field = poisoned((got.*field).shape(), type);
    }
    trial.backend.backward(c.inputs(), c.states(), {d_out, d_final}, got.views(), trial.options);
    return got;
  }

  /// Five times the forward pass's tolerance: 1e-5 for ordinary input in f32.
  void check(double slack = 5) const { check(gradients(trial.result_type()), slack); }

  void check(const Gradients& got, double slack) const {
    const Gradients want = expected_gradients(c, {d_out, d_final});
    for (const auto& [name, field] : detail::kGradientFields) {
      INFO(name);
      const Tensor& exact = want.*field;
      const Tensor zeros(exact.shape());
      if (relative_error(exact, zeros) < 1e-25) {  // at the edge of f32, where denormals flush
        CHECK(relative_error(got.*field, zeros) < 2e-25);
        continue;
      }
      if (check_if_below_fp16(got.*field, exact, slack)) continue;
      // On one key with β near 1, each write undoes the last, and a chunk's C² terms for the
      // gradient of g cancel to a twentieth of one of them.
      const bool cancels =
          trial.recipe.kind == InputKind::identical_keys && field == &Gradients::log_decay;
      trial.check_close(got.*field, exact, cancels ? 100 : slack);
    }
  }

  /// Operands in fp16 have a fixed step below 2⁻¹⁴, so the error of a gradient that small is
  /// measured against 2⁻¹⁴.
  [[nodiscard]] bool check_if_below_fp16(const View& got, const View& exact, double slack) const {
    const double norm = relative_error(exact, Tensor(exact.shape));
    const double least = 0x1p-14 * std::sqrt(static_cast<double>(exact.size()));
    if (!rounds_to_fp16() || norm >= least) return false;
    trial.check_close(got, exact, slack * least / norm);
    return true;
  }
};

}  // namespace qdelta::test
