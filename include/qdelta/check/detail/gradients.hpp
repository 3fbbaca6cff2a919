// Judges a kernel's gradients against those of the reference.
#pragma once

#include <array>
#include <cmath>
#include <string>
#include <vector>

#include "qdelta/check/detail/diagnose.hpp"
#include "qdelta/reference/executor.hpp"

namespace qdelta::detail::checker {

inline bool has_gradients(const Recording& r) {
  return std::ranges::any_of(kGradientFields,
                             [&](const auto& named) { return bool(r.gradients.*named.second); });
}

inline Gradients exact_gradients(const Case& c, const OutputGradients& incoming) {
  Gradients exact = c.blank_gradients(DType::f64);
  exact.initial_state = Tensor(state_shape(c.shape(), c.state_layout), DType::f64);
  backward(Reference{}, c.inputs(), c.states(), incoming, exact.views());
  return exact;
}

template <class Change>
Tensor changed(const Tensor& tensor, const Change& change) {
  Tensor wide(tensor, DType::f64);
  for (double& value : wide.elements<double>()) value = change(value);
  return wide;
}

/// The root of the mean square of the finite elements.
inline double typical_element(const Tensor& tensor) {
  const Tensor wide(tensor, DType::f64);
  Wide squares = 0;
  for (const double value : wide.elements<double>()) {
    if (std::isfinite(value)) squares += Wide{value} * value;
  }
  return static_cast<double>(std::sqrt(squares / static_cast<Wide>(max_of(wide.size(), 1))));
}

class GradientJudge {
 public:
  /// `forward` is what the recurrence expects. Throws if a gradient does not fit the case.
  GradientJudge(const Observed& observed, const Expectation& forward, const CheckOptions& options)
      : observed_(observed),
        case_(observed.recording.inputs),
        got_(observed.recording.gradients),
        incoming_{observed.recording.incoming.out, observed.recording.incoming.final_state},
        tolerance_(options.tolerance) {
    if (!incoming_.out && !incoming_.final_state) {
      throw Error("grad_o", "it or grad_final_state, to judge gradients by", "neither");
    }
    exact_ = exact_gradients(case_, incoming_);
    for (const auto& [name, field] : kGradientFields) {
      const Named gradient{name, got_.*field};
      if (!(exact_.*field)) require_absent(gradient, "that input is not given");
      if (gradient.tensor) require_shape(gradient, "its input's shape", (exact_.*field).shape());
    }
    set_level(forward);
    const Gradients perturbed = exact_gradients(perturbed_case(), incoming_);
    for (const auto& [name, field] : kGradientFields) {
      if (got_.*field) parts_.push_back({name, field, bounds(field, perturbed.*field)});
    }
    for (Part& part : parts_) part.diff = against(part, exact_.*part.field, tolerance_);
  }

  /// A gradient that the kernel gave.
  struct Part {
    const char* name;
    Tensor Gradients::*field;
    std::vector<ErrorBound> bounds;
    Difference diff{};
  };
  [[nodiscard]] const std::vector<Part>& parts() const { return parts_; }

  /// Given that some gradient is wrong.
  [[nodiscard]] const Mistake& diagnose() const {
    if (std::ranges::any_of(parts_, [](const Part& part) { return !part.diff.finite(); })) {
      return kNonFinite;
    }
    if (incoming_.final_state && explains(exact_gradients(case_, {.out = incoming_.out}))) {
      return kFinalGradientIgnored;
    }
    if (case_.lambda && explains(without_lambda_path())) return kLambdaPathMissing;
    if (case_.l2norm && explains(exact_gradients(normalised(), incoming_))) {
      return kL2normGradientMissing;
    }
    if (case_.log_decay && explains(by_alpha())) return kLinearGateGradient;
    return explains(rescaled()) ? kGradientScale : kUnknown;
  }

