// Whether a forward call takes the fused kernel or two passes. The fused kernel does less work and
// moves less memory, but a first pass spreads over all SMs even when the states are few.
#pragma once

#include "qdelta/cuda/chunk/fused_scan.cuh"
#include "qdelta/cuda/chunk/map_scan.cuh"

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

/// The tokens of a sequence, with its chunks filled up where a snapshot cuts them short. Packed
/// sequences count as equally long.
inline Index padded_length(const Problem& p, Index chunk) {
  const Index length = ceil_div(p.shape.batch * p.shape.tokens, p.shape.sequences);
  if (!snapshots_between_chunks(p, chunk)) return length;
  return length * round_up(p.snapshot_every, chunk) / p.snapshot_every;
}

/// Estimated, for a forward call.
inline double microseconds(const Queue& queue, const Problem& p, bool fused) {
  const Shape& s = p.shape;
  const Index states = s.sequences * s.value_heads;
  const Index chunks = ceil_div(padded_length(p, fused ? kFusedChunk : kChunk), kChunk);
  const Capacity gpu = fused ? fused_capacity(queue, p) : scan_capacity(queue, p);
  double time =
      gpu.costs.microseconds *
      plan_segments(gpu, states, map_panels(s, !fused), ceil_div(s.value_dim, kPanel), chunks).time;
  if (fused) return time;
  const bool shifted = loads_shifted(p);
  for (const View& input : {p.q, p.k, p.v, p.x}) {  // only the fused kernel transposes its inputs
    if (shifted || loads_transposed(p, input)) time += kCopyPerElement * double(input.size());
  }
  return time + (p.decay == Decay::per_key ? kPerKeyFirstPass : kFirstPass) *
                    double(states * chunks) / gpu.multiprocessors;
}

inline bool fusing_pays(const Queue& queue, const Problem& p) {
  // The two round differently, and this choice depends on the batch.
  if (!queue.architecture.fused_scan || p.options.batch_invariant) return false;
  return microseconds(queue, p, true) < microseconds(queue, p, false);
}

inline bool takes_fused_scan(const Queue& queue, const Problem& p) {
  return fusing_pays(queue, p) && fused_scan_obstacle(queue.gpu, p) == nullptr;
}

}  // namespace qdelta::detail::gpu
