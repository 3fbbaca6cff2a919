// The gates g, β and λ in f32, from any of the forms in which a caller may store them.
#pragma once

#include "qdelta/core/problem.hpp"
#include "qdelta/cuda/tile/elements.cuh"

namespace qdelta::detail::gpu {

/// g, from one of its raw forms.
QDELTA_DEVICE float log_decay_from(GateForm form, float stored, float a_log, float dt_bias,
                                   float lower_bound) {
  if (form == GateForm::linear_decay) return logf(stored);
  const float a = stored + dt_bias;
  // exp(a_log) may be infinite, and must not meet a zero.
  if (form == GateForm::bounded_decay) {
    return __fdividef(lower_bound, 1 + expf(a == 0 ? 0 : -expf(a_log) * a));
  }
  const bool tiny = a < -40;  // softplus is exp there
  return -expf(tiny ? a_log + a : a_log) * (tiny ? 1 : (a > 0 ? a : 0) + log1pf(expf(-fabsf(a))));
}

/// β or λ.
QDELTA_DEVICE float head_gate_from(GateForm form, float stored, float ceiling) {
  return form == GateForm::plain ? stored : __fdividef(ceiling, 1 + __expf(-stored));
}

/// `log_decay_from`, with the parameters of a head and a key.
QDELTA_DEVICE float raw_log_decay(const Gate& gate, float stored, int head, int key) {
  const float a_log = gate.a_log ? read(gate.a_log, gate.a_log.offset(head)) : 0;
  const float dt_bias = gate.dt_bias ? read(gate.dt_bias, gate.dt_bias.offset(head, key)) : 0;
  return log_decay_from(gate.form, stored, a_log, dt_bias, static_cast<float>(gate.lower_bound));
}
/// It is long, and some kernels want it in many places.
inline __device__ __noinline__ float raw_log_decay_out_of_line(const Gate& gate, float stored,
                                                               int head, int key) {
  return raw_log_decay(gate, stored, head, key);
}

/// `Gate::at` in f32, for a fetched g.
QDELTA_DEVICE float log_decay_of(const Gate& gate, Bits bits, int head, int key = 0) {
  const float stored = widen(bits, gate.values.dtype);
  return gate.form == GateForm::plain ? stored : raw_log_decay_out_of_line(gate, stored, head, key);
}

/// The same for β or λ.
QDELTA_DEVICE float head_gate_of(const Gate& gate, Bits bits, float if_absent) {
  if (!gate) return if_absent;
  return head_gate_from(gate.form, widen(bits, gate.values.dtype),
                        static_cast<float>(gate.ceiling));
}

QDELTA_DEVICE Bits fetch_gate(const Gate& gate, Index row, Index token, int head, int key = 0) {
  return gate ? fetch(gate.values, gate.values.offset(row, token, head, key)) : 0;
}

QDELTA_DEVICE float inverse_norm(float squares) {
  return rsqrtf(squares + static_cast<float>(kL2Epsilon));
}

}  // namespace qdelta::detail::gpu