 private:
  /// The backward pass repeats the forward one and then has as many products again.
  void set_level(const Expectation& forward) {
    double noise = 0;
    for (const auto* rows : {&forward.out, &forward.state}) {
      for (const ErrorBound& row : *rows) {
        if (row.status != RowStatus::judged) status_ = RowStatus::may_be_non_finite;
      }
    }
    for (const ErrorBound& row : forward.out) {
      if (row.status == RowStatus::judged) noise = std::hypot(noise, row.noise);
    }
    const Tensor& out = forward.results.out;
    const double size = typical_element(out) * std::sqrt(static_cast<double>(out.size()));
    level_ = 1.5 * std::fmax(observed_.arithmetic.floor, size > 0 ? noise / size : 0);
    // Where keys are alike, it solves with Aᵀ for a right side that is this much larger than the
    // result, and whose rounding does not cancel.
    double coupling = 1;
    for (const double of_head : forward.coupling) coupling = std::fmax(coupling, of_head);
    level_ *= coupling;
    // The loss moves by about this much for a relative change in one token of one head. Every
    // gradient is a sum of terms of that size, which may cancel.
    const double root_v = std::sqrt(static_cast<double>(observed_.problem.shape.value_dim));
    loss_change_ =
        root_v * (typical_element(exact_.v) * typical_element(case_.v) +
                  typical_element(observed_.recording.incoming.out) * typical_element(out));
  }

  /// α and β moved as `simulated_token_loop` moves them.
  [[nodiscard]] Case perturbed_case() const {
    const Arithmetic& a = observed_.arithmetic;
    const double bias = beta_bias(a, observed_.problem.shape.key_dim);
    Case c = case_;
    c.beta = changed(c.beta, [&](double beta) { return beta * (1 + bias); });
    c.log_decay = changed(c.log_decay, [&](double g) { return g + std::ldexp(1.0, -a.sum_bits); });
    return c;
  }

  /// The size of the terms in one row of a gradient.
  [[nodiscard]] double terms(Tensor Gradients::*field) const {
    const auto per_length = [&](const Tensor& input) {
      const double element = typical_element(input);
      const auto width = static_cast<double>(input.shape()[3]);
      return element > 0 ? loss_change_ / (element * std::sqrt(width)) : 0;
    };
    if (field == &Gradients::q) return per_length(case_.q);
    if (field == &Gradients::k) return per_length(case_.k);
    if (field == &Gradients::x) return per_length(case_.x);
    if (field == &Gradients::initial_state) {  // x dvᵀ, for each token that erases it
      const Shape& s = observed_.problem.shape;
      const double key = typical_element(case_.k) * std::sqrt(static_cast<double>(s.key_dim));
      return 2 * (case_.l2norm ? 1 : key) * typical_element(exact_.v) *
             std::sqrt(static_cast<double>(s.value_dim));
    }
    // Chunked kernels get dg as a running sum over up to 64 tokens.
    if (field == &Gradients::log_decay) return 4 * loss_change_;
    return field == &Gradients::beta || field == &Gradients::lambda ? loss_change_ : 0;
  }

  [[nodiscard]] std::vector<ErrorBound> bounds(Tensor Gradients::*field,
                                               const Tensor& perturbed) const {
    const Tensor& exact = exact_.*field;
    const Dims& shape = exact.shape();
    const Index count = shape[0] * shape[1] * (field == &Gradients::initial_state ? 1 : shape[2]);
    std::vector<ErrorBound> rows(static_cast<std::size_t>(count));
    const Difference moved = measure(perturbed, DType::f64, exact, rows, 0);
    const double typical = typical_element(exact) * std::sqrt(static_cast<double>(moved.width));
    const double least = std::fmax(typical, terms(field));
    // The gates' gradients are sums that cancel, and that of the state may decay to nothing.
    const bool vectors =
        shape.rank() == 4 && field != &Gradients::log_decay && field != &Gradients::initial_state;
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const Row& row = moved.rows[i];
      const double size = std::fmax(static_cast<double>(row.size), least);
      rows[i] = {
          .noise = std::fmax(level_ * size, static_cast<double>(row.error)),
          .status = std::isfinite(row.error) && !row.skipped ? status_ : RowStatus::undefined,
          .negligible = vectors ? 0 : kRowResolution * typical};
    }
    return rows;
  }

