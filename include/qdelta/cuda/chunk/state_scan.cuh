// The state scan, which is the second pass of a chunked call: states stay in registers while a
// producer warp streams the chunks through shared memory.
#pragma once

#include "qdelta/cuda/chunk/forward_step.cuh"
#include "qdelta/cuda/chunk/scan_producer.cuh"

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
        column_(job.first_column + kWarpColumns * warp),
        state_(config.maps ? column_ - plan.map_column() : -kWarpColumns) {}

  QDELTA_DEVICE void run() {
    load_state();
    ping_pong().start();
    ScanStage<T, kPanels> stage{config_};
    int chunk_head = job_.first_chunk_head(p_, plan_);
    const auto scan_chunks = [&](int count) {
      for (; count > 0; --count, chunk_head += job_.chunk_head_step(p_)) step(stage, chunk_head);
    };
    if constexpr (kForward) {
      // Tokens are counted from the start of the sequence.
      const auto every = static_cast<unsigned>(
          p_.snapshots && plan_.keeps_states ? min_of(p_.snapshot_every, kNever) : kNever);
      const auto end = static_cast<unsigned>(job_.segment.end - job_.whole.begin);
      for (auto at = static_cast<unsigned>(job_.segment.begin - job_.whole.begin); at < end;) {
        const unsigned snapshot = every == kNever ? 0 : at / every;
        const unsigned due = (snapshot + 1) * every;
        scan_chunks(plan_.chunks.count_in(min(due, end) - at));
        if (due <= end) store_snapshot(snapshot);
        at = due;
      }
    } else {
      scan_chunks(job_.chunks);
    }
    ping_pong().drain();
    store_state();
  }

 private:
  static constexpr unsigned kNever = 1U << 31;  ///< more tokens than a call may have

  [[nodiscard]] QDELTA_DEVICE PingPong ping_pong() const {
    return {job_.warpgroups > 1, warp_ / 4};
  }

  QDELTA_DEVICE void step(ScanStage<T, kPanels>& stage, int chunk_head) {
    if (!kForward && !config_.maps && column_ < kPanel * plan_.value_panels) {
      state_.save(plan_.checkpoint(chunk_head, column_ / kPanel), column_ % kPanel);
    }
    consume(stage, [&] {
      state_.step({stage.vectors(), stage.values(warp_ / 4), kWarpColumns * (warp_ % 4), stage.wy(),
                   plan_.t_low[chunk_head]},
                  ping_pong());
    });
  }

  [[nodiscard]] QDELTA_DEVICE Index sequence() const { return job_.entry.sequence; }

  QDELTA_DEVICE void store_snapshot(Index number) {
    const Index entry = chunked_snapshot_entry(p_, sequence(), number);
    if (entry < 0) return;
    state_.store({p_.snapshots, 3, p_.snapshots.offset(sequence(), entry, job_.head, 0, column_),
                  p_.shape.value_dim - column_});
  }

  template <class Void>
  [[nodiscard]] QDELTA_DEVICE StateColumns in_pool(const BasicView<Void>& pool, Index slot) const {
    return {pool, 2, pool.offset(slot, job_.head, 0, column_), p_.shape.value_dim - column_};
  }
  [[nodiscard]] QDELTA_DEVICE StateColumns in_map(int segment, int shift, Index columns) const {
    const Index map = plan_.map_of(p_, job_.whole, segment);
    return {plan_.maps, 2, plan_.maps.offset(map, job_.head, 0, shift + column_),
            columns - column_};
  }

  QDELTA_DEVICE void load_state() {
    const int index = job_.entry.index;
    const bool segmented = job_.segment.length() < job_.whole.length();
    // A backward pass has no initial slots, and no registers to spare for them.
    const Index slot =
        !p_.initial ? -1 : (kForward ? p_.initial_slot(sequence()) : job_.whole.slot);
    if (config_.maps || (!segmented && slot < 0)) return;
    // Not from `initial` if segmented: the last segment may be updating that in place.
    state_.load(segmented ? in_map(index > 0 ? index - 1 : 0, index > 0 ? 0 : plan_.entry_column(),
                                   p_.shape.value_dim)
                          : in_pool(p_.initial, slot));
  }

  QDELTA_DEVICE void store_state() {
    if (!config_.maps) {
      if (!job_.is_last() || column_ >= p_.shape.value_dim) return;
      if ((kForward && leave_to_token_loop()) || !plan_.keeps_states || !p_.final) return;
    }
    state_.store(config_.maps ? in_map(job_.entry.index, 0, plan_.entry_column())
                              : in_pool(p_.final, job_.whole.slot));
  }

  QDELTA_DEVICE bool leave_to_token_loop() const {
    const Index state = sequence() * p_.shape.value_heads + job_.head;
    std::uint8_t& needs_token_loop =
        plan_.routing.needs_token_loop[state * column_groups(p_.shape) + column_ / kWarpColumns];
    const bool needed = !state_.finite() || leaves_a_snapshot(p_, sequence()) ||
                        (plan_.member > 0 && needs_token_loop != 0);
    __syncwarp();
    if (lane_id() == 0) needs_token_loop = needed;
    return needed;
  }

  const Problem& p_;
  const Plan& plan_;
  const ScanConfig& config_;
  const ScanJob<Step::kKind>& job_;
  int warp_;
  int column_;
  Step state_;
};

