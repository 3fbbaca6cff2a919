// The second pass of a chunked call: states stay in registers while the chunks stream past.
#pragma once

#include "qdelta/cuda/feed.cuh"
#include "qdelta/cuda/strip.cuh"

namespace qdelta::detail::gpu {

/// One warp's part of a `Job`.
template <class T, int kPanels>
class Sweeper {
 public:
  QDELTA_DEVICE Sweeper(const Problem& p, const Plan& plan, const Pass& pass, const Job& job,
                        int warp)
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
    const bool snapshots = p_.snapshots && plan_.keeps_states && !pass_.maps;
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
        record += static_cast<int>(p_.shape.value_heads);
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
  [[nodiscard]] QDELTA_DEVICE Turns turns() const { return {pass_.warpgroups > 1, warp_ / 4}; }

  QDELTA_DEVICE void advance(const Stage<T, kPanels>& stage, int record) {
    stage.full().wait(stage.parity);
    strip_.advance({stage.vectors(), stage.values(warp_ / 4), kStrip * (warp_ % 4), stage.record(),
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
      if (job_.segment.end < job_.whole.end || column_ >= p_.shape.value_dim) return;
      const Index state = job_.piece.sequence * p_.shape.value_heads + job_.head;
      std::uint8_t& redo = plan_.division.redo[state * strips_of(p_.shape) + column_ / kStrip];
      const bool spoilt = !strip_.finite() || (plan_.reader > 0 && redo != 0);
      __syncwarp();
      if (lane_id() == 0) redo = spoilt;
      if (spoilt || !plan_.keeps_states || !p_.final) return;
    }
    strip_.store(pass_.maps ? in_map(job_.piece.index, 0, plan_.entry_column())
                            : in_pool(p_.final));
  }

  const Problem& p_;
  const Plan& plan_;
  const Pass& pass_;
  const Job& job_;
  int warp_;
  int column_;
  Strip<T, kPanels> strip_;
};

/// A warpgroup that feeds, and up to two that compute. Without a way to hand registers over,
/// there is room for only one of those.
template <class T, int kPanels>
__global__ void __launch_bounds__((QDELTA_HOPPER ? 3 : 2) * kWarpgroup, 1)
    sweep_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan plan,
                 const __grid_constant__ Pass pass) {
  if (threadIdx.x < pass.stages) {
    const Stage<T, kPanels> stage{pass, static_cast<int>(threadIdx.x)};
    stage.full().init(Feeder::kThreads);
    stage.done().init(kWarpgroup * pass.warpgroups);
    ptx::publish_to_copy_engine();
  }
  __syncthreads();
  ptx::follow_previous_kernel();
  const auto value_heads = static_cast<unsigned>(p.shape.value_heads);
  const unsigned state = blockIdx.x / pass.blocks_per_state;
  Job job{.piece = plan.segments.at(p, state / value_heads)};
  if (job.piece.sequence < 0) return;
  job.whole = guarded_sequence(p, job.piece.sequence);
  job.segment = plan.segments.cut(job.whole, job.piece.index);
  job.head = static_cast<int>(state % value_heads);
  job.first_column =
      static_cast<int>(blockIdx.x % pass.blocks_per_state) * pass.warpgroups * kPanel;
  if (job.whole.slot < 0 || (pass.maps && job.segment.end == job.whole.end)) return;

  const int warp = warp_uniform(threadIdx.x / kWarp);
  if (warp < 4) {
    ptx::resize_registers<24>();
    feed<T, kPanels>(p, plan, pass, job);
  } else {
    ptx::resize_registers<240>();
    Sweeper<T, kPanels>(p, plan, pass, job, warp - 4).run();
  }
}

/// Bytes of shared memory for one chunk.
inline int stage_bytes(const Problem& p, int warpgroups) {
  const int tiles = p.x || p.decay == Decay::per_key ? 3 : 2;
  const auto key_panels = static_cast<int>(ceil_div(p.shape.key_dim, kPanel));
  return kRecordRoom + (tiles * key_panels + warpgroups) * kPanelBytes;
}

inline int stages_that_fit(const Gpu& gpu, const Problem& p, int warpgroups) {
  const int barriers = 2 * sizeof(ptx::Barrier);
  return static_cast<int>(
      min_of(gpu.shared_bytes / (stage_bytes(p, warpgroups) + barriers), kMaxStages));
}

inline Capacity sweep_capacity(const Queue& queue, const Problem& p) {
  const bool two = queue.hopper && stages_that_fit(queue.gpu, p, 2) > 0;
  return {queue.gpu.multiprocessors, two ? 2 : 1};
}

inline Pass plan_pass(const Queue& queue, const Problem& p, const Plan& plan, bool maps) {
  const bool decayed = p.decay == Decay::per_key;
  const Index panels = plan.value_panels + (maps ? plan.key_panels : 0);
  const Index segments = plan.segments.count - (maps ? p.cu_seqlens ? 1 : p.shape.sequences : 0);
  const int warpgroups = plan_sweep(sweep_capacity(queue, p), segments * p.shape.value_heads,
                                    panels, plan.segments.tokens / kChunk)
                             .warpgroups;
  return {.vectors = {mapped(queue, p, decayed ? View(plan.decayed_x) : p.x),
                      mapped(queue, p, decayed ? View(plan.decayed_q) : p.q),
                      mapped(queue, p, decayed ? View(plan.decayed_k) : p.k)},
          .v = mapped(queue, p, p.v),
          .out = mapped(queue, p, p.out),
          .x_is_k = !decayed && !p.x,
          .maps = maps,
          .warpgroups = warpgroups,

          .blocks_per_state = static_cast<int>(ceil_div(panels, warpgroups)),
          .stages = stages_that_fit(queue.gpu, p, warpgroups),
          .stage_bytes = stage_bytes(p, warpgroups)};
}

template <class T>
void launch_sweep(const Queue& queue, const Problem& p, const Plan& plan, bool maps) {
  constexpr void (*kKernels[])(Problem, Plan, Pass) = {sweep_kernel<T, 1>, sweep_kernel<T, 2>,
                                                       sweep_kernel<T, 3>, sweep_kernel<T, 4>};
  const Pass pass = plan_pass(queue, p, plan, maps);
  const Grid grid{plan.segments.count * p.shape.value_heads * pass.blocks_per_state,
                  (1 + pass.warpgroups) * kWarpgroup,
                  pass.stages * (pass.stage_bytes + 2 * static_cast<int>(sizeof(ptx::Barrier)))};
  launch(queue, kKernels[plan.key_panels - 1], grid, p, plan, pass);
}

}  // namespace qdelta::detail::gpu
