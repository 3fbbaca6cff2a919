// The state scan of a chunked call in f32 or f64, with the equations of fma_factors.cuh. A producer
// warp streams the factors through shared memory, and each consumer warp keeps four columns of S in
// registers.
#pragma once

#include "qdelta/cuda/chunk/fma_factors.cuh"
#include "qdelta/cuda/tile/pipeline.cuh"

namespace qdelta::detail::gpu {

/// A lane has four keys out of every 128, `kRuns` times.
template <class Real, int kRuns>
class FmaScanConsumer {
 public:
  static constexpr int kColumns = 4;
  static constexpr int kWarps = kFmaColumns / kColumns;

  struct alignas(16) Four {
    Real at[4];
  };
  /// A warp's shared memory: V − X̄ S and Z for its columns.
  struct Exchange {
    Four residuals[kFmaChunk], z[kFmaChunk];
  };

  QDELTA_DEVICE FmaScanConsumer(const Problem& p, const Heads& heads, int column, Exchange& shared)
      : p_(p), heads_(heads), column_(column), shared_(shared) {}

  /// Calls `visit(element of S, key, column)` for those that exist.
  template <class Visit>
  QDELTA_DEVICE void for_each_element(Visit visit) {
#pragma unroll
    for (int e = 0; e < 16 * kRuns; ++e) {
      const int key = first_key(e / 16) + e / 4 % 4;
      if (key >= p_.shape.key_dim || column_ + e % 4 >= p_.shape.value_dim) continue;
      visit(state_[e / 16][e / 4 % 4][e % 4], key, column_ + e % 4);
    }
  }

  /// This lane's two elements of V.
  QDELTA_DEVICE void load_values(const Sequence& chunk, Real (&v)[2]) const {
    v[0] = v[1] = 0;
    for_each_result(chunk, [&](int half, Index t, int column) {
      v[half] = p_.v.get<Real>(chunk.row, t, heads_.value, column);
    });
  }

  QDELTA_DEVICE void step(const FmaFactors<Real>& in, const Sequence& chunk, const Real (&v)[2]) {
    Real out[] = {read_state(in, kFmaChunk), read_state(in, kFmaChunk + kRows)};
    Real z[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half)
      own(shared_.residuals, half) = v[half] - read_state(in, kRows * half);
    __syncwarp();
    add_product(z, in.t(0), shared_.residuals);
#pragma unroll
    for (int half = 0; half < 2; ++half) own(shared_.z, half) = z[half];
    __syncwarp();
    add_product(out, in.p(0), shared_.z);
    for_each_result(chunk, [&](int half, Index t, int column) {
      p_.out.set(out[half], chunk.row, t, heads_.out, column);
    });
    update(in);
  }

 private:
  /// Of a chunk's results, a lane has one column for two tokens that are this far apart.
  static constexpr int kRows = kWarp / kColumns;

  QDELTA_DEVICE static int first_key(int run) { return 4 * (kWarp * run + lane_id()); }
  QDELTA_DEVICE static int own_row(int half) { return kRows * half + lane_id() / kColumns; }
  QDELTA_DEVICE static Real& own(Four (&rows)[kFmaChunk], int half) {
    return rows[own_row(half)].at[lane_id() % kColumns];
  }
  QDELTA_DEVICE static Four keys_of(const Real* row, int run) {
    return *reinterpret_cast<const Four*>(row + first_key(run));
  }

  template <class Visit>
  QDELTA_DEVICE void for_each_result(const Sequence& chunk, Visit visit) const {
    const int column = column_ + lane_id() % kColumns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Index t = chunk.begin + own_row(half);
      if (t < chunk.end && column < p_.shape.value_dim) visit(half, t, column);
    }
  }

