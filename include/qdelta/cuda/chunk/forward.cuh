// The chunked forward pass on tensor cores: its workspace, and the order of its kernels.
#pragma once

#include <algorithm>

#include "qdelta/cuda/chunk/context_parallel.cuh"
#include "qdelta/cuda/chunk/per_key_decay.cuh"
#include "qdelta/cuda/chunk/prepare_wy.cuh"
#include "qdelta/cuda/chunk/state_scan.cuh"
#include "qdelta/cuda/common/repack.cuh"

namespace qdelta::detail::gpu {

inline Index shortest_chunked(const Problem& p) {
  return p.options.method == Method::chunked ? 1 : kShortestChunked;
}

inline bool is_f64(const View& tensor) { return tensor && tensor.dtype == DType::f64; }

/// Whether a call has anything to do with f64. The fast kernels know 16 and 32 bits alone.
inline bool involves_f64(const Problem& p) {
  bool wide = p.options.precision == Precision::f64;
  const auto admit = [&](const auto&... tensors) { wide = (wide || ... || is_f64(tensors)); };
  admit(p.q, p.k, p.v, p.x, p.initial, p.final, p.snapshots, p.out);
  for (const Gate* gate : {&p.log_decay, &p.beta, &p.lambda}) {
    admit(gate->values, gate->a_log, gate->dt_bias);
  }
  return wide;
}

/// They round operands to 16 bits, so only a call whose vectors and results are rounded that far.
inline bool suits_tensor_cores(const Gpu& gpu, const Problem& p,
                               std::initializer_list<View> others) {
  const Shape& s = p.shape;
  const auto rounded = [&](const View& tensor) { return !tensor || tensor.dtype == p.v.dtype; };
  const bool types = size_of(p.v.dtype) == 2 && rounded(p.q) && rounded(p.k) && rounded(p.x) &&
                     std::all_of(others.begin(), others.end(), rounded);
  const bool fits = s.key_dim <= kMaxKeys && s.key_dim % 8 == 0 && s.value_dim % 8 == 0 &&
                    s.tokens < std::numeric_limits<int>::max() &&
                    scan_pipeline(gpu, p, 1).stages > 0;
  return types && fits && s.sequences > 0 && p.options.method != Method::recurrent &&
         !involves_f64(p);
}

inline bool can_chunk(const Gpu& gpu, const Problem& p) {
  return suits_tensor_cores(gpu, p, {p.out}) && p.shape.tokens >= shortest_chunked(p) &&
         (!p.snapshots || p.snapshot_every % kChunk == 0);
}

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
  plan.routing = {shortest,
                  arena.take<std::uint8_t>(s.sequences * s.value_heads * column_groups(s))};

  // The lengths of packed sequences are on the device. Plan for the worst: one has all the tokens.
  const Index chunks = ceil_div(s.tokens, kChunk);
  const Index segments = plan_segments(scan_capacity(queue, p), scans * s.batch * s.value_heads,
                                       plan.key_panels, plan.value_panels, chunks);
  plan.chunks = take_chunk_indices(arena, p, kChunk, shortest);
  plan.segments = take_chunk_indices(arena, p, kChunk * ceil_div(chunks, segments), shortest);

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
