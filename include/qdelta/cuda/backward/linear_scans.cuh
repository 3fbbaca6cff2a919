// The backward pass of a rule that does not erase, with no decay or one for each head, in one
// kernel. A block has one state. It first replays the sequence, and leaves the state at each
// chunk's start in device memory. It then goes back through the chunks with the state's gradient,
// and finds all other gradients on the way.
#pragma once

#include "qdelta/cuda/backward/linear_step.cuh"
#include "qdelta/cuda/common/heads.cuh"
#include "qdelta/cuda/common/repack.cuh"

namespace qdelta::detail::gpu {

struct LinearScans {
  TmaTensor<const void> q, k, v, d_out;
  TmaTensor<void> d_q, d_k, d_v;  ///< of each value head; any may be absent
  View initial, d_final;          ///< [N, Hv, V, K], like the next
  MutableView d_initial;
  MutableView d_g;
  std::byte* checkpoints;  ///< [chunks, Hv, K / 16] of `LinearStep::Checkpoint`
  float scale;
  Pipeline pipeline;
};

/// What one block does. Its steps take all chunks but the last forwards, and then all in reverse.
struct LinearJob {
  Sequence sequence;
  int number;  ///< of the sequence
  int head, chunks;

  QDELTA_DEVICE explicit LinearJob(const Problem& p) {
    const auto heads = static_cast<unsigned>(p.shape.value_heads);
    number = static_cast<int>(blockIdx.x / heads);
    head = static_cast<int>(blockIdx.x % heads);
    sequence = p.sequence(number);
    chunks = static_cast<int>(ceil_div(sequence.length(), kChunk));
  }

  [[nodiscard]] QDELTA_DEVICE int steps() const { return max(2 * chunks - 1, 0); }
  [[nodiscard]] QDELTA_DEVICE bool reverses(int step) const { return step >= max(chunks - 1, 0); }
  [[nodiscard]] QDELTA_DEVICE Sequence chunk(int step) const {
    const Index begin = sequence.begin + kChunk * min(step, 2 * (chunks - 1) - step);
    return {sequence.row, begin, min_of(begin + kChunk, sequence.end), sequence.slot};
  }

