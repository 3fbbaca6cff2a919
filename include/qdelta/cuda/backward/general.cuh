// The backward pass for any size, type and strides, in f32 or f64. Token loops stand in for the
// state scans, and plain sums for the tensor cores. Each output head has a state of its own here.
#pragma once

#include "qdelta/cuda/backward/unfused_epilogue.cuh"
#include "qdelta/cuda/recurrent/general.cuh"

namespace qdelta::detail::gpu {

/// What the token loops write.
template <class Real>
struct LoopResults {
  ChunkIndices chunks, sequences;
  MutableView u, d_v;     ///< [B, T, H, V]
  MutableView s, g;       ///< before and after each chunk: [chunks, H, V, K]
  MutableView d_initial;  ///< [N, H, K, V]
  Real* scratch;          ///< K for each block

  template <class... Indices>
  QDELTA_DEVICE static Real* at(const MutableView& tensor, Indices... index) {
    return static_cast<Real*>(tensor.data) + tensor.offset(index...);
  }
};

/// One column of S from the first token to the last, and then one of G back again.
template <class Real>
struct ColumnScans : Column<Real> {
  const BackwardProblem& b;
  const LoopResults<Real>& scanned;
  ChunkIndex entry;
  Heads heads;

  __device__ void replay() const {
    this->load(this->p.initial, entry.sequence);
    for (Index t = this->sequence.begin; t < this->sequence.end; ++t) {
      if (position(t) % kChunk == 0) keep(scanned.s, t);
      put(scanned.u, t, this->step(t));
    }
  }

  __device__ void reverse() const {
    const Problem& p = this->p;
    const Sequence& sequence = this->sequence;
    this->load(output_head(p, heads.value, 0) == heads.out ? b.given.final_state : View{},
               entry.sequence);
    for (Index t = sequence.end - 1; t >= sequence.begin; --t) {
      if (t + 1 == sequence.end || position(t + 1) % kChunk == 0) keep(scanned.g, t);
      const View& d_out = b.given.out;
      const Real d_o = d_out ? d_out.get<Real>(sequence.row, t, heads.out, this->column) : 0;
      this->add(Real(p.scale) * d_o, p.q, t, heads.query);
      const Real d_v = this->beta_at(t) * this->read_state(p.k, t, heads.key);
      put(scanned.d_v, t, d_v);
      if (p.x_kind == XKind::given) this->add(-d_v, p.x, t, heads.x, false);
      if (p.x_kind != XKind::given && p.x_kind != XKind::none) this->add(-d_v, p.k, t, heads.key);
      if (p.lambda) this->add(-d_v * this->gate(p.lambda, t), p.q, t, heads.query);
      this->decay(t);
    }
    this->for_each_key([&](Index key) {
      *scanned.at(scanned.d_initial, entry.sequence, heads.out, key, this->column) =
          this->state[key];
    });
  }

 private:
  [[nodiscard]] __device__ Index position(Index t) const { return t - this->sequence.begin; }

