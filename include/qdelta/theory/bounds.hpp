// The closed formulas: contraction, tracking, and the growth of the state.
#pragma once

#include <cmath>
#include <limits>

#include "qdelta/reference/recurrence.hpp"

namespace qdelta::theory {

/// Lemma 3.1. A write multiplies its error by 1 − βa, where a = kᵀx.
constexpr bool contracts(double beta_a) { return 0 < beta_a && beta_a < 2; }

/// Theorem 3.2: ‖e_t‖ ≤ ρᵗ‖e_0‖ + ρ (1 − ρᵗ) / (1 − ρ) · r, if |1 − βa| ≤ ρ and no drift is
/// longer than r. It says nothing, so this is ∞, unless ρ < 1.
inline double tracking_bound(Index t, double rho, double first_error, double drift) {
  if (!(rho < 1)) return std::numeric_limits<double>::infinity();
  if (t == 0) return first_error;
  const double exponent = static_cast<double>(t) * std::log(rho);  // 1 − ρᵗ cancels near ρ = 1
  return std::exp(exponent) * first_error - rho * std::expm1(exponent) / (1 - rho) * drift;
}

/// ‖I − β k xᵀ‖₂. For unit k and K ≥ 2 it is ½ (‖βx‖ + ‖2k − βx‖), which is never under 1.
inline double transition_norm(double beta, const reference::Vector<double>& k,
                              const reference::Vector<double>& x) {
  if (k.size() == 1) return std::abs(1 - beta * k(0) * x(0));
  const double length = k.norm();
  if (length == 0) return 1;
  const reference::Vector<double> y = beta * length * x;  // k xᵀ is the same with k made unit
  return (y.norm() + (2 / length * k - y).norm()) / 2;
}

}  // namespace qdelta::theory
