// Runs the recurrence in double, and measures every step.
#pragma once

#include <cmath>
#include <limits>

#include "qdelta/core/validate.hpp"
#include "qdelta/reference/gather.hpp"
#include "qdelta/theory/bounds.hpp"
#include "qdelta/theory/energy.hpp"
#include "qdelta/theory/trace.hpp"

namespace qdelta {
namespace detail {

/// Follows one value head through the sequences of a call.
class HeadTracer {
 public:
  HeadTracer(const Problem& problem, Index head, Trace& trace)
      : problem_(problem),
        head_(head),
        trace_(trace),
        by_key_(Matrix::Zero(problem.shape.value_dim, problem.shape.batch * problem.shape.tokens)),
        by_query_(by_key_) {}

  void follow(Index n) {
    const Sequence sequence = problem_.sequence(n);
    if (sequence.slot < 0 || sequence.length() == 0) return;
    sequence_ = sequence;
    inputs_ = gather_head(problem_, sequence, head_);
    state_ = gather_state(problem_, problem_.initial, problem_.initial_slot(n), head_);
    // The theorem starts from x₀ = x₁ and v₀ = v₁.
    const double first_error = error_of(0).norm();
    running_ = {.error = first_error, .state = state_.norm()};
    for (Index t = 0; t < sequence.length(); ++t) {
      compare_readouts(t);
      step(t);
    }
    for (Index t = 0; t < sequence.length(); ++t) {
      record(trace_.closed_bound, t,
             theory::tracking_bound(t + 1, running_.rho, first_error, running_.drift));
    }
  }

  /// The principal directions are the eigenvectors of Σ y yᵀ, for the readouts y of all tokens.
  void record_energies() {
    const Matrix of_queries = occupied_directions(by_query_);
    const auto row = [&](Tensor& shares) { return shares.view().select(0, head_); };
    share_energy(by_query_, of_queries, row(trace_.query_energy));
    share_energy(by_key_, occupied_directions(by_key_), row(trace_.key_energy));
    share_energy(by_key_, of_queries, row(trace_.key_energy_on_query));
  }

 private:
  using Matrix = reference::Matrix<double>;
  using Vector = reference::Vector<double>;

  struct Running {
    double error = 0, state = 0, slack = 0;  ///< bounds
    double rho = 0, drift = 0;               ///< the largest so far
  };

  void record(Tensor& values, Index t, double value) const {
    values.view().set(value, sequence_.row, sequence_.begin + t, head_);
  }

  [[nodiscard]] Vector read(const Vector& along) const { return state_.transpose() * along; }

  /// v − Sᵀx for token t, under the present state.
  [[nodiscard]] Vector error_of(Index t) const {
    return inputs_.v.row(t).transpose() - read(inputs_.x.row(t));
  }

  void compare_readouts(Index t) {
    const Vector by_key = read(inputs_.k.row(t));
    const Vector by_query = read(inputs_.q.row(t));
    record(trace_.cosine, t, by_key.dot(by_query) / (by_key.norm() * by_query.norm()));
    if (!std::isfinite(by_key.squaredNorm() + by_query.squaredNorm())) return;
    const Index column = sequence_.row * problem_.shape.tokens + sequence_.begin + t;
    by_key_.col(column) = by_key;
    by_query_.col(column) = by_query;
  }

  void step(Index t) {
    const Vector k = inputs_.k.row(t);
    const Vector x = inputs_.x.row(t);
    const Vector alpha = inputs_.alpha.row(t);
    const double beta = inputs_.beta(t);
    const double norm_before = state_.norm();

    // r = Δv − SᵀΔx is how the error moved since the last write. Decay then adds (S − S')ᵀx.
    const Vector undecayed = error_of(t);
    const Vector drift = undecayed - error_of(max_of(t - 1, 0));
    const Vector faded = read(x - alpha.cwiseProduct(x));
    reference::step(inputs_, t, state_);
    record(trace_.drift, t, drift.norm());
    record(trace_.error_before, t, (undecayed + faded).norm());
    record(trace_.error_after, t, error_of(t).norm());
    record(trace_.state_norm, t, state_.norm());

    const double reach = std::fmax(norm_before, state_.norm()) * x.norm() + inputs_.v.row(t).norm();
    bound_error(t, beta * k.dot(x), (drift + faded).norm(), reach);
    const double growth = alpha.maxCoeff() * theory::transition_norm(beta, k, x);
    running_.state = carried(growth, running_.state);
    running_.state += std::abs(beta) * k.norm() * inputs_.v.row(t).norm();
    record(trace_.growth, t, growth);
    record(trace_.state_bound, t, running_.state);
  }

  /// `reach` is the size of the terms that cancel in the error, and so of its rounding.
  void bound_error(Index t, double beta_a, double drift, double reach) {
    const double rho = std::abs(1 - beta_a);
    const double rounding = static_cast<double>(state_.rows() + state_.cols() + 8) *
                            std::numeric_limits<double>::epsilon() * (1 + rho) * reach;
    running_.error = carried(rho, running_.error + drift);
    running_.slack = carried(rho, running_.slack) + rounding;
    running_.rho = std::fmax(running_.rho, rho);
    running_.drift = std::fmax(running_.drift, drift);
    record(trace_.beta_a, t, beta_a);
    record(trace_.contracts, t, theory::contracts(beta_a) ? 1 : 0);
    record(trace_.gated_drift, t, drift);
    record(trace_.running_bound, t, running_.error);
    record(trace_.slack, t, running_.slack);
  }

  /// A factor of 0 clears even a bound that has overflowed.
  static double carried(double factor, double bound) { return factor == 0 ? 0 : factor * bound; }

  const Problem& problem_;
  Index head_;
  Trace& trace_;
  Matrix by_key_, by_query_;  ///< a column for each token's readout, or zeros
  Sequence sequence_{};
  reference::Head<double> inputs_;
  Matrix state_;
  Running running_;
};

}  // namespace detail

/// Traces the call that `forward` would make of these host tensors. No state is written.
/// Where several query heads read one state, q is the first of them. Padding is left NaN.
inline Trace trace(const Inputs& in, const States& states = {}) {
  const detail::Problem problem = detail::validate_inputs(in, states);
  const Shape& shape = problem.shape;
  Trace result;
  for (const auto& [name, field] : Trace::per_token()) {
    result.*field = Tensor({shape.batch, shape.tokens, shape.value_heads}, DType::f64);
    fill(result.*field, std::numeric_limits<double>::quiet_NaN());
  }
  for (const auto& [name, field] : Trace::per_head()) {
    result.*field = Tensor({shape.value_heads, shape.value_dim}, DType::f64);
  }
  for (Index head = 0; head < shape.value_heads; ++head) {
    detail::HeadTracer tracer(problem, head, result);
    for (Index n = 0; n < shape.sequences; ++n) tracer.follow(n);
    tracer.record_energies();
  }
  return result;
}

}  // namespace qdelta
