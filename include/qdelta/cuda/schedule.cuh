// From the choice of kernel to its workspace and its launches. `schedule` divides the arena, and
// launches unless that only counts.
#pragma once

#include <concepts>

#include "qdelta/cuda/backward/chunked.cuh"
#include "qdelta/cuda/backward/linear_scans.cuh"
#include "qdelta/cuda/backward/precise.cuh"
#include "qdelta/cuda/chunk/forward.cuh"
#include "qdelta/cuda/kernel_choice.cuh"
#include "qdelta/cuda/recurrent/decode.cuh"
#include "qdelta/cuda/recurrent/decode_mma.cuh"
#include "qdelta/cuda/recurrent/general.cuh"
#include "qdelta/cuda/recurrent/step.cuh"

namespace qdelta::detail::gpu {

/// `scratch` is for the general kernel.
template <class T>
void launch_token_loop(const Queue& queue, const Problem& p, TokenLoop loop, const Routing& routing,
                       double* scratch) {
  const bool wide = p.options.precision == Precision::f64;
  switch (loop) {
    case TokenLoop::decode_mma: return launch_decode_mma<T>(queue, p, routing);
    case TokenLoop::decode: return launch_decode<T>(queue, p, routing);
    case TokenLoop::step: return launch_step(queue, p, routing);
    case TokenLoop::general:
      return (wide ? launch_general<double> : launch_general<float>)(queue, p, routing, scratch);
  }
}

inline void schedule(const Queue& queue, const Problem& given, const ForwardChoice& choice,
                     Arena& arena) {
  const bool half = given.v.dtype == DType::f16;
  const auto token_loop = half ? launch_token_loop<__half> : launch_token_loop<__nv_bfloat16>;
  double* const scratch = arena.take<double>(
      choice.loop == TokenLoop::general ? general_blocks(queue.gpu, given) * given.shape.key_dim
                                        : 0);
  if (choice.chunks != ChunkKernel::tensor_cores) {
    const auto precise_chunks = given.options.precision == Precision::f64
                                    ? schedule_precise_chunks<double>
                                    : schedule_precise_chunks<float>;
    const Routing routing = choice.chunks == ChunkKernel::precise
                                ? precise_chunks(queue, given, choice.shortest_chunked, arena)
                                : Routing{};
    if (!arena.counts()) token_loop(queue, given, choice.loop, routing, scratch);
    return;
  }
  const Problem p = with_aligned_rows(given, arena, takes_fused_scan(queue, given));
  const Plan plan = make_plan(queue, p, arena, choice.shortest_chunked, 1);
  if (arena.counts()) return;
  launch_alignment(queue, given, p);
  (half ? launch_chunked<__half> : launch_chunked<__nv_bfloat16>)(queue, p, plan);
  token_loop(queue, p, choice.loop, plan.routing, scratch);
  launch_repack(queue, p.out, given.out);
}

/// A template, so that only programs with a backward pass compile its kernels.
template <std::same_as<BackwardProblem> Backward>
void schedule_gradients(const Queue& queue, const Backward& b, const BackwardChoice& choice,
                        Arena& arena) {
  const bool half = b.forward.v.dtype == DType::f16;
  if (choice.chunks == ChunkKernel::linear_scans) {
    const LinearPlan plan(b, arena);
    const auto backward =
        half ? launch_linear_backward<__half> : launch_linear_backward<__nv_bfloat16>;
    if (!arena.counts()) backward(queue, b, plan);
  } else if (choice.chunks == ChunkKernel::tensor_cores) {
    const BackwardPlan plan(queue, b, choice.epilogue, arena);
    const auto backward = half ? launch_backward<__half> : launch_backward<__nv_bfloat16>;
    if (!arena.counts()) backward(queue, b, plan);
  } else {
    const bool wide = b.forward.options.precision == Precision::f64;
    const auto backward = wide ? schedule_precise<double> : schedule_precise<float>;
    backward(queue, b, choice.chunks == ChunkKernel::precise, arena);
  }
}

template <std::same_as<BackwardProblem> Backward>
void schedule(const Queue& queue, const Backward& b, const BackwardChoice& choice, Arena& arena) {
  if (choice.separates_queries) {
    const QueryGroups groups(b, arena);
    if (!arena.counts()) groups.launch_copies(queue);
    schedule_gradients(queue, groups.separate, choice, arena);
    if (!arena.counts()) groups.launch_sums(queue);
  } else {
    schedule_gradients(queue, b, choice, arena);
  }
  if (!arena.counts()) launch_clear_outside(queue, b);
}

}  // namespace qdelta::detail::gpu