  /// The numbers of its chunks start here. They leave gaps, and so need no table.
  [[nodiscard]] QDELTA_DEVICE Index first_chunk(const Problem& p) const {
    return (sequence.row * p.shape.tokens + sequence.begin) / kChunk + number;
  }
  static Index chunk_numbers(const Shape& s) { return s.batch * s.tokens / kChunk + s.sequences; }
};

/// By one thread.
template <class T, int kPanels>
QDELTA_DEVICE void move_linear_tiles(const Problem& p, const LinearScans& scans,
                                     const LinearJob& job, LinearStage<T, kPanels> stage) {
  const Heads heads(p, job.head, 0);
  const auto store_results_before = [&](int step) {
    if (!job.reverses(step - scans.pipeline.stages)) return;
    const Sequence chunk = job.chunk(step - scans.pipeline.stages);
    if (scans.d_q.view) TmaLoader::store(stage.q(), scans.d_q, {chunk, job.head, 0, 2});
    if (scans.d_k.view) TmaLoader::store(stage.k(), scans.d_k, {chunk, job.head, 0, 2});
    if (scans.d_v.view) TmaLoader::store(stage.v(), scans.d_v, {chunk, job.head, 0, kPanels});
  };
  for (int step = 0; step < job.steps(); ++step) {
    const Sequence chunk = job.chunk(step);
    const TileCoordinates queries{chunk, heads.query, 0, 2}, keys{chunk, heads.key, 0, 2},
        values{chunk, job.head, 0, kPanels};
    produce<kWarp>(stage, [&](TmaLoader& loader) {
      store_results_before(step);
      if (job.reverses(step)) loader.load(stage.d_out(), scans.d_out, values);
      loader.wait_for_stores();
      if (job.reverses(step)) loader.load(stage.q(), scans.q, queries);
      loader.load(stage.k(), scans.k, keys);
      loader.load(stage.v(), scans.v, values);
    });
  }
  for (int i = 0; i < scans.pipeline.stages; ++i, stage.advance()) {
    acquire(stage);
    store_results_before(job.steps() + i);
  }
  TmaLoader::wait_for_stores();
}

/// By a stage's own warp. It writes the dg that the last step has left there, and sets the gates of
/// the next.
template <class T, int kPanels>
QDELTA_DEVICE void move_linear_gates(const Problem& p, const LinearScans& scans,
                                     const LinearJob& job, LinearStage<T, kPanels> stage) {
  const int stages = scans.pipeline.stages;
  LinearGates& gates = stage.gates();
  const auto write_d_g_before = [&](int step) {
    acquire(stage);
    if (!job.reverses(step - stages) || !scans.d_g) return;
    const Sequence chunk = job.chunk(step - stages);
    const float2 d_g = gates.terms.d_g(gates.scalars);
    const Index t = chunk.begin + 2 * lane_id();
    float* const to =
        static_cast<float*>(scans.d_g.data) + scans.d_g.offset(chunk.row, t, job.head);
    if (t < chunk.end) to[0] = d_g.x;
    if (t + 1 < chunk.end) to[scans.d_g.strides[1]] = d_g.y;
    __syncwarp();
  };
  int step = stage.index;
  for (; step < job.steps(); step += stages, stage.advance(stages)) {
    const Sequence chunk = job.chunk(step);
    const FetchedGates<kChunk> fetched(p, chunk, job.head);
    write_d_g_before(step);
    gates.set(p, fetched, static_cast<int>(chunk.length()), job.head);
    stage.barriers().full.arrive();
  }
  write_d_g_before(step);
}

/// A thread reads only the parts of the checkpoints that it has written.
template <class T, int kPanels>
QDELTA_DEVICE void scan_both_ways(const Problem& p, const LinearScans& scans, const LinearJob& job,
                                  LinearStage<T, kPanels> stage, int warp) {
  using Step = LinearStep<T, kPanels>;
  using Checkpoint = typename Step::Checkpoint;
  const auto own_rows = [&](const View& states) {
    return StateColumns(states, 2, states.offset(job.sequence.slot, job.head, 0, 16 * warp),
                        p.shape.key_dim - 16 * warp);
  };
  const auto starting_from = [&](const View& states) {
    Step state(warp);
    if (states) state.load(own_rows(states));
    return state;
  };
  const Index warps = ceil_div(p.shape.key_dim, 16), stride = p.shape.value_heads * warps;
  const bool has_keys = warp < warps;
  Checkpoint* checkpoint = reinterpret_cast<Checkpoint*>(scans.checkpoints) +
                           job.first_chunk(p) * stride + job.head * warps + warp;
  const int chunks = warp_uniform(job.chunks);
  Step state = starting_from(scans.initial);
  for (int c = 0; c < chunks; ++c, checkpoint += stride) {
    if (has_keys) state.save(*checkpoint);
    if (c + 1 < chunks) consume(stage, [&] { state.replay(stage); });
  }
  state = starting_from(scans.d_final);
  for (int c = chunks - 1; c >= 0; --c) {
    checkpoint -= stride;
    Fragment<T> s[Step::kBlocks];
#pragma unroll
    for (int b = 0; b < Step::kBlocks; ++b) {
      s[b] =
          bits_as<Fragment<T>>(has_keys ? __ldcs(&checkpoint->fragments[b][lane_id()]) : uint4{});
    }
    consume(stage, [&] { state.reverse(stage, s, scans.scale); });
  }
  if (scans.d_initial) state.store(own_rows(scans.d_initial));
}

/// In the first warpgroup, one warp moves the tiles and the others the gates.
template <class T, int kPanels>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    linear_scans_kernel(const __grid_constant__ Problem p,
                        const __grid_constant__ LinearScans scans) {
  if constexpr (kTarget.wgmma) {
    init_pipeline(scans.pipeline, TmaLoader::kThreads + kWarp, 2 * kWarpgroup);
    ptx::wait_for_previous_grid();
    const LinearJob job(p);
    const int warp = warp_uniform(threadIdx.x / kWarp);
    if (warp < 4) {
      ptx::setmaxnreg<40>();
      if (warp < min(scans.pipeline.stages, kMaxLinearStages)) {
        move_linear_gates<T, kPanels>(p, scans, job, {{scans.pipeline, warp}});
      } else if (warp == kMaxLinearStages && runs_tile_loader<kWarp>()) {
        move_linear_tiles<T, kPanels>(p, scans, job, {{scans.pipeline}});
      }
    } else {
      ptx::setmaxnreg<232>();
      scan_both_ways<T, kPanels>(p, scans, job, {{scans.pipeline}}, warp - 4);
    }
  }
}

/// The tensors as the kernel moves them: the caller's, or others in the workspace.
struct LinearPlan {
  Problem p;
  View d_out;
  MutableView d_q, d_k, d_v;
  GatePartials gates;
  std::byte* checkpoints;

