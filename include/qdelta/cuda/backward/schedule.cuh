// The kernels that a backward pass takes.
#pragma once

#include "qdelta/cuda/backward/chunked.cuh"
#include "qdelta/cuda/backward/general.cuh"

namespace qdelta::detail::gpu {

/// Divides the arena, and launches unless that only counts. A template, so that only programs
/// with a backward pass compile its kernels.
template <std::same_as<BackwardProblem> Backward>
void schedule(const Queue& queue, const Backward& b, Arena& arena) {
  if (can_chunk(queue.gpu, b)) {
    const BackwardPlan plan(queue, b, arena);
    const bool half = b.forward.v.dtype == DType::f16;
    if (!arena.counts())
      (half ? launch_backward<__half> : launch_backward<__nv_bfloat16>)(queue, b, plan);
  } else {
    const bool wide = b.forward.options.precision == Precision::f64;
    (wide ? schedule_general<double> : schedule_general<float>)(queue, b, arena);
  }
  if (!arena.counts()) launch_clear_outside(queue, b);
}

}  // namespace qdelta::detail::gpu
