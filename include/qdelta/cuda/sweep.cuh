// The second pass of a chunked call: states stay in registers while the chunks stream past.
#pragma once

#include "qdelta/cuda/advance.cuh"
#include "qdelta/cuda/feed.cuh"

namespace qdelta::detail::gpu {

/// One warp's part of a `Job`.
template <class T, int kPanels, class Step>
class Sweeper {
 public:
  static constexpr bool kForward = Step::kRole == Role::forward;

  QDELTA_DEVICE Sweeper(const Problem& p, const Plan& plan, const Pass& pass,
                        const Job<Step::kRole>& job, int warp)
      : p_(p),
        plan_(plan),
        pass_(pass),
        job_(job),
        warp_(warp),
        column_(job.first_column + kStrip * warp),
        strip_(pass.maps ? column_ - plan.map_column() : -kStrip) {}

  QDELTA_DEVICE void run() {
    load_state();
    turns().open();
    const bool snapshots = kForward && p_.snapshots && plan_.keeps_states && !pass_.maps;
    Stage<T, kPanels> stage{pass_};
    int record = job_.first_record(p_);
    for (Index at = job_.segment.begin - job_.whole.begin, end = at + job_.segment.length();
         at < end;) {
      const Index snapshot = snapshots ? at / p_.snapshot_every : 0;
      const Index due = snapshots ? (snapshot + 1) * p_.snapshot_every : end + 1;
      for (auto left = static_cast<int>(ceil_div(min_of(due, end) - at, kChunk)); left > 0;
           --left) {
        advance(stage, record);
        stage.advance();
        record += job_.record_step(p_);
      }
      if (due <= end && snapshot < p_.snapshots.shape[1]) {
        strip_.store({p_.snapshots, 3,
                      p_.snapshots.offset(job_.piece.sequence, snapshot, job_.head, 0, column_),
                      p_.shape.value_dim - column_});
      }
      at = due;
    }
    turns().close();
    store_state();
  }

 private:
  [[nodiscard]] QDELTA_DEVICE Turns turns() const { return {job_.warpgroups > 1, warp_ / 4}; }

  QDELTA_DEVICE void advance(const Stage<T, kPanels>& stage, int record) {
    if (!kForward && !pass_.maps && column_ < kPanel * plan_.value_panels) {
      strip_.save(plan_.checkpoint(record, column_ / kPanel), column_ % kPanel);
    }
    stage.full().wait(stage.parity);
    strip_.step({stage.vectors(), stage.values(warp_ / 4), kStrip * (warp_ % 4), stage.record(),
                 plan_.refinements[record]},
                turns());
    stage.done().arrive();
  }

  template <class Void>
  [[nodiscard]] QDELTA_DEVICE StripView in_pool(const BasicView<Void>& pool) const {
    return {pool, 2, pool.offset(job_.whole.slot, job_.head, 0, column_),
            p_.shape.value_dim - column_};
  }
  [[nodiscard]] QDELTA_DEVICE StripView in_map(int segment, int shift, Index columns) const {
    const Index map = plan_.map_of(p_, job_.whole, segment);
    return {plan_.maps, 2, plan_.maps.offset(map, job_.head, 0, shift + column_),
            columns - column_};
  }

  QDELTA_DEVICE void load_state() {
    const int index = job_.piece.index;
    const bool composed = job_.segment.length() < job_.whole.length();
    if (pass_.maps || !(composed || p_.initial)) return;
    // Not from `initial` if composed: the last segment may be updating that in place.
    strip_.load(composed ? in_map(index > 0 ? index - 1 : 0, index > 0 ? 0 : plan_.entry_column(),
                                  p_.shape.value_dim)
                         : in_pool(p_.initial));
  }

  QDELTA_DEVICE void store_state() {
    if (!pass_.maps) {
      if (!job_.is_last() || column_ >= p_.shape.value_dim) return;
      if ((kForward && mark_if_spoilt()) || !plan_.keeps_states || !p_.final) return;
    }
    strip_.store(pass_.maps ? in_map(job_.piece.index, 0, plan_.entry_column())
                            : in_pool(p_.final));
  }

  QDELTA_DEVICE bool mark_if_spoilt() const {
    const Index state = job_.piece.sequence * p_.shape.value_heads + job_.head;
    std::uint8_t& redo = plan_.division.redo[state * strips_of(p_.shape) + column_ / kStrip];
    const bool spoilt = !strip_.finite() || (plan_.reader > 0 && redo != 0);
    __syncwarp();
    if (lane_id() == 0) redo = spoilt;
    return spoilt;
  }

