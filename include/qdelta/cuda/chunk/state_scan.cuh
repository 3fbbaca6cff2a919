// The state scan, which is the second of two passes: states stay in registers while a
// producer warp streams the chunks through shared memory.
#pragma once

#include "qdelta/cuda/chunk/forward_step.cuh"
#include "qdelta/cuda/chunk/job_states.cuh"

namespace qdelta::detail::gpu {

/// One consumer warp's part of a `ScanJob`.
template <class T, int kPanels, class Step>
class ScanConsumer {
 public:
  static constexpr bool kForward = Step::kKind == ScanKind::forward;

  QDELTA_DEVICE ScanConsumer(const Problem& p, const Plan& plan, const ScanConfig& config,
                             const ScanJob<Step::kKind>& job, int warp)
      : p_(p),
        plan_(plan),
        config_(config),
        job_(job),
        warp_(warp),
        states_(p, plan, config, job, warp),
        state_(states_.initial()) {}

  QDELTA_DEVICE void run() {
    ping_pong().start();
    ScanStage<T, kPanels> stage{config_};
    int chunk_head = job_.first_chunk_head(p_, plan_);
    const auto scan_chunks = [&](int count) {
      for (; count > 0; --count, chunk_head += job_.chunk_head_step(p_)) step(stage, chunk_head);
    };
    states_.scan(state_, scan_chunks);
    ping_pong().drain();
    states_.store_final(state_);
  }

 private:
  [[nodiscard]] QDELTA_DEVICE PingPong ping_pong() const {
    return {job_.warpgroups > 1, warp_ / 4};
  }

  QDELTA_DEVICE void step(ScanStage<T, kPanels>& stage, int chunk_head) {
    const int column = states_.column();
    if (!kForward && !config_.maps && column < kPanel * plan_.value_panels) {
      state_.save(plan_.checkpoint(chunk_head, column / kPanel), column % kPanel);
    }
    consume(stage, [&] {
      state_.step({stage.vectors(), stage.values(warp_ / 4), kWarpColumns * (warp_ % 4), stage.wy(),
                   plan_.t_low[chunk_head]},
                  ping_pong());
    });
  }

  const Problem& p_;
  const Plan& plan_;
  const ScanConfig& config_;
  const ScanJob<Step::kKind>& job_;
  int warp_;
  JobStates<Step> states_;
  Step state_;
};

/// One warpgroup is the producer, and the others are consumers.
inline constexpr int kMaxScanThreads = (1 + kTarget.consumer_warpgroups) * kWarpgroup;

/// Gives the warps their roles. Each consumer warp calls `consumer(job, its number)`.
template <class T, int kPanels, ScanKind kKind, class Consumer>
QDELTA_DEVICE void run_scan_block(const ScanCall& call, unsigned block, Consumer consumer) {
  const auto& [p, plan, config] = call;
  init_pipeline(config.pipeline, ScanLoader::kThreads, kWarpgroup * config.warpgroups(block));
  ptx::wait_for_previous_grid();
  ScanJob<kKind> job;
  if (!job.find(p, plan, config, block)) return;
  const int warp = warp_uniform(threadIdx.x / kWarp);
  if (warp < 4) {
    ptx::setmaxnreg<24>();
    produce_chunks<T, kPanels>(p, plan, config, job);
  } else if (warp < 4 + 4 * job.warpgroups) {
    ptx::setmaxnreg<240>();
    consumer(job, warp - 4);
  }
}

template <class T, int kPanels, class Step>
QDELTA_DEVICE void scan(const ScanCall& call, unsigned block) {
  run_scan_block<T, kPanels, Step::kKind>(call, block, [&](const auto& job, int warp) {
    ScanConsumer<T, kPanels, Step>(call.p, call.plan, call.config, job, warp).run();
  });
}

/// The segments' maps need no outputs, so a replay finds them.
template <class T, int kPanels, bool kMaps>
__global__ void __launch_bounds__(kMaxScanThreads, 1)
    state_scan_kernel(const __grid_constant__ ScanCall call) {
  scan<T, kPanels, ForwardStep<T, kPanels, kMaps>>(call, blockIdx.x);
}

inline Pipeline scan_pipeline(const Gpu& gpu, const Problem& p, int warpgroups) {
  return Pipeline::within(gpu.shared_bytes, stage_bytes<WyFactors>(p, warpgroups));
}

inline Capacity scan_capacity(const Queue& queue, const Problem& p) {
  const int most = queue.architecture.consumer_warpgroups;
  const bool fit = scan_pipeline(queue.gpu, p, most).stages > 0;
  return {queue.gpu.multiprocessors, fit ? most : 1, queue.architecture.costs};
}

inline ScanConfig configure_scan(const Queue& queue, const Problem& p, const Plan& plan,
                                 bool maps) {
  ScanConfig config =
      p.decay == Decay::per_key
          ? describe_scan(queue, p, plan, {plan.decayed_x, plan.decayed_q, plan.decayed_k}, maps)
          : describe_scan(queue, p, plan, {p.x, p.q, p.k}, maps);
  // A block's place in a wave is known only if all blocks of the launch are counted here.
  config.pair_states(p, plan, scan_capacity(queue, p), !maps && plan.scans == 1);
  config.pipeline = scan_pipeline(queue.gpu, p, config.warpgroups(0));
  return config;
}

template <class T, bool kMaps>
void launch_state_scan(const Queue& queue, const Problem& p, const Plan& plan) {
  constexpr void (*kKernels[])(ScanCall) = {
      state_scan_kernel<T, 1, kMaps>, state_scan_kernel<T, 2, kMaps>,
      state_scan_kernel<T, 3, kMaps>, state_scan_kernel<T, 4, kMaps>};
  const ScanCall call{p, plan, configure_scan(queue, p, plan, kMaps)};
  launch(queue, kKernels[plan.key_panels - 1], call.grid(), call);
}

}  // namespace qdelta::detail::gpu
