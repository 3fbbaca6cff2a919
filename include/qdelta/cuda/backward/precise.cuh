// The backward pass in f32 or f64, for any types and strides: its scans, and the order of its
// kernels.
#pragma once

#include "qdelta/cuda/backward/general.cuh"
#include "qdelta/cuda/chunk/precise_scan.cuh"

namespace qdelta::detail::gpu {

/// The reverse scan and the replay. Neither needs the other, so they share one launch.
template <class Real>
__global__ void __launch_bounds__(kMaxPreciseScanThreads, 1)
    precise_scans_kernel(const __grid_constant__ BackwardProblem b,
                         const __grid_constant__ PrecisePlan<Real> plan,
                         const __grid_constant__ PreciseScanResults scanned) {
  constexpr int kParts = kChunk / kPreciseChunk;
  start_precise_scan(plan);
  const Problem& p = b.forward;
  const bool reversed = blockIdx.x < gridDim.x / 2;
  PreciseScan<Real> scan(p, plan, blockIdx.x % (gridDim.x / 2));
  const Index n = scan.entry().sequence;
  if (n < 0) return;
  const Heads heads = scan.heads();
  const View& start = reversed ? b.given.final_state : p.initial;
  if (start && (!reversed || gets_final_gradient(p, heads))) scan.load_state(start, n, heads.value);
  const Index end = p.sequence(n).end;
  const auto step = [&](const auto& in, auto& values, const Sequence& chunk, int number) {
    if (reversed ? number % kParts == kParts - 1 || chunk.end == end : number % kParts == 0) {
      scan.store_state(reversed ? scanned.g : scanned.s, scan.entry().first_chunk + number / kParts,
                       heads.out);
    }
    reversed ? scan.state().reverse(in, values) : scan.state().template forward<true>(in, values);
  };
  scan.run(reversed, reversed ? b.given.out : p.v, reversed ? heads.out : heads.value,
           reversed ? scanned.d_v : scanned.u, step);
  if (reversed) scan.store_state(scanned.d_initial, n, heads.out);
}

/// Unless `chunked`, token loops stand in for the scans.
template <class Real>
void schedule_precise(const Queue& queue, const BackwardProblem& b, bool chunked, Arena& arena) {
  const Problem& p = b.forward;
  const auto scanned = PreciseScanResults::take(arena, b, dtype_of<Real>);
  const UnfusedPlan<Real> epilogue(b, scanned.chunks, arena);
  const PrecisePlan<Real> plan = chunked
                                     ? make_precise_plan<Real>(queue.gpu, p.shape, scanned.chunks,
                                                               scanned.sequences, true, arena)
                                     : PrecisePlan<Real>{};
  const Index loop_blocks = chunked ? 0 : general_blocks(queue.gpu, p);
  Real* const scratch = arena.take<Real>(loop_blocks * p.shape.key_dim);
  if (arena.counts()) return;

  launch_chunk_indices(queue, p, 0, scanned.chunks, scanned.sequences);
  if (chunked) {
    launch_precise_factors(queue, p, plan);
    launch(queue, precise_scans_kernel<Real>, precise_scan_grid(plan, 2), b, plan, scanned);
  } else {
    launch(queue, general_scans_kernel<Real>, {loop_blocks, kWarp}, b, scanned, scratch);
  }
  launch_precise_products(queue, b, scanned, epilogue.products);
  launch_unfused_epilogue(queue, b, epilogue);
  launch_reduce_heads<Real>(queue, p, scanned.d_v, b.wanted.v);
  launch_reduce_heads<Real>(queue, p, scanned.d_initial.transposed(1, 2),
                            b.wanted.initial_state.transposed(1, 2));
}

}  // namespace qdelta::detail::gpu