/// The parameters of one scan.
struct ScanCall {
  Problem p;
  Plan plan;
  ScanConfig config;

  [[nodiscard]] Grid grid() const {
    const Index single_states = plan.segments.count * p.shape.value_heads - config.paired_states;
    return {plan.scans * (config.paired_blocks() + single_states * config.panels),
            (config.paired_states > 0 ? 3 : 2) * kWarpgroup, config.pipeline.bytes()};
  }
};

/// One warpgroup is the producer, and the others are consumers.
inline constexpr int kMaxScanThreads = (1 + kTarget.consumer_warpgroups) * kWarpgroup;

template <class T, int kPanels, class Step>
QDELTA_DEVICE void scan(const ScanCall& call, unsigned block) {
  const auto& [p, plan, config] = call;
  init_pipeline(config.pipeline, ScanLoader::kThreads, kWarpgroup * config.warpgroups(block));
  ptx::wait_for_previous_grid();
  ScanJob<Step::kKind> job;
  if (!job.find(p, plan, config, block)) return;
  const int warp = warp_uniform(threadIdx.x / kWarp);
  if (warp < 4) {
    ptx::setmaxnreg<24>();
    produce_chunks<T, kPanels>(p, plan, config, job);
  } else if (warp < 4 + 4 * job.warpgroups) {
    ptx::setmaxnreg<240>();
    ScanConsumer<T, kPanels, Step>(p, plan, config, job, warp - 4).run();
  }
}

/// The segments' maps need no outputs, so a replay finds them.
template <class T, int kPanels, bool kMaps>
__global__ void __launch_bounds__(kMaxScanThreads, 1)
    state_scan_kernel(const __grid_constant__ ScanCall call) {
  scan<T, kPanels, ForwardStep<T, kPanels, kMaps>>(call, blockIdx.x);
}

inline Pipeline scan_pipeline(const Gpu& gpu, const Problem& p, int warpgroups) {
  const int tiles = p.x || p.decay == Decay::per_key ? 3 : 2;
  const auto key_panels = static_cast<int>(ceil_div(p.shape.key_dim, kPanel));
  return Pipeline::within(gpu.shared_bytes,
                          kWyStageBytes + (tiles * key_panels + warpgroups) * kPanelBytes);
}

inline Capacity scan_capacity(const Queue& queue, const Problem& p) {
  const int most = queue.architecture.consumer_warpgroups;
  const bool fit = scan_pipeline(queue.gpu, p, most).stages > 0;
  return {queue.gpu.multiprocessors, fit ? most : 1, queue.architecture.costs};
}

inline ScanConfig configure_scan(const Queue& queue, const Problem& p, const Plan& plan,
                                 bool maps) {
  const bool decayed = p.decay == Decay::per_key;
  const Index panels = plan.value_panels + (maps ? plan.key_panels : 0);
  const Index segments = plan.segments.count - (maps ? p.cu_seqlens ? 1 : p.shape.sequences : 0);
  const bool mixed = !maps && plan.scans == 1;  // else some blocks are not counted here
  const Index paired =
      plan_scan_blocks(scan_capacity(queue, p), plan.scans * segments * p.shape.value_heads, panels,
                       plan.chunks.count_in(plan.segments.tokens), mixed)
          .paired;
  const Index states = plan.segments.count * p.shape.value_heads;
  return {.vectors = {with_tensor_map(queue, p, decayed ? View(plan.decayed_x) : p.x),
                      with_tensor_map(queue, p, decayed ? View(plan.decayed_q) : p.q),
                      with_tensor_map(queue, p, decayed ? View(plan.decayed_k) : p.k)},
          .v = with_tensor_map(queue, p, p.v),
          .out = with_tensor_map(queue, p, p.out),
          .x_is_k = !decayed && !p.x,
          .maps = maps,
          .panels = static_cast<int>(panels),
          .paired_states = static_cast<unsigned>(mixed || paired == 0 ? paired : states),
          .pipeline = scan_pipeline(queue.gpu, p, paired > 0 ? 2 : 1)};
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
