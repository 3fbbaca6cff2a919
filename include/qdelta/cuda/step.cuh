// The token loop in f32, with the state in registers: it is read once and written once. Warps work
// alone, so nothing waits at a barrier.
#pragma once

#include "qdelta/cuda/launch.cuh"
#include "qdelta/cuda/patch.cuh"
#include "qdelta/cuda/tuning.hpp"

namespace qdelta::detail::gpu {

/// A token's vectors, in a warp's own shared memory.
template <int kKeys>
struct alignas(16) Token {
  float q[kKeys], k[kKeys], x[kKeys];
  /// α = keep + change. Near 1 that is 1 + expm1(g): α itself would round the same way each time.
  float keep[kKeys], change[kKeys];
};

template <int kPatches>
class Stepper {
 public:
  using Shared = Token<kWarp * kPatches>;

  QDELTA_DEVICE Stepper(const Problem& p, const Sequence& sequence, int head, int column,
                        Shared& token)
      : p_(p),
        sequence_(sequence),
        heads_(p, head, 0),
        token_(token),
        state_(p.shape, column, (p.initial ? p.initial.strides[2] : p.final.strides[2]) == 1) {}

  QDELTA_DEVICE void run(Index n) {
    if (sequence_.slot < 0) return write_padding();
    const int head = heads_.value;
    if (p_.initial) state_.load(p_.initial, 2, p_.initial.offset(sequence_.slot, head));
    Index snapshot = 0;
    Index due = p_.snapshots ? sequence_.begin + p_.snapshot_every : -1;
    for (Index t = sequence_.begin; t < sequence_.end; ++t) {
      step(t);
      if (t + 1 != due || snapshot >= p_.snapshots.shape[1]) continue;
      state_.store(p_.snapshots, 3, p_.snapshots.offset(n, snapshot++, head));
      due += p_.snapshot_every;
    }
    if (p_.final) state_.store(p_.final, 2, p_.final.offset(sequence_.slot, head));
  }

 private:
  /// This lane's share of a vector: keys lane, lane + 32, …
  struct Share {
    Bits bits[kPatches];
  };

  [[nodiscard]] QDELTA_DEVICE bool has_key(int i) const {
    return kWarp * i + lane_id() < static_cast<int>(p_.shape.key_dim);
  }

  [[nodiscard]] QDELTA_DEVICE Share fetch_share(const View& tensor, Index t, int head) const {
    const Index first = tensor.offset(sequence_.row, t, head, lane_id());
    Share share;
#pragma unroll
    for (int i = 0; i < kPatches; ++i) {
      share.bits[i] = has_key(i) ? fetch(tensor, first + kWarp * i * tensor.strides[3]) : 0;
    }
    return share;
  }

  QDELTA_DEVICE void unpack(const Share& share, DType type, bool normalise, float* to) const {
    float values[kPatches];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kPatches; ++i) {
      values[i] = widen(share.bits[i], type);
      squares += values[i] * values[i];
    }
    const float factor = normalise ? inverse_norm(warp_sum(squares)) : 1;
#pragma unroll
    for (int i = 0; i < kPatches; ++i) to[kWarp * i + lane_id()] = factor * values[i];
  }

  QDELTA_DEVICE void unpack_decay(const Share& share) const {
    float keep = 1;
    float change = 0;
#pragma unroll
    for (int i = 0; i < kPatches; ++i) {
      const int key = kWarp * i + lane_id();
      if (p_.decay == Decay::per_key ? has_key(i) : i == 0) {
        const float g = log_decay_of(p_.log_decay, share.bits[i], heads_.value, key);
        keep = g > -0.25F ? 1 : expf(g);
        change = g > -0.25F ? expm1f(g) : 0;
      }
      token_.keep[key] = keep;
      token_.change[key] = change;
    }
  }

