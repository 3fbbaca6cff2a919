// The kernels that a forward pass takes.
#pragma once

#include "qdelta/cuda/chunk/forward.cuh"
#include "qdelta/cuda/recurrent/decode.cuh"
#include "qdelta/cuda/recurrent/general.cuh"
#include "qdelta/cuda/recurrent/step.cuh"

namespace qdelta::detail::gpu {

/// Divides the arena, and launches unless that only counts.
inline void schedule(const Queue& queue, const Problem& given, Arena& arena) {
  const bool half = given.v.dtype == DType::f16;
  const bool general = involves_f64(given) || !can_step(given);
  double* const scratch = arena.take<double>(
      general ? general_blocks(queue.gpu, given.shape) * given.shape.key_dim : 0);
  const auto launch_token_loop = [&](const Problem& p, const Routing& routing) {
    if (!general && can_decode(p)) {
      return (half ? launch_decode<__half> : launch_decode<__nv_bfloat16>)(queue, p, routing);
    }
    if (!general) return launch_step(queue, p, routing);
    const bool wide = p.options.precision == Precision::f64;
    (wide ? launch_general<double> : launch_general<float>)(queue, p, routing, scratch);
  };
  if (!can_chunk(queue.gpu, given)) {
    if (!arena.counts()) launch_token_loop(given, {});
    return;
  }
  const Problem p = with_aligned_rows(given, arena);
  const Plan plan = make_plan(queue, p, arena, shortest_chunked(p), 1);
  if (arena.counts()) return;
  launch_alignment(queue, given, p);
  (half ? launch_chunked<__half> : launch_chunked<__nv_bfloat16>)(queue, p, plan);
  launch_token_loop(p, plan.routing);
  launch_repack(queue, p.out, given.out);
}

}  // namespace qdelta::detail::gpu
