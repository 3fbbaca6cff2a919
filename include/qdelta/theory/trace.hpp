// The quantities of the theory, for every token and head of a call.
#pragma once

#include <array>
#include <utility>

#include "qdelta/core/tensor.hpp"

namespace qdelta {

/// All in f64. S is the state before a token, S' = Diag(α) S, and a = kᵀx.
struct Trace {
  // Each [B, T, Hv].
  Tensor beta_a{};        ///< βa. The write multiplies the error by 1 − βa
  Tensor contracts{};     ///< 1 where 0 < βa < 2, else 0
  Tensor error_before{};  ///< ‖v − S'ᵀx‖
  Tensor error_after{};   ///< ‖e‖: the same, after the write
  Tensor drift{};        ///< ‖r‖ for r = Δv − SᵀΔx, as in the paper; 0 at the first token
  Tensor gated_drift{};  ///< ‖r̃‖ for r̃ = r + (S − S')ᵀx, which the bounds need under decay
  Tensor closed_bound{};  ///< on ‖e‖, from the sequence's largest |1 − βa| and ‖r̃‖; ∞ if ρ ≥ 1
  Tensor running_bound{};  ///< on ‖e‖: b = |1 − βa| (b + ‖r̃‖)
  Tensor slack{};          ///< what rounding may add to ‖e‖, beyond either bound
  Tensor growth{};  ///< max α · ‖I − β k xᵀ‖₂: the most that the token can stretch S
  Tensor state_norm{};   ///< ‖S‖ after the token, in the Frobenius norm
  Tensor state_bound{};  ///< on that: s = growth · s + |β| ‖k‖ ‖v‖
  Tensor cosine{};       ///< between Sᵀk and Sᵀq; NaN if either is zero

  // Each [Hv, V]: shares of energy over all tokens, strongest direction first. A row sums to 1.
  Tensor query_energy{};         ///< of Sᵀq, along its principal directions
  Tensor key_energy{};           ///< of Sᵀk, along its own
  Tensor key_energy_on_query{};  ///< of Sᵀk, along those of Sᵀq

  using Field = std::pair<const char*, Tensor Trace::*>;

  /// The [B, T, Hv] tensors, by name.
  static constexpr std::array<Field, 13> per_token() {
    return {{{"beta_a", &Trace::beta_a},
             {"contracts", &Trace::contracts},
             {"error_before", &Trace::error_before},
             {"error_after", &Trace::error_after},
             {"drift", &Trace::drift},
             {"gated_drift", &Trace::gated_drift},
             {"closed_bound", &Trace::closed_bound},
             {"running_bound", &Trace::running_bound},
             {"slack", &Trace::slack},
             {"growth", &Trace::growth},
             {"state_norm", &Trace::state_norm},
             {"state_bound", &Trace::state_bound},
             {"cosine", &Trace::cosine}}};
  }

  /// The [Hv, V] tensors, by name.
  static constexpr std::array<Field, 3> per_head() {
    return {{{"query_energy", &Trace::query_energy},
             {"key_energy", &Trace::key_energy},
             {"key_energy_on_query", &Trace::key_energy_on_query}}};
  }
};

}  // namespace qdelta