  [[nodiscard]] Difference against(const Part& part, const Tensor& want,
                                   std::optional<double> tolerance,
                                   double margin_factor = 1) const {
    const Tensor& got = got_.*part.field;
    const Index tokens = part.field == &Gradients::initial_state ? 0 : want.shape()[1];
    Difference diff = measure(Tensor(got, DType::f64), got.dtype(), want, part.bounds, tokens);
    // Gradients pass through twice as many products as the results do.
    judge(diff, 2 * resolution_of(observed_.arithmetic.type), tolerance, margin_factor);
    return diff;
  }

  [[nodiscard]] bool explains(const Gradients& guess) const {
    return std::ranges::all_of(parts_, [&](const Part& part) {
      const Tensor& want = guess.*part.field;
      const double grown = typical_element(want) / typical_element(exact_.*part.field);
      const Difference after =
          against(part, want, tolerance_, 1.5 * std::fmax(1, std::fmin(grown, 1e3)));
      return after.ok && (after.resolved || part.diff.ok) &&
             error_in_bad_rows(after, part.diff) <= error_in_bad_rows(part.diff, part.diff) / 2;
    });
  }

  /// x given, so that nothing flows through it to q.
  [[nodiscard]] Gradients without_lambda_path() const {
    const Problem& problem = observed_.problem;
    const Shape& s = problem.shape;
    Case c = case_;
    c.lambda = {};
    c.x = Tensor({s.batch, s.tokens, s.value_heads, s.key_dim}, DType::f64);
    for (Index n = 0; n < s.sequences; ++n) {
      for (Index head = 0; head < s.value_heads; ++head) {
        const Sequence sequence = problem.sequence(n);
        scatter(gather_head(problem, sequence, head).x, head_rows(c.x.view(), sequence, head));
      }
    }
    Gradients guess = exact_;
    guess.q = exact_gradients(c, incoming_).q;
    return guess;
  }

  [[nodiscard]] Case normalised() const {
    Case c = case_;
    c.l2norm = false;
    for (Tensor* tensor : {&c.q, &c.k}) {
      *tensor = Tensor(*tensor, DType::f64);
      const Index width = tensor->shape()[3];
      const MutableView rows = tensor->view().reshaped({tensor->size() / width, width});
      scatter(gather_normalised(observed_.problem, rows), rows);
    }
    return c;
  }

  [[nodiscard]] Gradients by_alpha() const {
    const Tensor g(case_.log_decay, DType::f64);
    const double* next = g.elements<double>().data();
    Gradients guess = exact_;
    guess.log_decay = changed(guess.log_decay, [&](double dg) { return dg / std::exp(*next++); });
    return guess;
  }

  [[nodiscard]] Gradients rescaled() const {
    Gradients guess = exact_;
    for (const Part& part : parts_) {
      Tensor& want = guess.*part.field;
      const Tensor got(got_.*part.field, DType::f64);
      const double factor = best_factor(want.elements<double>(), got.elements<double>());
      if (part.diff.ok || got.size() < kFewestToFit || !std::isnormal(factor)) continue;
      want = changed(want, [&](double value) { return factor * value; });
    }
    return guess;
  }

  const Observed& observed_;
  const Case& case_;
  const Gradients& got_;
  OutputGradients incoming_;
  std::optional<double> tolerance_;
  Gradients exact_;
  double level_ = 0;  ///< relative noise
  double loss_change_ = 0;
  RowStatus status_ = RowStatus::judged;
  std::vector<Part> parts_;
};

}  // namespace qdelta::detail::checker
