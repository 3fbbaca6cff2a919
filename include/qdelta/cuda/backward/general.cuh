// The scans of a backward pass as token loops, in f32 or f64 and for any size.
#pragma once

#include "qdelta/cuda/backward/precise_products.cuh"
#include "qdelta/cuda/recurrent/general.cuh"

namespace qdelta::detail::gpu {

/// Of the output heads that read one state, the first takes the gradient of the final state.
QDELTA_DEVICE bool gets_final_gradient(const Problem& p, const Heads& heads) {
  return output_head(p, heads.value, 0) == heads.out;
}

/// One column of S from the first token to the last, and then one of G back again.
template <class Real>
struct ColumnScans : Column<Real> {
  const BackwardProblem& b;
  const PreciseScanResults& scanned;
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
    this->load(gets_final_gradient(p, heads) ? b.given.final_state : View{}, entry.sequence);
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
    store(scanned.d_initial, entry.sequence);
  }

 private:
  [[nodiscard]] __device__ Index position(Index t) const { return t - this->sequence.begin; }

  template <class... Indices>
  __device__ static Real& at(const MutableView& tensor, Indices... index) {
    return static_cast<Real*>(tensor.data)[tensor.offset(index...)];
  }
  __device__ void store(const MutableView& states, Index number) const {
    this->for_each_key(
        [&](Index key) { at(states, number, heads.out, key, this->column) = this->state[key]; });
  }
  __device__ void keep(const MutableView& states, Index t) const {
    store(states, entry.first_chunk + position(t) / kChunk);
  }
  __device__ void put(const MutableView& values, Index t, Real value) const {
    if (lane_id() == 0) at(values, this->sequence.row, t, heads.out, this->column) = value;
  }
};

/// `scratch` has K numbers for each block.
template <class Real>
__global__ void __launch_bounds__(kWarp)
    general_scans_kernel(const __grid_constant__ BackwardProblem b,
                         const __grid_constant__ PreciseScanResults scanned, Real* scratch) {
  ptx::wait_for_previous_grid();
  const Problem& p = b.forward;
  const Shape& s = p.shape;
  const Index columns = s.output_heads() * s.value_dim;
  for (Index job = blockIdx.x; job < scanned.sequences.count * columns; job += gridDim.x) {
    const ChunkIndex entry = scanned.sequences.at(p, static_cast<unsigned>(job / columns));
    if (entry.sequence < 0) continue;
    const Heads heads = Heads::of_output(p, static_cast<int>(job % columns / s.value_dim));
    const ColumnScans<Real> scans{{p, p.sequence(entry.sequence), heads.value, job % s.value_dim,
                                   scratch + blockIdx.x * s.key_dim},
                                  b,
                                  scanned,
                                  entry,
                                  heads};
    scans.replay();
    scans.reverse();
  }
}

}  // namespace qdelta::detail::gpu
