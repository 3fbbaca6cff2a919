// The state scan of a chunked call in f32 or f64. A block takes 16 or 32 columns of one
// head through one sequence, and its last warp streams the factors through shared memory.
#pragma once

#include "qdelta/cuda/chunk/precise_step.cuh"
#include "qdelta/cuda/tile/pipeline.cuh"

namespace qdelta::detail::gpu {

static_assert(kMaxKeys <= kPreciseWarps * kPreciseKeys);
inline constexpr int kMaxPreciseScanThreads = (kPreciseWarps + 1) * kWarp;

/// One warp's part of a scan, in either direction.
template <class Real>
class PreciseScan {
 public:
  QDELTA_DEVICE PreciseScan(const Problem& p, const PrecisePlan<Real>& plan, unsigned block)
      : p_(p),
        plan_(plan),
        warp_(warp_uniform(threadIdx.x / kWarp)),
        head_(static_cast<int>(block / plan.slices % plan.heads)),
        column_((static_cast<int>(block % plan.slices) * plan.groups + group()) * kWarpColumns),
        entry_(plan.sequences.at(p, block / plan.slices / plan.heads)),
        state_(reinterpret_cast<Shared*>(shared_memory() + plan.pipeline.end()) + group() * ranks(),
               warp_ / plan.groups, ranks(), 1 + group()) {}

  [[nodiscard]] QDELTA_DEVICE const ChunkIndex& entry() const { return entry_; }
  [[nodiscard]] QDELTA_DEVICE Heads heads() const { return plan_.heads_of(p_, head_); }
  [[nodiscard]] QDELTA_DEVICE int column() const { return column_; }
  [[nodiscard]] QDELTA_DEVICE bool is_first_of_columns() const { return warp_ < plan_.groups; }
  [[nodiscard]] QDELTA_DEVICE PreciseStateFragment<Real>& state() { return state_; }

  /// From or to the K × V matrix at `index` of `states`.
  template <class... Indices>
  QDELTA_DEVICE void load_state(const View& states, Indices... index) {
    move_state(states, index...);
  }
  template <class... Indices>
  QDELTA_DEVICE void store_state(const MutableView& states, Indices... index) {
    move_state(states, index...);
  }

  /// For each chunk, `step(factors, values, its tokens, its number)` turns the values of `from`
  /// into those of `to`. Both are [B, T, H, V], and `from` may be absent.
  template <class Step>
  QDELTA_DEVICE void run(bool reversed, const View& from, int from_head, const MutableView& to,
                         Step step) {
    const Sequence sequence = p_.sequence(entry_.sequence);
    const int count = plan_.count_in(sequence.length());
    const auto number = [&](int c) { return reversed ? count - 1 - c : c; };
    const int to_head = heads().out;
    PipelineStage stage{plan_.pipeline};
    if (produces()) {
      for (int c = 0; c < count; ++c) {
        const Real* factors = plan_.of(entry_.first_chunk, number(c), head_).base;
        produce<kWarp>(stage, [&](auto& loader) {
          loader.load(stage.base(), factors, plan_.pipeline.stage_bytes);
        });
        prefetch(from, from_head, plan_.cut(sequence, number(c)));
      }
      return ptx::cp_async_wait_all();
    }
    Halves<Real> next = {};
    Sequence chunk{};
    const auto fetch = [&](int c) {
      next[0] = next[1] = {};
      if (c == count) return;
      chunk = plan_.cut(sequence, number(c));
      if (!from) return;
      move_values(from, from_head, chunk, next);
    };
    fetch(0);
    for (int c = 0; c < count; ++c) {
      Halves<Real> values = {next[0], next[1]};
      const Sequence tokens = chunk;
      fetch(c + 1);
      consume(stage, [&] {
        step(PreciseFactors<Real>{reinterpret_cast<Real*>(stage.base()), plan_.keys}, values,
             tokens, number(c));
      });
      move_values(to, to_head, tokens, values);
    }
  }

 private:
  using Shared = typename PreciseStateFragment<Real>::Shared;

  [[nodiscard]] QDELTA_DEVICE int group() const { return warp_ % plan_.groups; }
  [[nodiscard]] QDELTA_DEVICE int ranks() const { return plan_.keys / kPreciseKeys; }
  [[nodiscard]] QDELTA_DEVICE bool produces() const { return warp_ == plan_.warps(); }

  // Other types than `Real` are rare, and converting them takes much code.
  __device__ __noinline__ static Real converted(const void* data, DType type, Index at) {
    return load<Real>(data, type, at);
  }
  __device__ __noinline__ static void convert(void* data, DType type, Index at, Real value) {
    store(data, type, at, value);
  }