  /// This lane's element of rows [first, first + 8) of [X̄; Q̄] S.
  [[nodiscard]] QDELTA_DEVICE Real read_state(const FmaFactors<Real>& in, int first) const {
    Real sums[kWarp] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (first_key(run) >= in.keys) continue;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const Four a = keys_of(in.x(first + row), run);
#pragma unroll
        for (int e = 0; e < 16; ++e)
          sums[kColumns * row + e % 4] += a.at[e / 4] * state_[run][e / 4][e % 4];
      }
    }
    return warp_reduce_scatter(sums);
  }

  /// Adds this lane's elements of a lower triangle, stored by columns, times `rows`.
  QDELTA_DEVICE static void add_product(Real (&sums)[2], const Real* triangle,
                                        const Four (&rows)[kFmaChunk]) {
#pragma unroll
    for (int j = 0; j < kFmaChunk; ++j) {
      const Real value = rows[j].at[lane_id() % kColumns];
#pragma unroll
      for (int half = j / kRows; half < 2; ++half)
        sums[half] += triangle[kFmaChunk * j + own_row(half)] * value;
    }
  }

  /// S ← Γ_C S + K̂ᵀ Z
  QDELTA_DEVICE void update(const FmaFactors<Real>& in) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (first_key(run) >= in.keys) continue;
      Real added[4][kColumns] = {};
#pragma unroll
      for (int j = 0; j < kFmaChunk; ++j) {
        const Four k = keys_of(in.k(j), run);
        const Four z = shared_.z[j];
#pragma unroll
        for (int e = 0; e < 16; ++e) added[e / 4][e % 4] += k.at[e / 4] * z.at[e % 4];
      }
      const Four keep = keys_of(in.keep(), run);
      const Four change = keys_of(in.change(), run);
#pragma unroll
      for (int e = 0; e < 16; ++e) {
        Real& s = state_[run][e / 4][e % 4];
        s = fma(s, keep.at[e / 4], fma(s, change.at[e / 4], added[e / 4][e % 4]));
      }
    }
  }

  const Problem& p_;
  const Heads& heads_;
  int column_;
  Exchange& shared_;
  Real state_[kRuns][4][kColumns] = {};
};

/// A block takes `kFmaColumns` columns of one head through one sequence. Its last warp produces.
template <class Real, int kRuns, class Consumer = FmaScanConsumer<Real, kRuns>>
__global__ void __launch_bounds__((Consumer::kWarps + 1) * kWarp, sizeof(Real) * kRuns == 4 ? 2 : 1)
    fma_scan_kernel(const __grid_constant__ Problem p, const __grid_constant__ FmaPlan<Real> plan,
                    const __grid_constant__ Pipeline pipeline) {
  init_pipeline(pipeline, TileLoader<kWarp>::kThreads, Consumer::kWarps * kWarp);
  ptx::wait_for_previous_grid();
  const Shape& s = p.shape;
  const auto slices = static_cast<unsigned>(ceil_div(s.value_dim, kFmaColumns));
  const ChunkIndex entry =
      plan.sequences.at(p, blockIdx.x / slices / static_cast<unsigned>(s.value_heads));
  const Index n = entry.sequence;
  if (n < 0 || !plan.routing.chunked(p, n)) return;
  const Sequence sequence = p.sequence(n);
  const int chunks = plan.chunks.count_in(sequence.length());
  const Heads heads(p, static_cast<int>(blockIdx.x / slices % s.value_heads), plan.member);
  const bool keeps_states = plan.member == p.query_group_size() - 1;
  const int warp = warp_uniform(threadIdx.x / kWarp);
  const int column =
      static_cast<int>(blockIdx.x % slices) * kFmaColumns + warp * Consumer::kColumns;
  PipelineStage stage{pipeline};
  Consumer consumer(
      p, heads, column,
      reinterpret_cast<typename Consumer::Exchange*>(shared_memory() + pipeline.end())[warp]);

  bool finite = true;
  if (warp == Consumer::kWarps) {
    for (int c = 0; c < chunks; ++c) {
      const Real* factors =
          plan.of((Index{entry.first_chunk} + c) * s.value_heads + heads.value).base;
      produce<kWarp>(
          stage, [&](auto& loader) { loader.load(stage.base(), factors, pipeline.stage_bytes); });
    }
  } else {
    if (const Index slot = p.initial ? p.initial_slot(n) : -1; slot >= 0) {
      consumer.for_each_element([&](Real& value, int key, int j) {
        value = p.initial.get<Real>(slot, heads.value, key, j);
      });
    }
    Real next[2];
    consumer.load_values(plan.chunks.cut(sequence, 0), next);
    for (int c = 0; c < chunks; ++c) {
      const Sequence chunk = plan.chunks.cut(sequence, c);
      const Real v[] = {next[0], next[1]};
      consumer.load_values(plan.chunks.cut(sequence, c + 1), next);
      consume(stage, [&] {
        consumer.step({reinterpret_cast<Real*>(stage.base()), plan.keys}, chunk, v);
      });
      const Index done = chunk.end - sequence.begin;
      if (!p.snapshots || !keeps_states || done % p.snapshot_every != 0) continue;
      const Index at = chunked_snapshot_entry(p, n, done / p.snapshot_every - 1);
      if (at < 0) continue;
      consumer.for_each_element(
          [&](Real value, int key, int j) { p.snapshots.set(value, n, at, heads.value, key, j); });
    }
    consumer.for_each_element([&](Real value, int, int) { finite = finite && isfinite(value); });
  }

  const bool needs_token_loop = __syncthreads_or(leaves_a_snapshot(p, n) || !finite) != 0;
  if (warp == Consumer::kWarps || column >= s.value_dim || !keeps_states) return;
  if (lane_id() == 0 && column % kWarpColumns == 0) {
    const Index state = n * s.value_heads + heads.value;
    plan.routing.needs_token_loop[state * column_groups(s) + column / kWarpColumns] =
        needs_token_loop;
  }
  if (needs_token_loop || !p.final) return;
  consumer.for_each_element(
      [&](Real value, int key, int j) { p.final.set(value, sequence.slot, heads.value, key, j); });
}