  LinearPlan(const BackwardProblem& b, Arena& arena) : p(with_aligned_rows(b.forward, arena)) {
    const Shape& s = p.shape;
    const Dims shape{s.batch, s.tokens, s.value_heads, s.key_dim};
    const auto of_each_head = [&](const MutableView& wanted) {
      return !wanted || wanted.shape == shape ? aligned(p, wanted, arena)
                                              : take_tensor(arena, shape, p.v.dtype);
    };
    d_out = b.given.out ? aligned(p, b.given.out, arena)
                        : View(take_tensor(arena, s.output(), p.v.dtype));
    d_q = of_each_head(b.wanted.q);
    d_k = of_each_head(b.wanted.k);
    d_v = aligned(p, b.wanted.v, arena);
    gates = GatePartials::take(arena, s, 1, DType::f32);
    gates.write_through(GatePartials::wanted_by(b));
    checkpoints = arena.take<std::byte>(LinearJob::chunk_numbers(s) * s.value_heads * 2 *
                                        round_up(s.key_dim, 16) * round_up(s.value_dim, kPanel));
  }
};

template <class T>
void launch_linear_backward(const Queue& queue, const BackwardProblem& b, const LinearPlan& plan) {
  const Problem& p = plan.p;
  const Shape& s = p.shape;
  const auto mapped = [&](const auto& tensor) { return with_tensor_map(queue, p, tensor); };
  const auto transposed = [](const auto& states) {
    return states ? states.transposed(2, 3) : states;
  };
  launch_alignment(queue, b.forward, p);
  launch_repack(queue, b.given.out, plan.d_out);
  if (!b.given.out) clear(writable(plan.d_out), queue.stream);
  const LinearScans scans{mapped(p.q),
                          mapped(p.k),
                          mapped(p.v),
                          mapped(plan.d_out),
                          mapped(plan.d_q),
                          mapped(plan.d_k),
                          mapped(plan.d_v),
                          transposed(p.initial),
                          transposed(b.given.final_state),
                          transposed(b.wanted.initial_state),
                          b.wanted.log_decay ? plan.gates.gates[0] : MutableView{},
                          plan.checkpoints,
                          static_cast<float>(p.scale),
                          linear_pipeline(queue.gpu, s)};
  launch(
      queue, s.value_dim <= kPanel ? linear_scans_kernel<T, 1> : linear_scans_kernel<T, 2>,
      {s.sequences * s.value_heads, 3 * kWarpgroup, scans.pipeline.end() + linear_shared_bytes(s)},
      p, scans);
  launch_repack(queue, plan.d_v, b.wanted.v);
  launch_reduce_heads<float>(queue, p, plan.d_q, b.wanted.q);
  launch_reduce_heads<float>(queue, p, plan.d_k, b.wanted.k);
  launch_reduce_gates<float>(queue, b, plan.gates);
}

}  // namespace qdelta::detail::gpu