  const Problem& p_;
  const Plan& plan_;
  const Pass& pass_;
  const Job<Step::kRole>& job_;
  int warp_;
  int column_;
  Step strip_;
};

/// All that one sweep is told.
struct SweepCall {
  Problem p;
  Plan plan;
  Pass pass;

  [[nodiscard]] Grid grid() const {
    const Index single_states = plan.segments.count * p.shape.value_heads - pass.paired_states;
    return {plan.sweeps * (pass.paired_blocks() + single_states * pass.panels),
            (pass.paired_states > 0 ? 3 : 2) * kWarpgroup, pass.ring.bytes()};
  }
};

/// A warpgroup that feeds, and up to two that compute. Without a way to hand registers over,
/// there is room for only one of those.
inline constexpr int kMaxSweepThreads = (QDELTA_HOPPER ? 3 : 2) * kWarpgroup;

template <class T, int kPanels, class Step>
QDELTA_DEVICE void sweep(const SweepCall& call, unsigned block) {
  const auto& [p, plan, pass] = call;
  open_ring(pass.ring, Feeder::kThreads, kWarpgroup * pass.warpgroups(block));
  ptx::follow_previous_kernel();
  Job<Step::kRole> job;
  if (!job.find(p, plan, pass, block)) return;
  const int warp = warp_uniform(threadIdx.x / kWarp);
  if (warp < 4) {
    ptx::resize_registers<24>();
    feed<T, kPanels>(p, plan, pass, job);
  } else if (warp < 4 + 4 * job.warpgroups) {
    ptx::resize_registers<240>();
    Sweeper<T, kPanels, Step>(p, plan, pass, job, warp - 4).run();
  }
}

/// Maps need no outputs, so a replay finds them.
template <class T, int kPanels, bool kMaps>
__global__ void __launch_bounds__(kMaxSweepThreads, 1)
    sweep_kernel(const __grid_constant__ SweepCall call) {
  sweep<T, kPanels, Advance<T, kPanels, kMaps>>(call, blockIdx.x);
}

inline Ring sweep_ring(const Gpu& gpu, const Problem& p, int warpgroups) {
  const int tiles = p.x || p.decay == Decay::per_key ? 3 : 2;
  const auto key_panels = static_cast<int>(ceil_div(p.shape.key_dim, kPanel));
  return Ring::within(gpu.shared_bytes,
                      kRecordRoom + (tiles * key_panels + warpgroups) * kPanelBytes);
}

inline Capacity sweep_capacity(const Queue& queue, const Problem& p) {
  const bool two = queue.hopper && sweep_ring(queue.gpu, p, 2).stages > 0;
  return {queue.gpu.multiprocessors, two ? 2 : 1};
}

inline Pass plan_pass(const Queue& queue, const Problem& p, const Plan& plan, bool maps) {
  const bool decayed = p.decay == Decay::per_key;
  const Index panels = plan.value_panels + (maps ? plan.key_panels : 0);
  const Index segments = plan.segments.count - (maps ? p.cu_seqlens ? 1 : p.shape.sequences : 0);
  const bool mixed = !maps && plan.sweeps == 1;  // else some blocks are not counted here
  const Index paired =
      plan_sweep(sweep_capacity(queue, p), plan.sweeps * segments * p.shape.value_heads, panels,
                 plan.segments.tokens / kChunk, mixed)
          .paired;
  const Index states = plan.segments.count * p.shape.value_heads;
  return {.vectors = {mapped(queue, p, decayed ? View(plan.decayed_x) : p.x),
                      mapped(queue, p, decayed ? View(plan.decayed_q) : p.q),
                      mapped(queue, p, decayed ? View(plan.decayed_k) : p.k)},
          .v = mapped(queue, p, p.v),
          .out = mapped(queue, p, p.out),
          .x_is_k = !decayed && !p.x,
          .maps = maps,
          .panels = static_cast<int>(panels),
          .paired_states = static_cast<unsigned>(mixed || paired == 0 ? paired : states),
          .ring = sweep_ring(queue.gpu, p, paired > 0 ? 2 : 1)};
}

template <class T, bool kMaps>
void launch_sweep(const Queue& queue, const Problem& p, const Plan& plan) {
  constexpr void (*kKernels[])(SweepCall) = {sweep_kernel<T, 1, kMaps>, sweep_kernel<T, 2, kMaps>,
                                             sweep_kernel<T, 3, kMaps>, sweep_kernel<T, 4, kMaps>};
  const SweepCall call{p, plan, plan_pass(queue, p, plan, kMaps)};
  launch(queue, kKernels[plan.key_panels - 1], call.grid(), call);
}

}  // namespace qdelta::detail::gpu