/// What follows the pipeline in shared memory.
template <class Real>
inline constexpr int kFmaExchangeBytes = FmaScanConsumer<Real, 1>::kWarps *
                                         sizeof(typename FmaScanConsumer<Real, 1>::Exchange);

/// Two stages, so that two blocks fit an SM; or fewer, or none, where a GPU lacks the space.
template <class Real>
Pipeline fma_pipeline(const Gpu& gpu, const Shape& s) {
  const int keys = FmaFactors<Real>::padded_keys(s);
  const int stage_bytes = FmaFactors<Real>::size(keys) * static_cast<int>(sizeof(Real));
  if (FmaFactorBuilder<Real>::shared_bytes(keys) > gpu.shared_bytes) return {0, stage_bytes};
  const Pipeline most =
      Pipeline::within(gpu.shared_bytes - 1024 - kFmaExchangeBytes<Real>, stage_bytes);
  return {static_cast<int>(min_of(most.stages, 2)), stage_bytes};
}

/// For the sequences that have at least `shortest` tokens. Returns which those are.
template <class Real>
Routing schedule_fma_chunks(const Queue& queue, const Problem& p, Index shortest, Arena& arena) {
  const Shape& s = p.shape;
  const Index period = snapshots_between_chunks(p, kFmaChunk) ? p.snapshot_every : kFmaChunk;
  FmaPlan<Real> plan{.routing = take_routing(arena, s, shortest),
                     .chunks = take_chunk_indices(arena, p, kFmaChunk, period, shortest),
                     .keys = FmaFactors<Real>::padded_keys(s)};
  plan.sequences = take_segment_indices(arena, p, plan.chunks, s.tokens, shortest);
  const Index chunk_heads = plan.chunks.count * s.value_heads;
  plan.factors = arena.take<Real>(chunk_heads * FmaFactors<Real>::size(plan.keys));
  if (arena.counts()) return {};

  using Builder = FmaFactorBuilder<Real>;
  const Pipeline pipeline = fma_pipeline<Real>(queue.gpu, s);
  const Grid scan{plan.sequences.count * s.value_heads * ceil_div(s.value_dim, kFmaColumns),
                  (FmaScanConsumer<Real, 1>::kWarps + 1) * kWarp,
                  pipeline.end() + kFmaExchangeBytes<Real>};
  launch_chunk_indices(queue, p, shortest, plan.chunks, plan.sequences);
  for (; plan.member < p.query_group_size(); ++plan.member) {
    launch(queue, fma_factors_kernel<Real>,
           {chunk_heads, Builder::kThreads, Builder::shared_bytes(plan.keys)}, p, plan);
    launch(queue, plan.keys <= 128 ? fma_scan_kernel<Real, 1> : fma_scan_kernel<Real, 2>, scan, p,
           plan, pipeline);
  }
  return plan.routing;
}

}  // namespace qdelta::detail::gpu