  QDELTA_DEVICE void step(Index t) {
    const Index row = sequence_.row;
    const int head = heads_.value;
    const Share q = fetch_share(p_.q, t, heads_.query);
    const Share k = fetch_share(p_.k, t, heads_.key);
    const Share x = p_.x ? fetch_share(p_.x, t, heads_.x) : Share{};
    const Share g = p_.decay == Decay::per_key ? fetch_share(p_.log_decay.values, t, head)
                                               : Share{{fetch_gate(p_.log_decay, row, t, head)}};
    const Bits beta = fetch_gate(p_.beta, row, t, head);
    const Bits lambda = fetch_gate(p_.lambda, row, t, head);
    const Index first = p_.v.offset(row, t, head, state_.column());
    Bits v[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      v[j] = state_.has_columns() ? fetch(p_.v, first + j * p_.v.strides[3]) : 0;
    }

    __syncwarp();
    unpack(q, p_.q.dtype, p_.l2norm, token_.q);
    unpack(k, p_.k.dtype, p_.l2norm, token_.k);
    if (p_.x) unpack(x, p_.x.dtype, false, token_.x);
    if (p_.lambda) mix(strength_of(p_.lambda, lambda, 0));
    if (p_.log_decay) unpack_decay(g);
    __syncwarp();

    if (p_.log_decay) state_.decay(token_.keep, token_.change);
    const float strength = strength_of(p_.beta, beta, 1);
    Quad z{};  // β (v − S'ᵀx)
    if (p_.eraser != Eraser::none)
      z = state_.recall(p_.eraser == Eraser::key ? token_.k : token_.x);
#pragma unroll
    for (int j = 0; j < 4; ++j) z[j] = strength * (widen(v[j], p_.v.dtype) - z[j]);
    state_.write(token_.k, z);
    write_output(t, heads_.out, state_.recall(token_.q));
    for (int reader = 1; reader * p_.shape.value_heads < p_.shape.query_heads; ++reader) {
      const Heads other(p_, head, reader);
      __syncwarp();
      unpack(fetch_share(p_.q, t, other.query), p_.q.dtype, p_.l2norm, token_.q);
      __syncwarp();
      write_output(t, other.out, state_.recall(token_.q));
    }
  }

  /// x = k + λq
  QDELTA_DEVICE void mix(float lambda) const {
#pragma unroll
    for (int i = 0; i < kPatches; ++i) {
      const int key = kWarp * i + lane_id();
      token_.x[key] = token_.k[key] + lambda * token_.q[key];
    }
  }

  QDELTA_DEVICE void write_output(Index t, int head, const Quad& o) const {
    const int j = state_.rank();
    if (j >= 4 || !state_.has_columns()) return;
    const float value = j < 2 ? (j == 0 ? o[0] : o[1]) : (j == 2 ? o[2] : o[3]);
    put(p_.out, p_.out.offset(sequence_.row, t, head, state_.column() + j),
        sequence_.slot < 0 ? 0 : static_cast<float>(p_.scale) * value);
  }

  QDELTA_DEVICE void write_padding() const {
    for (int reader = 0; reader * p_.shape.value_heads < p_.shape.output_heads(); ++reader) {
      const int head = Heads(p_, heads_.value, reader).out;
#pragma unroll 1
      for (Index t = sequence_.begin; t < sequence_.end; ++t) write_output(t, head, {});
    }
  }

  const Problem& p_;
  Sequence sequence_;
  Heads heads_;
  Shared& token_;
  Patches<kPatches> state_;
};

template <int kPatches>
__global__ void __launch_bounds__(kStepWarps* kWarp, kPatches <= 4 ? 16 / kStepWarps : 1)
    step_kernel(const __grid_constant__ Problem p, Division division) {
  __shared__ typename Stepper<kPatches>::Shared tokens[kStepWarps];
  const auto strips = static_cast<unsigned>(strips_of(p.shape));
  const auto heads = static_cast<unsigned>(p.shape.value_heads);
  const int warp = warp_uniform(threadIdx.x / kWarp);
  const unsigned job = blockIdx.x * kStepWarps + warp;
  const unsigned n = job / strips / heads;
  ptx::follow_previous_kernel();
  if (n >= p.shape.sequences) return;
  const Sequence sequence = guarded_sequence(p, n);
  if (division.chunked(sequence) && division.redo[job] == 0) return;
  Stepper<kPatches>(p, sequence, static_cast<int>(job / strips % heads),
                    static_cast<int>(job % strips) * kStrip, tokens[warp])
      .run(n);
}

inline bool can_step(const Problem& p) {
  const Shape& s = p.shape;
  return s.key_dim <= kMaxKeys && s.key_dim % 4 == 0 && s.value_dim % 4 == 0 &&
         s.sequences * s.value_heads * strips_of(s) < std::numeric_limits<int>::max() &&
         has_quads(p.initial) && has_quads(p.final) && has_quads(p.snapshots);
}

template <int kWarps = kStepWarps>
void launch_step(const Queue& queue, const Problem& p, const Division& division) {
  const Shape& s = p.shape;
  const auto kernel =
      s.key_dim <= 64 ? step_kernel<2> : (s.key_dim <= 128 ? step_kernel<4> : step_kernel<8>);
  const Index warps = s.sequences * s.value_heads * strips_of(s);
  launch(queue, kernel, {ceil_div(warps, kWarps), kWarps * kWarp}, p, division);
}

}  // namespace qdelta::detail::gpu
