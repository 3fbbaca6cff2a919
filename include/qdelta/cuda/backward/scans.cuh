// The two state scans of a backward pass. Neither needs the other, so they share one launch.
#pragma once

#include "qdelta/cuda/backward/additive_step.cuh"
#include "qdelta/cuda/backward/reverse_step.cuh"
#include "qdelta/cuda/chunk/forward.cuh"

namespace qdelta::detail::gpu {

/// Each has the form of a forward call. The replay takes V and the initial state to U; the reverse
/// scan takes dO and the final state's gradient to dV and the initial state's.
struct Scans {
  ScanCall replay, reverse;
};

template <class T, int kPanels>
__global__ void __launch_bounds__(kMaxScanThreads, 1)
    scans_kernel(const __grid_constant__ Scans scans) {
  const unsigned each = gridDim.x / 2;
  if (blockIdx.x < each) {
    scan<T, kPanels, ReverseStep<T, kPanels>>(scans.reverse, blockIdx.x);
  } else if (scans.replay.p.x_kind == XKind::none) {
    scan<T, kPanels, AdditiveStep<T, kPanels>>(scans.replay, blockIdx.x - each);
  } else {
    scan<T, kPanels, ForwardStep<T, kPanels, true>>(scans.replay, blockIdx.x - each);
  }
}

/// Everything that has to go through a sequence in order. It fills in the configurations.
template <class T>
void launch_scans(const Queue& queue, Scans scans) {
  constexpr void (*kKernels[])(Scans) = {scans_kernel<T, 1>, scans_kernel<T, 2>, scans_kernel<T, 3>,
                                         scans_kernel<T, 4>};
  const Plan& plan = scans.replay.plan;
  // Without λ, the replay gives Q S no weight. So it reads k again, which is in L2 by then.
  if (ScanCall& replay = scans.replay; !replay.p.lambda) {
    replay.p.q = replay.p.k;
    replay.p.shape.query_heads = replay.p.shape.key_heads;
    replay.plan.decayed_q = replay.plan.decayed_k;
  }
  const auto launch_both = [&](bool maps) {
    for (ScanCall* call : {&scans.replay, &scans.reverse}) {
      call->config = configure_scan(queue, call->p, call->plan, maps);
    }
    launch(queue, kKernels[plan.key_panels - 1], scans.replay.grid(), scans);
  };
  if (plan.maps) {
    launch_both(true);
    const auto maps_of = [](const ScanCall& call) {
      return SegmentMaps{call.p.initial, call.plan.maps};
    };
    launch_segment_scan(queue, scans.replay.p, plan,
                        {{maps_of(scans.replay), maps_of(scans.reverse)}});
  }
  launch_both(false);
}

}  // namespace qdelta::detail::gpu