  /// Calls `work(move)`, where `move(value, offset)` loads from a `View` or stores to a
  /// `MutableView`. One branch serves all elements, so that their loads are in flight together.
  template <class Work>
  QDELTA_DEVICE static void with_move(const View& from, Work work) {
    const auto* data = static_cast<const Real*>(from.data);
    if (from.dtype == dtype_of<Real>) return work([&](Real& value, Index at) { value = data[at]; });
    work([&](Real& value, Index at) { value = converted(data, from.dtype, at); });
  }
  template <class Work>
  QDELTA_DEVICE static void with_move(const MutableView& to, Work work) {
    auto* data = static_cast<Real*>(to.data);
    if (to.dtype == dtype_of<Real>) return work([&](Real value, Index at) { data[at] = value; });
    work([&](Real value, Index at) { convert(data, to.dtype, at, value); });
  }

  /// Loads or stores the elements of the state that exist.
  template <class Void, class... Indices>
  QDELTA_DEVICE void move_state(const BasicView<Void>& states, Indices... index) {
    if (produces()) return;
    constexpr int kKeyAxis = sizeof...(index);
    int key = state_.first_key() + Block::column(0);
    ptx::fence_operand(key);  // or a loop around this would keep all the offsets in registers
    const int column = column_ + Block::row(0);
    const Index first = states.offset(index..., key, column);
    const int keys = static_cast<int>(p_.shape.key_dim) - key;
    const int columns = static_cast<int>(p_.shape.value_dim) - column;
    with_move(states, [&](auto move) {
      state_.for_each_element([&](Real& value, int i, int j) {
        if (i >= keys || j >= columns) return;
        move(value, first + i * states.strides[kKeyAxis] + j * states.strides[kKeyAxis + 1]);
      });
    });
  }

  /// The same for the values of a chunk that this warp owns.
  template <class Void>
  QDELTA_DEVICE void move_values(const BasicView<Void>& tensor, int head, const Sequence& chunk,
                                 Halves<Real>& values) const {
    if (!state_.owns(0) && !state_.owns(1)) return;
    const int column = column_ + Block::row(0);
    const Index first = tensor.offset(chunk.row, chunk.begin + Block::column(0), head, column);
    const int tokens = static_cast<int>(chunk.length()) - Block::column(0);
    const int columns = static_cast<int>(p_.shape.value_dim) - column;
    with_move(tensor, [&](auto move) {
      Index at = first;
#pragma unroll
      for (int token = 0; token < 16; token += token % 2 == 0 ? 1 : 7) {
        Patch<Real>& half = values[token / 8];
        const bool exists = state_.owns(token / 8) && token < tokens;
        if (exists && columns > 0) move(half[token % 2], at);
        if (exists && columns > 8) move(half[2 + token % 2], at + 8 * tensor.strides[3]);
        at += (token % 2 == 0 ? 1 : 7) * tensor.strides[1];
      }
    });
  }

  /// The producer is several chunks ahead, which is time enough for the values to reach L2.
  QDELTA_DEVICE void prefetch(const View& tensor, int head, const Sequence& chunk) const {
    const Index t = chunk.begin + lane_id() % kPreciseChunk;
    const int column = column_ + lane_id() / kPreciseChunk % plan_.groups * kWarpColumns;
    if (!tensor || t >= chunk.end || column >= p_.shape.value_dim) return;
    ptx::prefetch_l2(static_cast<const std::byte*>(tensor.data) +
                     tensor.offset(chunk.row, t, head, column) * size_of(tensor.dtype));
  }

