// The arguments of a C++ call, as qdelta.h takes them.
#pragma once

#include <qdelta.h>

#include <algorithm>
#include <memory>

#include "qdelta/check/case.hpp"

namespace qdelta::test {

inline qdelta_tensor describe(const View& view) {
  if (!view) return {};
  constexpr qdelta_dtype kTypes[] = {QDELTA_F64,  QDELTA_F32, QDELTA_F16,
                                     QDELTA_BF16, QDELTA_I64, QDELTA_I32};
  qdelta_tensor tensor{
      const_cast<void*>(view.data), kTypes[static_cast<int>(view.dtype)], view.rank(), {}, {}, 0};
  std::copy(view.shape.begin(), view.shape.end(), tensor.shape);
  std::copy(view.strides.begin(), view.strides.end(), tensor.strides);
  return tensor;
}

inline qdelta_inputs describe(const Inputs& in) {
  const RawGates& raw = in.raw;
  return {sizeof(qdelta_inputs),
          describe(in.q),
          describe(in.k),
          describe(in.v),
          describe(in.log_decay),
          describe(in.beta),
          describe(in.lambda),
          describe(in.x),
          describe(in.cu_seqlens),
          {describe(raw.decay), describe(raw.a), describe(raw.a_log), describe(raw.dt_bias),
           describe(raw.beta_logit), describe(raw.lambda_logit), raw.beta_max},
          in.scale.value_or(0),
          in.scale.has_value(),
          static_cast<int>(in.rule),
          in.l2norm,
          static_cast<int>(in.head_map),
          raw.lower_bound.value_or(0)};
}

inline qdelta_states describe(const States& s) {
  return {sizeof(qdelta_states),      describe(s.initial),
          describe(s.final),          describe(s.slots),
          describe(s.snapshots),      s.snapshot_every,
          static_cast<int>(s.layout), 0,
          describe(s.initial_slots),  describe(s.snapshot_slots),
          describe(s.commit),         s.padding_slot.value_or(0),
          s.padding_slot.has_value()};
}

inline qdelta_options describe(const Options& options) {
  return {sizeof(qdelta_options),
          options.chunk,
          static_cast<int>(options.method),
          static_cast<int>(options.precision),
          nullptr,
          0,
          nullptr,
          nullptr,
          0,
          0,
          options.batch_invariant};
}

inline qdelta_gradients describe(const OutputGradients& given, const InputGradients& d) {
  return {sizeof(qdelta_gradients),
          describe(given.out),
          describe(given.final_state),
          describe(d.q),
          describe(d.k),
          describe(d.v),
          describe(d.log_decay),
          describe(d.beta),
          describe(d.lambda),
          describe(d.x),
          describe(d.initial_state)};
}

using CExecutor = std::unique_ptr<qdelta_executor, void (*)(qdelta_executor*)>;

inline CExecutor c_cpu(int threads = 1) {
  qdelta_executor* made = nullptr;
  if (qdelta_create_cpu(threads, &made) != QDELTA_OK) throw std::runtime_error(qdelta_last_error());
  return {made, qdelta_destroy};
}

}  // namespace qdelta::test
