// The chunked forward pass on tensor cores: its workspace, and the order of its kernels.
#pragma once

#include "qdelta/cuda/chunk/context_parallel.cuh"
#include "qdelta/cuda/chunk/passes.cuh"
#include "qdelta/cuda/chunk/per_key_decay.cuh"
#include "qdelta/cuda/chunk/prepare_wy.cuh"
#include "qdelta/cuda/chunk/state_scan.cuh"
#include "qdelta/cuda/common/repack.cuh"

namespace qdelta::detail::gpu {

/// Absent unless sequences are cut into segments.
inline MutableView take_maps(Arena& arena, const Shape& s, const Plan& plan) {
  if (plan.segments.tokens >= s.tokens) return {};
  const Dims shape{s.batch * s.tokens / plan.segments.tokens, s.value_heads,
                   kPanel * (2 * plan.value_panels + plan.key_panels), kPanel * plan.key_panels};
  return take_tensor(arena, shape, DType::f32).transposed(2, 3);
}

/// The lengths of packed sequences are on the device, so this plans for the worst: one has all the
/// `chunks` of a row.
inline Index count_segments(const Queue& queue, const Problem& p, const Plan& plan, Index chunks) {
  // Segments round differently, and their number depends on how full the GPU is.
  if (p.options.batch_invariant) return 1;
  const Capacity gpu = plan.fused ? fused_capacity(queue, p) : scan_capacity(queue, p);
  const Index states = plan.scans * p.shape.batch * p.shape.value_heads;
  const Index maps = map_panels(p.shape, !plan.fused && plan.scans == 1);
  const Segments best = plan_segments(gpu, states, maps, plan.value_panels, chunks);
  const double whole = plan_scan_blocks(gpu, states, plan.value_panels, chunks).time;
  const bool unlikely = plan.fused && p.shape.sequences > p.shape.batch;
  return unlikely && best.time * kPackedSegmentGain > whole ? 1 : best.count;
}

/// For the sequences that have at least `shortest` tokens.
inline Plan make_plan(const Queue& queue, const Problem& p, Arena& arena, Index shortest,
                      int scans) {
  const Shape& s = p.shape;
  const bool per_key = p.decay == Decay::per_key;
  Plan plan{};
  plan.scans = scans;
  plan.fused = scans == 1 && takes_fused_scan(queue, p);
  plan.key_panels = static_cast<int>(ceil_div(s.key_dim, kPanel));
  plan.value_panels = static_cast<int>(ceil_div(s.value_dim, kPanel));
  plan.routing = take_routing(arena, s, shortest);

  const Index chunk = plan.fused ? kFusedChunk : kChunk;
  const Index period = snapshots_between_chunks(p, chunk) ? p.snapshot_every : chunk;
  plan.chunks = take_chunk_indices(arena, p, chunk, period, shortest);
  plan.chunks_per_snapshot = static_cast<int>(ceil_div(min_of(p.snapshot_every, s.tokens), chunk));
  const Index segments =
      count_segments(queue, p, plan, ceil_div(plan.chunks.per_row * chunk, kChunk));
  const Index periods = ceil_div(ceil_div(s.tokens, period), segments);
  plan.segments = take_segment_indices(arena, p, plan.chunks, period * periods, shortest);
  plan.maps = take_maps(arena, s, plan);
  if (plan.fused) return plan;

  const Index chunk_heads = plan.chunks.count * s.value_heads;
  plan.wy_bytes =
      static_cast<int>(offsetof(WyFactors, gamma) + sizeof(float) * kPanel * plan.key_panels);
  plan.wy_factors = arena.take<std::byte>(chunk_heads * plan.wy_bytes);
  plan.t_low = arena.take<LowHalfOfT>(chunk_heads);
  for (MutableView* decayed : {&plan.decayed_x, &plan.decayed_q, &plan.decayed_k}) {
    if (!per_key) break;
    *decayed = take_tensor(arena, {s.batch, s.tokens, s.value_heads, s.key_dim}, p.v.dtype);
  }
  return plan;
}

template <class T>
void launch_first_pass(const Queue& queue, const Problem& p, const Plan& plan) {
  (p.decay == Decay::per_key ? launch_decay<T> : launch_prepare_wy<T>)(queue, p, plan);
}

template <class T>
void launch_chunked(const Queue& queue, const Problem& p, Plan plan) {
  launch_chunk_indices(queue, p, plan.routing.shortest_chunked, plan.chunks, plan.segments);
  for (; plan.member < p.query_group_size(); ++plan.member) {
    plan.keeps_states = plan.member == p.query_group_size() - 1;
    if (!plan.fused) launch_first_pass<T>(queue, p, plan);
    if (plan.maps) {
      plan.fused ? launch_fused_scan<T>(queue, p, plan, true) : launch_map_scan<T>(queue, p, plan);
      launch_segment_scan(queue, p, plan, {{{p.initial, plan.maps}}});
    }
    plan.fused ? launch_fused_scan<T>(queue, p, plan, false)
               : launch_state_scan<T, false>(queue, p, plan);
  }
}

}  // namespace qdelta::detail::gpu
