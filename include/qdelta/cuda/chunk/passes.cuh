// Whether a forward call takes the fused kernel or two passes. The fused kernel does less work and
// moves less memory, but a first pass spreads over all SMs even when the states are few.
#pragma once

#include "qdelta/cuda/chunk/fused_scan.cuh"

namespace qdelta::detail::gpu {

/// What keeps a call off the fused kernel on a GPU that has it, or null.
inline const char* fused_scan_obstacle(const Gpu& gpu, const Problem& p) {
  const Gate& g = p.log_decay;
  if (p.shape.key_dim > kMaxFusedKeys) return "K is above 128";
  if (fused_pipeline(gpu, p, 2, {}).stages < kMinFusedStages) {
    return "the fused kernel does not fit this GPU's shared memory";
  }
  if (p.decay != Decay::per_key) return nullptr;
  if (g.form != GateForm::plain) return "a per-key decay is given in a raw form";
  return has_aligned_gates(g.values)
             ? nullptr
             : "a per-key decay is not contiguous along K and aligned to 16 bytes";
}

/// Packed sequences count as equally long.
inline bool fusing_pays(const Queue& queue, const Problem& p) {
  const Shape& s = p.shape;
  const bool per_key = p.decay == Decay::per_key;
  // The two round differently, and this choice depends on the batch.
  if (!queue.architecture.fused_scan || p.options.batch_invariant) return false;
  const Index states = s.sequences * s.value_heads;
  const Index chunks = ceil_div(s.batch * s.tokens, kChunk * s.sequences);
  const auto time = [&](const Capacity& gpu) {
    return gpu.costs.microseconds * plan_segments(gpu, states, ceil_div(s.key_dim, kPanel),
                                                  ceil_div(s.value_dim, kPanel), chunks)
                                        .time;
  };
  const double first_pass = (per_key ? kPerKeyFirstPass : kFirstPass) * double(states * chunks) /
                            queue.gpu.multiprocessors;
  return time(fused_capacity(queue, p)) < first_pass + time(scan_capacity(queue, p));
}

inline bool takes_fused_scan(const Queue& queue, const Problem& p) {
  return fusing_pays(queue, p) && fused_scan_obstacle(queue.gpu, p) == nullptr;
}

}  // namespace qdelta::detail::gpu
