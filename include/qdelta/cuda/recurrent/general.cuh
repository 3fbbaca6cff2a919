// The token loop for any size, type and strides, in f32 or f64: a warp for each column of S.
#pragma once

#include "qdelta/cuda/arch/launch.cuh"
#include "qdelta/cuda/arch/warp.cuh"
#include "qdelta/cuda/common/sequences.cuh"

namespace qdelta::detail::gpu {

/// One column of one head's state. Lane l has keys l, l + 32, … in scratch memory.
template <class Real>
struct Column {
  const Problem& p;
  Sequence sequence;
  Index head;
  Index column;
  Real* state;

  template <class Visit>
  QDELTA_DEVICE void for_each_key(Visit visit) const {
    for (Index key = lane_id(); key < p.shape.key_dim; key += kWarp) visit(key);
  }

  /// What normalises a token's q or k.
  __device__ Real norm_factor(const View& tensor, Index t, Index tensor_head) const {
    if (!p.l2norm) return 1;
    Real squares = 0;
    for_each_key([&](Index key) {
      const Real value = tensor.get<Real>(sequence.row, t, tensor_head, key);
      squares += value * value;
    });
    return 1 / sqrt(warp_sum(squares) + Real(kL2Epsilon));
  }

  /// Sᵀa, for a token's q, k or x.
  __device__ __noinline__ Real read_state(const View& tensor, Index t, Index tensor_head,
                                          bool normalised = true) const {
    Real sum = 0;
    for_each_key([&](Index key) {
      sum += state[key] * tensor.get<Real>(sequence.row, t, tensor_head, key);
    });
    return warp_sum(sum) * (normalised ? norm_factor(tensor, t, tensor_head) : 1);
  }

  __device__ __noinline__ Real gate(const Gate& which, Index t, Index key = 0) const {
    return which.at<Real>(sequence.row, t, head, key);
  }

  /// S'ᵀx
  __device__ Real predict(Index t) const {
    if (p.x_kind == XKind::none) return 0;
    if (p.x_kind == XKind::given) return read_state(p.x, t, p.x_head(head), false);
    const Real along_key = read_state(p.k, t, p.key_head(head));
    if (p.x_kind == XKind::key) return along_key;
    return along_key + gate(p.lambda, t) * read_state(p.q, t, p.query_head(head));
  }

  __device__ Real beta_at(Index t) const { return p.beta ? gate(p.beta, t) : 1; }

  __device__ void decay(Index t) const {
    if (!p.log_decay) return;
    // In double: α rounded to f32 would be off in the same direction at every token.
    for_each_key([&](Index key) { state[key] *= exp(double{gate(p.log_decay, t, key)}); });
  }

  /// S += a · factor, for a token's q, k or x.
  __device__ __noinline__ void add(Real factor, const View& tensor, Index t, Index tensor_head,
                                   bool normalised = true) const {
    if (normalised) factor *= norm_factor(tensor, t, tensor_head);
    for_each_key([&](Index key) {
      state[key] += factor * tensor.get<Real>(sequence.row, t, tensor_head, key);
    });
  }

  /// Returns u = v − S'ᵀx.
  __device__ Real step(Index t) const {
    decay(t);
    const Real u = p.v.get<Real>(sequence.row, t, head, column) - predict(t);
    add(beta_at(t) * u, p.k, t, p.key_head(head));
    return u;
  }

  /// Zeros, if there are no states or the slot is negative.
  __device__ void load(const View& states, Index slot) const {
    for_each_key([&](Index key) {
      state[key] = states && slot >= 0 ? states.get<Real>(slot, head, key, column) : 0;
    });
  }

  __device__ void write_outputs(Index t) const {
    for (Index member = 0; member < p.query_group_size(); ++member) {
      const Index out_head = p.output_head(head, member);
      const Real o = Real(p.scale) * read_state(p.q, t, p.query_head(out_head));
      if (lane_id() == 0) p.out.set(o, sequence.row, t, out_head, column);
    }
  }

  __device__ void run(Index n) const {
    const Index final = p.final ? p.final_slot(n) : -1;
    const Index committed = p.committed(n);
    load(p.initial, p.initial_slot(n));
    for (Index done = 0;;) {
      if (done == committed && final >= 0) {
        for_each_key([&](Index key) { p.final.set(state[key], final, head, key, column); });
      }
      if (done == sequence.length()) return;
      step(sequence.begin + done);
      write_outputs(sequence.begin + done);
      if (++done; !p.snapshots || done % p.snapshot_every != 0) continue;
      const Index entry = p.snapshot_entry(n, done / p.snapshot_every - 1);
      if (entry < 0) continue;
      for_each_key([&](Index key) { p.snapshots.set(state[key], n, entry, head, key, column); });
    }
  }
};

QDELTA_INLINE Index general_columns(const Problem& p) {
  return sequences_with_padding(p) * p.shape.value_heads * p.shape.value_dim;
}

template <class Real>
__global__ void __launch_bounds__(kWarp)
    general_kernel(const __grid_constant__ Problem p, Routing routing, Real* scratch) {
  ptx::wait_for_previous_grid();
  const Shape& s = p.shape;
  for (Index job = blockIdx.x; job < general_columns(p); job += gridDim.x) {
    const Index column = job % s.value_dim;
    const Index state = job / s.value_dim;
    const Index n = state / s.value_heads;
    const Index head = state % s.value_heads;
    const Sequence sequence = sequence_or_padding(p, n);
    if (sequence.slot < 0) {
      write_zero_outputs(p, sequence, head, column, 1);
    } else if (!routing.chunked(p, n) ||
               routing.needs_token_loop[state * column_groups(s) + column / kWarpColumns] != 0) {
      Column<Real>{p, sequence, head, column, scratch + blockIdx.x * s.key_dim}.run(n);
    }
  }
}

inline Index general_blocks(const Gpu& gpu, const Problem& p) {
  return min_of(general_columns(p), 32 * gpu.multiprocessors);
}

/// `scratch` has K doubles for each of `general_blocks`.
template <class Real>
void launch_general(const Queue& queue, const Problem& p, const Routing& routing, double* scratch) {
  launch(queue, general_kernel<Real>, {general_blocks(queue.gpu, p), kWarp}, p, routing,
         reinterpret_cast<Real*>(scratch));
}

}  // namespace qdelta::detail::gpu
