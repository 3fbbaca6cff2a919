// A backward pass to try, and the means to judge its gradients.
#pragma once

#include <algorithm>
#include <cmath>

#include "properties/cases.hpp"

namespace qdelta::test {

/// A case with random gradients for its results.
struct Loss {
  Trial& trial;
  Case c = generate(sturdy(trial));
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

  static bool rounds_to(const Trial& trial, DType type) {
    return trial.backend.rounds_operands && trial.recipe.dtype == type;
  }
  [[nodiscard]] bool rounds_to_fp16() const { return rounds_to(trial, DType::f16); }

  /// With one key, a normalised vector has no direction to move in, and its gradient is all
  /// rounding. With a few tokens, a gate's gradient is a handful of numbers.
  static Recipe& sturdy(Trial& trial) {
    Recipe& recipe = trial.recipe;
    recipe.key_dim = detail::max_of(recipe.key_dim, 3);
    recipe.batch = detail::max_of(recipe.batch, 16 / recipe.tokens);
    // bf16 operands cannot resolve a gradient of g whose terms all cancel, so no bound could tell
    // it from zero. What persists of an initial state adds terms that do not cancel.
    if (trial.recipe.kind == InputKind::identical_keys && rounds_to(trial, DType::bf16))
      recipe.initial_state = true;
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

  /// The bound on a gradient's error, in units of the forward pass's tolerance. In f32 that makes
  /// 1e-5 on ordinary input. With 16-bit operands it is about twice the largest error measured.
  [[nodiscard]] double slack(Tensor Gradients::*field) const {
    const InputKind kind = trial.recipe.kind;
    const bool bf16 = rounds_to(trial, DType::bf16);
    // On one key with β near 1, each write undoes the last, and a chunk's C² terms for the
    // gradient of g cancel to a twentieth of one of them.
    if (kind == InputKind::identical_keys && field == &Gradients::log_decay && !bf16) return 100;
    if (!bf16 && !rounds_to_fp16()) return 5;
    if (kind == InputKind::reflecting_keys) return 1;
    return kind == InputKind::identical_keys ? 4 : 2.5;
  }

  void check(double most_slack = HUGE_VAL) const {
    check(gradients(trial.result_type()), most_slack);
  }

  void check(const Gradients& got, double most_slack = HUGE_VAL) const {
    const Gradients want = expected_gradients(c, {d_out, d_final});
    for (const auto& [name, field] : detail::kGradientFields) {
      INFO(name);
      const Tensor& exact = want.*field;
      const Tensor zeros(exact.shape());
      if (relative_error(exact, zeros) < 1e-25) {  // at the edge of f32, where denormals flush
        CHECK(relative_error(got.*field, zeros) < 2e-25);
        continue;
      }
      const double allowed = std::min(slack(field), most_slack);
      CHECK(relative_error(zeros, exact) > 4 * allowed * trial.tolerance());  // zeros fail, by far
      if (check_if_below_fp16(got.*field, exact, allowed)) continue;
      trial.check_close(got.*field, exact, allowed);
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