  const Problem& p_;
  const PrecisePlan<Real>& plan_;
  int warp_, head_, column_;
  ChunkIndex entry_;
  PreciseStateFragment<Real> state_;
};

/// For all threads of a block, before they scan.
template <class Real>
QDELTA_DEVICE void start_precise_scan(const PrecisePlan<Real>& plan) {
  init_pipeline(plan.pipeline, TileLoader<kWarp>::kThreads, plan.warps() * kWarp);
  ptx::wait_for_previous_grid();
}

template <class Real>
__global__ void __launch_bounds__(kMaxPreciseScanThreads, 1)
    precise_scan_kernel(const __grid_constant__ Problem p,
                        const __grid_constant__ PrecisePlan<Real> plan, Routing routing) {
  start_precise_scan(plan);
  PreciseScan<Real> scan(p, plan, blockIdx.x);
  const Index n = scan.entry().sequence;
  if (n < 0 || !routing.chunked(p, n)) return;
  const Shape& s = p.shape;
  const int head = scan.heads().value;
  const bool keeps_states = plan.member == p.query_group_size() - 1;
  if (const Index slot = p.initial ? p.initial_slot(n) : -1; slot >= 0) {
    scan.load_state(p.initial, slot, head);
  }
  Index snapshot = 0;
  Index due = p.snapshots && keeps_states ? p.sequence(n).begin + p.snapshot_every : -1;
  scan.run(false, p.v, head, p.out, [&](const auto& in, auto& values, const Sequence& chunk, int) {
    scan.state().template forward<false>(in, values);
    if (chunk.end != due) return;
    due += p.snapshot_every;
    const Index entry = chunked_snapshot_entry(p, n, snapshot++);
    if (entry >= 0) scan.store_state(p.snapshots, n, entry, head);
  });

  bool finite = true;
  scan.state().for_each_element([&](Real value, int, int) { finite = finite && isfinite(value); });
  const bool needs_token_loop = __syncthreads_or(leaves_a_snapshot(p, n) || !finite) != 0;
  if (scan.column() >= s.value_dim || !keeps_states) return;
  if (scan.is_first_of_columns() && lane_id() == 0) {
    const Index state = n * s.value_heads + head;
    routing.needs_token_loop[state * column_groups(s) + scan.column() / kWarpColumns] =
        needs_token_loop;
  }
  if (!needs_token_loop && p.final) scan.store_state(p.final, p.slot(n), head);
}

/// What follows the pipeline in shared memory.
template <class Real>
int precise_exchange_bytes(int keys) {
  return PrecisePlan<Real>::groups_for(keys) * keys / kPreciseKeys *
         static_cast<int>(sizeof(typename PreciseStateFragment<Real>::Shared));
}

/// Three stages; or fewer, or none, where a GPU lacks the space.
template <class Real>
Pipeline precise_pipeline(const Gpu& gpu, const Shape& s) {
  const int keys = PreciseFactors<Real>::padded_keys(s);
  const int stage_bytes = PreciseFactors<Real>::size(keys) * static_cast<int>(sizeof(Real));
  if (PreciseFactorBuilder<Real>::shared_bytes(keys) > gpu.shared_bytes) return {0, stage_bytes};
  const Pipeline most =
      Pipeline::within(gpu.shared_bytes - 1024 - precise_exchange_bytes<Real>(keys), stage_bytes);
  return {static_cast<int>(min_of(most.stages, 3)), stage_bytes};
}

template <class Real>
PrecisePlan<Real> make_precise_plan(const Gpu& gpu, const Shape& s, const ChunkIndices& chunks,
                                    const ChunkIndices& sequences, bool backward, Arena& arena) {
  const int keys = PreciseFactors<Real>::padded_keys(s);
  const int groups = PrecisePlan<Real>::groups_for(keys);
  PrecisePlan<Real> plan{.chunks = chunks,
                         .sequences = sequences,
                         .pipeline = precise_pipeline<Real>(gpu, s),
                         .keys = keys,
                         .heads = static_cast<int>(backward ? s.output_heads() : s.value_heads),
                         .groups = groups,
                         .slices = static_cast<int>(ceil_div(s.value_dim, groups * kWarpColumns)),
                         .backward = backward};
  plan.factors = arena.take<Real>(chunks.count * plan.parts() * plan.heads *
                                  PreciseFactors<Real>::size(plan.keys));
  return plan;
}

/// For as many scans side by side.
template <class Real>
Grid precise_scan_grid(const PrecisePlan<Real>& plan, int scans) {
  return {scans * plan.sequences.count * plan.heads * plan.slices, (plan.warps() + 1) * kWarp,
          plan.pipeline.end() + precise_exchange_bytes<Real>(plan.keys)};
}

/// For the sequences that have at least `shortest` tokens. Returns which those are.
template <class Real>
Routing schedule_precise_chunks(const Queue& queue, const Problem& p, Index shortest,
                                Arena& arena) {
  const Shape& s = p.shape;
  const Index period =
      snapshots_between_chunks(p, kPreciseChunk) ? p.snapshot_every : kPreciseChunk;
  const Routing routing = take_routing(arena, s, shortest);
  const ChunkIndices chunks = take_chunk_indices(arena, p, kPreciseChunk, period, shortest);
  const ChunkIndices sequences = take_segment_indices(arena, p, chunks, s.tokens, shortest);
  PrecisePlan<Real> plan = make_precise_plan<Real>(queue.gpu, s, chunks, sequences, false, arena);
  if (arena.counts()) return {};

  launch_chunk_indices(queue, p, shortest, chunks, sequences);
  for (; plan.member < p.query_group_size(); ++plan.member) {
    launch_precise_factors(queue, p, plan);
    launch(queue, precise_scan_kernel<Real>, precise_scan_grid(plan, 1), p, plan, routing);
  }
  return routing;
}

}  // namespace qdelta::detail::gpu
