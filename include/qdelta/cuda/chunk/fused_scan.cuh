// The fused kernel: a state scan whose block builds the WY factors itself, so that they never reach
// device memory. Its first warpgroup loads and stores, the second builds, and the others consume.
#pragma once

#include "qdelta/cuda/chunk/fused_builder.cuh"
#include "qdelta/cuda/chunk/fused_producers.cuh"
#include "qdelta/cuda/chunk/state_scan.cuh"

namespace qdelta::detail::gpu {

/// Of each thread in a role. They add up to what a block of four warpgroups has.
struct RoleRegisters {
  int mover, builder, consumer;
};
template <bool kPerKey>
inline constexpr RoleRegisters kRoleRegisters =
    kPerKey ? RoleRegisters{40, 184, 144} : RoleRegisters{40, 136, 168};

/// What follows the stages and the state buffers in shared memory.
struct FusedStorage {
  FusedJob jobs[kJobsInFlight];
  ptx::Mbarrier state_loaded[8];  ///< for each consumer warp
};

template <FusedForm kForm, class T, int kPanels, bool kPerKey>
QDELTA_DEVICE void consume_jobs(const ScanCall& call, const StateBuffers& buffers,
                                FusedStorage& storage, int warp) {
  using Step = ForwardStep<T, kPanels, false, FusedFactors<kPerKey>, !kPerKey>;
  const ScanConfig& config = call.config;
  constexpr bool kServing = kForm == FusedForm::serving;
  const auto takes_part = [&](int job) {
    return !kServing || in_all_lanes(warp < 4 * storage.jobs[job].warpgroups);
  };
  const auto states_of = [&](int job) {  // a warp that takes no part gets columns past V
    return JobStates<Step>(call.p, call.plan, config, storage.jobs[job],
                           takes_part(job) ? warp : 4 * config.panels);
  };
  const PingPong ping_pong{config.paired_states > 0, warp / 4};
  const bool buffered = !kPerKey && buffers.use == StateBuffers::Use::ends;
  StateBuffer buffer(buffers, shared_memory() + config.pipeline.all_stages() + buffers.bytes(warp),
                     storage.state_loaded[warp]);
  FusedStage<T, kPanels, kPerKey> stage(config);
  Step state;
  // The assembler overlaps the products only in a loop that it knows the warp to run together.
  const auto scan_chunks = [&](int count) {
    for (; count > 0; --count, stage.advance()) {
      FusedFactors<kPerKey>& wy = stage.wy();
      wy.built.wait(stage.phase);
      state.step({stage.vectors(), stage.values(warp / 4), kWarpColumns * (warp % 4), wy, wy.t_low},
                 ping_pong);
      wy.consumed.arrive();
    }
  };
  const auto skip_chunks = [&](int count) {
    for (; count > 0; --count, stage.advance()) {
      stage.wy().built.wait(stage.phase);
      ping_pong.wait();
      ping_pong.signal();
      stage.wy().consumed.arrive();
    }
  };
  const auto fetch_next = [&](int lead) {
    auto ahead = stage;
    ahead.advance(lead);
    if (const int job = announced_job(ahead); job >= 0)
      buffer.fetch(states_of(job).initial_columns());
    __syncwarp();
  };
  bool has_state = false;
  ping_pong.start();
  for (int job = announced_job(stage); job >= 0; job = announced_job(stage)) {
    const JobStates<Step> states = states_of(job);
    if (!has_state) state = states.initial();
    const int chunks = warp_uniform(storage.jobs[job].chunks);
    const int lead = min(chunks, kStateFetchLead);
    int until_fetch = chunks - lead;
    const auto scan_and_fetch = [&](int count) {
      for (count = warp_uniform(count); count > 0;) {
        if (buffered && until_fetch == 0) fetch_next(lead);
        const int run = warp_uniform(buffered && until_fetch > 0 ? min(count, until_fetch) : count);
        takes_part(job) ? scan_chunks(run) : skip_chunks(run);
        count -= run;
        until_fetch -= run;
      }
    };
    states.scan(state, scan_and_fetch, kServing ? &buffer : nullptr);
    if (buffered) {
      has_state = buffer.exchange(state, states.finish(state));
    } else {
      states.store_final(state);
    }
  }
  ping_pong.drain();
  if (buffered || kServing) StateBuffer::wait_for_store();
}

template <FusedForm kForm, class T, int kPanels>
QDELTA_DEVICE void fused_scan(const ScanCall& call, const StateBuffers& buffers) {
  constexpr bool kPerKey = kForm == FusedForm::per_key;
  constexpr RoleRegisters kRegisters = kRoleRegisters<kPerKey>;
  const ScanConfig& config = call.config;
  using Factors = FusedFactors<kPerKey>;
  auto& storage = *reinterpret_cast<FusedStorage*>(shared_memory() + config.pipeline.all_stages() +
                                                   buffers.bytes(4 * config.warpgroups(0)));
  FusedJob* const jobs = storage.jobs;
  FusedStage<T, kPanels, kPerKey> stage(config);
  const int warp = warp_uniform(threadIdx.x / kWarp);
  if (ptx::elect_one()) {  // a warp initialises its barriers one at a time, so each takes a stage
    FusedStage<T, kPanels, kPerKey> own(config);
    own.index = warp;
    if (warp < 8) storage.state_loaded[warp].init(1);
    if (warp < config.pipeline.stages) own.wy().init_barriers(4 * config.warpgroups(0));
    ptx::fence_async_proxy();
  }
  __syncthreads();
  ptx::wait_for_previous_grid();
  if (warp < 4) {
    ptx::setmaxnreg<kRegisters.mover>();
    if (warp < kGateWarps) {
      take_turns<kGateWarps, &Factors::gated>(stage, warp, [&] {
        load_gates(call, jobs, stage.wy(), buffers.use != StateBuffers::Use::ends);
      });
    } else if (warp == kGateWarps) {
      take_turns<1, &Factors::stored>(
          stage, 0, [&] { store_outputs<kForm, T, kPanels, kPerKey>(config, jobs, stage); });
    } else if (ptx::elect_one()) {
      load_jobs<kForm, T, kPanels, kPerKey>(call, jobs);
    }
  } else if (warp < 4 + kBuilderWarps) {
    ptx::setmaxnreg<kRegisters.builder>();
    take_turns<kBuilderWarps, &Factors::built>(
        stage, warp - 4, [&] { build_factors<kForm, T, kPanels, kPerKey>(call.p, stage); });
  } else {
    ptx::setmaxnreg<kRegisters.consumer>();
    consume_jobs<kForm, T, kPanels, kPerKey>(call, buffers, storage, warp - 8);
  }
}

template <FusedForm kForm, class T, int kPanels>
__global__ void __launch_bounds__(4 * kWarpgroup, 1)
    fused_scan_kernel(const __grid_constant__ ScanCall call,
                      const __grid_constant__ StateBuffers buffers) {
  if constexpr (kTarget.fused_scan) fused_scan<kForm, T, kPanels>(call, buffers);
}

/// The shared memory after the stages.
inline int fused_storage_bytes(int warpgroups, const StateBuffers& buffers) {
  return buffers.bytes(4 * warpgroups) + static_cast<int>(sizeof(FusedStorage));
}

inline Pipeline fused_pipeline(const Gpu& gpu, const Problem& p, int warpgroups,
                               const StateBuffers& buffers) {
  const int room = gpu.shared_bytes - fused_storage_bytes(warpgroups, buffers);
  const int bytes = p.decay == Decay::per_key ? stage_bytes<FusedFactors<true>>(p, warpgroups)
                                              : stage_bytes<FusedFactors<false>>(p, warpgroups);
  return Pipeline::within(room, loads_shifted(p) ? ShiftedRuns<__half, 2>::kStageBytes : bytes,
                          kMaxFusedStages);
}

inline Capacity fused_capacity(const Queue& queue, const Problem& p) {
  const ScanCosts& per_head = loads_shifted(p) ? kFusedShiftedCosts : kFusedCosts;
  return {queue.gpu.multiprocessors, 2, p.decay == Decay::per_key ? kFusedPerKeyCosts : per_head};
}

inline StateBuffers choose_buffers(const Problem& p, const Plan& plan) {
  const Shape& s = p.shape;
  if (p.decay == Decay::per_key || loads_shifted(p)) return {};
  if (p.snapshots && p.snapshot_every <= min_of(kMaxBufferedSnapshotTokens, s.tokens / 2)) {
    return describe_snapshot_buffers(p, plan);
  }
  const bool is_short = s.batch * s.tokens <= kMaxBufferedTokens * s.sequences;
  return is_short ? describe_state_buffers(p, plan) : StateBuffers{};
}

/// All but the pipeline.
inline ScanConfig describe_fused_scan(const Queue& queue, const Problem& p, const Plan& plan,
                                      bool maps) {
  const bool shifted = loads_shifted(p);
  Problem aligned = p;
  if (shifted) aligned.q = aligned.k = aligned.v = {};
  ScanConfig config = describe_scan(queue, aligned, plan, {p.x, aligned.q, aligned.k}, maps);
  config.pair_states(p, plan, fused_capacity(queue, p), false);
  config.transposes = config.vectors.x.transposed || config.vectors.q.transposed ||
                      config.vectors.k.transposed || config.v.transposed;
  if (shifted) {
    config.vectors.q = describe_shifted_runs(p.q, plan.key_panels);
    config.vectors.k = describe_shifted_runs(p.k, plan.key_panels);
    config.v = describe_shifted_runs(p.v, config.warpgroups(0));
  }
  // With per-key decay the builders set the pace, and each half would need all their work.
  if (p.cu_seqlens && config.warpgroups(0) == 2 && p.decay != Decay::per_key && !plan.maps) {
    config.halve_long_jobs(p, plan, queue.gpu);
  }
  return config;
}

template <class T>
void launch_fused_scan(const Queue& queue, const Problem& p, const Plan& plan, bool maps) {
  ScanCall call{p, plan, describe_fused_scan(queue, p, plan, maps)};
  ScanConfig& config = call.config;
  const int warpgroups = config.warpgroups(0);
  StateBuffers buffers = maps ? StateBuffers{} : choose_buffers(p, plan);
  if (fused_pipeline(queue.gpu, p, warpgroups, buffers).stages < kMinFusedStages) buffers = {};
  config.pipeline = fused_pipeline(queue.gpu, p, warpgroups, buffers);
  const auto launch_form = [&]<FusedForm kForm>() {
    launch(queue,
           plan.key_panels == 1 ? fused_scan_kernel<kForm, T, 1> : fused_scan_kernel<kForm, T, 2>,
           {min_of(config.blocks(p, plan) + config.halved_blocks, queue.gpu.multiprocessors),
            (2 + warpgroups) * kWarpgroup,
            config.pipeline.all_stages() + fused_storage_bytes(warpgroups, buffers)},
           call, buffers);
  };
  if (p.decay == Decay::per_key) {
    launch_form.template operator()<FusedForm::per_key>();
  } else if (loads_shifted(p)) {
    launch_form.template operator()<FusedForm::shifted>();
  } else if (config.halved_blocks > 0 || buffers.use == StateBuffers::Use::snapshots) {
    launch_form.template operator()<FusedForm::serving>();
  } else {
    launch_form.template operator()<FusedForm::plain>();
  }
}

}  // namespace qdelta::detail::gpu
