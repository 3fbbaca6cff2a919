// The two sweeps of a backward pass. Neither needs the other, so they share the GPU in one launch.
#pragma once

#include "qdelta/cuda/backward/retreat.cuh"
#include "qdelta/cuda/chunked.cuh"

namespace qdelta::detail::gpu {

/// Each has the form of a forward call. The replay takes V and the initial state to U; the reverse
/// sweep takes dO and the final state's gradient to dV and the initial state's.
struct Sweeps {
  SweepCall replay, reverse;
};

template <class T, int kPanels>
__global__ void __launch_bounds__(kMaxSweepThreads, 1)
    sweeps_kernel(const __grid_constant__ Sweeps sweeps) {
  const unsigned each = gridDim.x / 2;
  if (blockIdx.x < each) {
    sweep<T, kPanels, Retreat<T, kPanels>>(sweeps.reverse, blockIdx.x);
  } else {
    sweep<T, kPanels, Advance<T, kPanels, true>>(sweeps.replay, blockIdx.x - each);
  }
}

/// Everything that has to go through a sequence in order. It fills in the passes.
template <class T>
void launch_sweeps(const Queue& queue, Sweeps sweeps) {
  constexpr void (*kKernels[])(Sweeps) = {sweeps_kernel<T, 1>, sweeps_kernel<T, 2>,
                                          sweeps_kernel<T, 3>, sweeps_kernel<T, 4>};
  const Plan& plan = sweeps.replay.plan;
  const auto launch_pass = [&](bool maps) {
    for (SweepCall* call : {&sweeps.replay, &sweeps.reverse}) {
      call->pass = plan_pass(queue, call->p, call->plan, maps);
    }
    launch(queue, kKernels[plan.key_panels - 1], sweeps.replay.grid(), sweeps);
  };
  if (plan.maps) {
    launch_pass(true);
    const auto chain = [](const SweepCall& call) { return Chain{call.p.initial, call.plan.maps}; };
    launch_compose(queue, sweeps.replay.p, plan, {{chain(sweeps.replay), chain(sweeps.reverse)}});
  }
  launch_pass(false);
}

}  // namespace qdelta::detail::gpu
