// Takes a chunk's gradients back through a decay per key.
#pragma once

#include "qdelta/cpu/backward/state_products.hpp"

namespace qdelta::detail::cpu {

/// Turns the keys from d to d + kLanes of `d_decayed_pairs` into dx and dq, and those of
/// `d_decayed_keys` into dk. It goes from the last token to the first. By token i, d_keys[j] holds
/// just what k_j gets through decays that span token i. So dg_i sums only terms that have α_i in
/// them, and keeps its relative precision however strong that gate is.
template <class S, class Real = typename S::Real>
void through_key_decay(const Chunk<S>& c, const StateProducts<S>& products, Index d,
                       Rows<Real> d_log_decay) {
  using Vec = typename S::Vec;
  const Rows<Real> keys = c.keys.from(0, d);
  const Rows<Real> alpha = c.alpha.from(0, d);
  const Rows<Real> d_keys = products.d_decayed_keys.from(0, d);
  const Rows<Real> d_pairs = products.d_decayed_pairs.from(0, d);
  Vec until_end(Real(1));
  for (Index j = c.count - 1; j >= 0; --j) {  // through D_Cj k_j
    S::store(d_keys[j], until_end * S::load(d_keys[j]));
    until_end *= S::load(alpha[j]);
  }

  Vec from_state = S::load(c.state_decay.whole + d) * S::load(products.d_whole_decay + d);
  for (Index i = c.count - 1; i >= 0; --i) {
    const Vec query = S::load(c.pairs[2 * i + 1] + d);
    Vec minus_x = c.erases() ? -S::load(c.pairs[2 * i] + d) : S::zero();
    if (c.lambda != nullptr) minus_x = S::fma(Vec(-c.lambda[i]), query, minus_x);
    const Real* d_erasing = products.d_scores[2 * i];
    const Real* d_reading = products.d_scores[2 * i + 1];
    S::store(d_keys[i], S::fma(Vec(d_reading[i]), query, S::load(d_keys[i])));
    Vec d_query = Vec(d_reading[i]) * S::load(keys[i]);
    Vec d_minus_x = S::zero();
    Vec from_tokens = S::zero();
    Vec decay = S::load(alpha[i]);        // D_ij, and in the end Γ_i
    for (Index j = i - 1; j >= 0; --j) {  // through x_iᵀ D_ij k_j and q_iᵀ D_ij k_j
      const Vec erasing = decay * Vec(d_erasing[j]);
      const Vec reading = decay * Vec(d_reading[j]);
      const Vec key = S::load(keys[j]);
      const Vec d_key = S::fma(erasing, minus_x, S::fma(reading, query, S::load(d_keys[j])));
      S::store(d_keys[j], d_key);
      d_minus_x = S::fma(erasing, key, d_minus_x);
      d_query = S::fma(reading, key, d_query);
      from_tokens = S::fma(key, d_key, from_tokens);
      decay *= S::load(alpha[j]);
    }
    // Through Γ_i x_i and Γ_i q_i.
    const Vec erased = decay * S::load(d_pairs[2 * i]);
    const Vec read = decay * S::load(d_pairs[2 * i + 1]);
    from_state = S::fma(minus_x, erased, S::fma(query, read, from_state));
    S::store(d_pairs[2 * i], -(d_minus_x + erased));
    S::store(d_pairs[2 * i + 1], d_query + read);
    S::store(d_log_decay[i] + d, from_state + from_tokens);
  }
}

}  // namespace qdelta::detail::cpu
