// The chunked forward pass on tensor cores: its workspace, and the order of its kernels.
#pragma once

#include "qdelta/cuda/chunk/context_parallel.cuh"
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

/// For the sequences that have at least `shortest` tokens.
inline Plan make_plan(const Queue& queue, const Problem& p, Arena& arena, Index shortest,
                      int scans) {
  const Shape& s = p.shape;
  const bool per_key = p.decay == Decay::per_key;
  Plan plan{};
  plan.scans = scans;
  plan.key_panels = static_cast<int>(ceil_div(s.key_dim, kPanel));
  plan.value_panels = static_cast<int>(ceil_div(s.value_dim, kPanel));
  plan.routing = take_routing(arena, s, shortest);

  // The lengths of packed sequences are on the device. Plan for the worst: one has all the tokens.
  const Index period = snapshots_between_chunks(p) ? p.snapshot_every : kChunk;
  plan.chunks = take_chunk_indices(arena, p, kChunk, period, shortest);
  // Segments round differently, and their number depends on how full the GPU is.
  const Index segments =
      p.options.batch_invariant
          ? 1
          : plan_segments(scan_capacity(queue, p), scans * s.batch * s.value_heads, plan.key_panels,
                          plan.value_panels, plan.chunks.per_row);
  const Index periods = ceil_div(ceil_div(s.tokens, period), segments);
  plan.segments = take_segment_indices(arena, p, plan.chunks, period * periods, shortest);

  const Index chunk_heads = plan.chunks.count * s.value_heads;
  plan.wy_bytes =
      static_cast<int>(offsetof(WyFactors, gamma) + sizeof(float) * kPanel * plan.key_panels);
  plan.wy_factors = arena.take<std::byte>(chunk_heads * plan.wy_bytes);
  plan.t_low = arena.take<LowHalfOfT>(chunk_heads);
  plan.grams = arena.take<StoredGram>(per_key ? chunk_heads : 0);
  for (MutableView* decayed : {&plan.decayed_x, &plan.decayed_q, &plan.decayed_k}) {
    if (!per_key) break;
    *decayed = take_tensor(arena, {s.batch, s.tokens, s.value_heads, s.key_dim}, p.v.dtype);
  }
  plan.maps = take_maps(arena, s, plan);
  return plan;
}

template <class T>
void launch_first_pass(const Queue& queue, const Problem& p, const Plan& plan) {
  if (p.decay == Decay::per_key) launch_decay<T>(queue, p, plan);
  launch_prepare_wy<T>(queue, p, plan);
}

template <class T>
void launch_chunked(const Queue& queue, const Problem& p, Plan plan) {
  launch_chunk_indices(queue, p, plan.routing.shortest_chunked, plan.chunks, plan.segments);
  for (; plan.member < p.query_group_size(); ++plan.member) {
    plan.keeps_states = plan.member == p.query_group_size() - 1;
    launch_first_pass<T>(queue, p, plan);
    if (plan.maps) {
      launch_state_scan<T, true>(queue, p, plan);
      launch_segment_scan(queue, p, plan, {{{p.initial, plan.maps}}});
    }
    launch_state_scan<T, false>(queue, p, plan);
  }
}

}  // namespace qdelta::detail::gpu