  __device__ void keep(const MutableView& states, Index t) const {
    Real* to =
        scanned.at(states, entry.first_chunk + position(t) / kChunk, heads.out, this->column);
    this->for_each_key([&](Index key) { to[key] = this->state[key]; });
  }
  __device__ void put(const MutableView& values, Index t, Real value) const {
    if (lane_id() == 0) *scanned.at(values, this->sequence.row, t, heads.out, this->column) = value;
  }
};

template <class Real>
__global__ void __launch_bounds__(kWarp)
    general_scans_kernel(const __grid_constant__ BackwardProblem b,
                         const __grid_constant__ LoopResults<Real> scanned) {
  ptx::wait_for_previous_grid();
  const Problem& p = b.forward;
  const Shape& s = p.shape;
  const Index columns = s.output_heads() * s.value_dim;
  for (Index job = blockIdx.x; job < scanned.sequences.count * columns; job += gridDim.x) {
    const ChunkIndex entry = scanned.sequences.at(p, static_cast<unsigned>(job / columns));
    if (entry.sequence < 0) continue;
    const Heads heads = Heads::of_output(p, static_cast<int>(job % columns / s.value_dim));
    const ColumnScans<Real> scans{{p, p.sequence(entry.sequence), heads.value, job % s.value_dim,
                                   scanned.scratch + blockIdx.x * s.key_dim},
                                  b,
                                  scanned,
                                  entry,
                                  heads};
    scans.replay();
    scans.reverse();
  }
}

/// A block for each chunk and output head, and a thread for each sum.
template <class Real>
__global__ void __launch_bounds__(kReduceThreads)
    general_products_kernel(const __grid_constant__ BackwardProblem b,
                            const __grid_constant__ LoopResults<Real> scanned,
                            StoredProducts<Real> products) {
  ptx::wait_for_previous_grid();
  const Shape& s = b.forward.shape;
  const ChunkJob job(b.forward, scanned.chunks, s.output_heads(), blockIdx.x);
  const Sequence& chunk = job.chunk;
  if (chunk.slot < 0) return;
  const Real* state = scanned.at(scanned.s, blockIdx.x / s.output_heads(), job.head);
  const Real* d_state = scanned.at(scanned.g, blockIdx.x / s.output_heads(), job.head);
  const auto row = [&](const MutableView& of, Index i) {
    return scanned.at(of, chunk.row, chunk.begin + i, job.head);
  };
  const auto d_out = [&](Index i, Index column) {
    return b.given.out ? b.given.out.get<Real>(chunk.row, chunk.begin + i, job.head, column) : 0;
  };
  for (Index e = threadIdx.x; e < chunk.length() * s.key_dim; e += kReduceThreads) {
    const Index i = e / s.key_dim;
    const Index key = e % s.key_dim;
    Real out_s = 0, v_s = 0, u_g = 0, g_s = 0;
    for (Index column = 0; column < s.value_dim; ++column) {
      const Index at = column * s.key_dim + key;
      out_s += d_out(i, column) * state[at];
      v_s += row(scanned.d_v, i)[column] * state[at];
      u_g += row(scanned.u, i)[column] * d_state[at];
      g_s += d_state[at] * state[at];
    }
    const Index at = products.offset(s, chunk, static_cast<int>(i), job.head) + key;
    products.out_s[at] = out_s;
    products.v_s[at] = v_s;
    products.u_g[at] = u_g;
    if (i == 0) products.g_s[blockIdx.x * s.key_dim + key] = g_s;
  }
  for (unsigned e = threadIdx.x; e < kChunk * kChunk; e += kReduceThreads) {
    const unsigned i = e % kChunk;
    const unsigned j = e / kChunk;
    Real out_u = 0, v_u = 0;
    for (Index column = 0; column < s.value_dim && j <= i && i < chunk.length(); ++column) {
      out_u += d_out(i, column) * row(scanned.u, j)[column];
      v_u += row(scanned.d_v, i)[column] * row(scanned.u, j)[column];
    }
    auto& two = products.pairs[blockIdx.x].at[i][j / 2];
    two.out_u[j % 2] = out_u;
    two.v_u[j % 2] = v_u;
  }
}

template <class Real>
LoopResults<Real> take_loop_results(const Gpu& gpu, const Problem& p, Arena& arena) {
  const Shape& s = p.shape;
  const auto take = [&](const Dims& shape) { return take_tensor(arena, shape, dtype_of<Real>); };
  const ChunkIndices chunks = take_chunk_indices(arena, p, kChunk, kChunk, 0);
  const Dims states{chunks.count, s.output_heads(), s.value_dim, s.key_dim};
  ChunkIndices sequences = take_segment_indices(arena, p, chunks, max_of(s.tokens, 1), 0);
  sequences.per_row = 1;  // even without tokens
  sequences.count = s.sequences;
  return {chunks,
          sequences,
          take(s.output()),
          take(s.output()),
          take(states),
          take(states),
          take({s.sequences, s.output_heads(), s.key_dim, s.value_dim}),
          arena.take<Real>(general_blocks(gpu, p) * s.key_dim)};
}

template <class Real>
void schedule_general(const Queue& queue, const BackwardProblem& b, Arena& arena) {
  const Problem& p = b.forward;
  const LoopResults<Real> scanned = take_loop_results<Real>(queue.gpu, p, arena);
  const UnfusedPlan<Real> epilogue(b, scanned.chunks, arena);
  if (arena.counts()) return;
  launch_chunk_indices(queue, p, 0, scanned.chunks, scanned.sequences);
  launch(queue, general_scans_kernel<Real>, {general_blocks(queue.gpu, p), kWarp}, b, scanned);
  launch(queue, general_products_kernel<Real>,
         {scanned.chunks.count * p.shape.output_heads(), kReduceThreads}, b, scanned,
         epilogue.products);
  launch_unfused_epilogue(queue, b, epilogue);
  launch_reduce_heads<Real>(queue, p, scanned.d_v, b.wanted.v);
  launch_reduce_heads<Real>(queue, p, scanned.d_initial.transposed(1, 2),
                            b.wanted.initial_state.transposed(1, 2));
}

}  // namespace qdelta::detail::gpu
