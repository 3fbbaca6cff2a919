// The token loop in f32, with the state in registers: it is read once and written once. Warps work
// alone, so nothing waits at a barrier.
#pragma once

#include "qdelta/cuda/arch/launch.cuh"
#include "qdelta/cuda/common/heads.cuh"
#include "qdelta/cuda/common/sequences.cuh"
#include "qdelta/cuda/recurrent/token.cuh"

namespace qdelta::detail::gpu {

template <int kSubtiles>
class Stepper {
 public:
  static constexpr int kVectors = (kSubtiles + 3) / 4;
  using Shared = Token<kVectors>;

  QDELTA_DEVICE Stepper(const Problem& p, const Sequence& sequence, const Heads& heads, int column,
                        Shared& token)
      : p_(p),
        sequence_(sequence),
        heads_(heads),
        token_(token),
        state_(p.shape, column, (p.initial ? p.initial.strides[2] : p.final.strides[2]) == 1) {}

  QDELTA_DEVICE void run(Index n) {
    const int head = heads_.value;
    const Index initial = p_.initial ? p_.initial_slot(n) : -1;
    const Index final = p_.final ? p_.final_slot(n) : -1;
    const Index committed = sequence_.begin + p_.committed(n);
    if (initial >= 0) state_.load(p_.initial, 2, p_.initial.offset(initial, head));
    Index snapshot = 0;
    Index due = p_.snapshots ? sequence_.begin + p_.snapshot_every : -1;
    for (Index t = sequence_.begin;; ++t) {
      if (t == committed && final >= 0) state_.store(p_.final, 2, p_.final.offset(final, head));
      if (t == sequence_.end) return;
      step(t);
      if (t + 1 != due) continue;
      const Index entry = p_.snapshot_entry(n, snapshot++);
      if (entry >= 0) state_.store(p_.snapshots, 3, p_.snapshots.offset(n, entry, head));
      due += p_.snapshot_every;
    }
  }

 private:
  using Vector = LaneVector<kVectors>;

  QDELTA_DEVICE void step(Index t) {
    const Index row = sequence_.row;
    const int head = heads_.value;
    const bool given_x = bool(p_.x);
    const bool per_key = p_.decay == Decay::per_key;
    const Vector q(p_.q, row, t, heads_.query);
    const Vector k(p_.k, row, t, heads_.key);
    const Vector x = given_x ? Vector(p_.x, row, t, heads_.x) : Vector();
    const Bits g = fetch_gate(p_.log_decay, row, t, head);
    const Bits beta = fetch_gate(p_.beta, row, t, head);
    const Bits lambda = fetch_gate(p_.lambda, row, t, head);
    Bits4 v;
    if (state_.has_columns()) v = {p_.v, p_.v.offset(row, t, head, state_.column())};

    __syncwarp();
    if (per_key) token_.set_decay(p_.log_decay, {p_.log_decay.values, row, t, head}, head);
    q.unpack(p_.q.dtype, p_.l2norm, token_.q);
    k.unpack(p_.k.dtype, p_.l2norm, token_.k);
    if (given_x) x.unpack(p_.x.dtype, false, token_.x);
    if (p_.lambda) token_.mix(head_gate_of(p_.lambda, lambda, 0));
    if (!per_key) token_.set_decay(Alpha(log_decay_of(p_.log_decay, g, head)));
    __syncwarp();

    state_.decay(token_.keep, token_.change);
    const float beta_value = head_gate_of(p_.beta, beta, 1);
    Float4 z{};  // β (v − S'ᵀx)
    if (p_.x_kind != XKind::none)
      z = state_.read_state(p_.x_kind == XKind::key ? token_.k : token_.x);
#pragma unroll
    for (int j = 0; j < 4; ++j) z[j] = beta_value * (v.at(j, p_.v.dtype) - z[j]);
    state_.write(token_.k, z);
    write_output(t, heads_.out, state_.read_state(token_.q));
    write_other_outputs(t);
  }

  QDELTA_DEVICE void write_other_outputs(Index t) {
    for (int member = 1; member * p_.shape.value_heads < p_.shape.query_heads; ++member) {
      const Heads other(p_, heads_.value, member);
      __syncwarp();
      Vector(p_.q, sequence_.row, t, other.query).unpack(p_.q.dtype, p_.l2norm, token_.q);
      __syncwarp();
      write_output(t, other.out, state_.read_state(token_.q));
    }
  }

  QDELTA_DEVICE void write_output(Index t, int head, const Float4& o) const {
    const int j = state_.rank();
    if (j >= 4 || !state_.has_columns()) return;
    const float value = j < 2 ? (j == 0 ? o[0] : o[1]) : (j == 2 ? o[2] : o[3]);
    put(p_.out, p_.out.offset(sequence_.row, t, head, state_.column() + j),
        static_cast<float>(p_.scale) * value);
  }

  const Problem& p_;
  Sequence sequence_;
  Heads heads_;
  Shared& token_;
  RegisterState<kSubtiles> state_;
};

template <int kSubtiles>
__global__ void __launch_bounds__(kStepWarps* kWarp, kSubtiles <= 4 ? 16 / kStepWarps : 1)
    step_kernel(const __grid_constant__ Problem p, Routing routing) {
  __shared__ typename Stepper<kSubtiles>::Shared tokens[kStepWarps];
  const auto groups = static_cast<unsigned>(column_groups(p.shape));
  const auto heads = static_cast<unsigned>(p.shape.value_heads);
  const int warp = warp_uniform(threadIdx.x / kWarp);
  const unsigned job = blockIdx.x * kStepWarps + warp;
  const unsigned n = job / groups / heads;
  const Heads others(p, static_cast<int>(job / groups % heads), 0);
  ptx::wait_for_previous_grid();
  if (n >= sequences_with_padding(p)) return;
  const Sequence sequence = sequence_or_padding(p, n);
  const int column = static_cast<int>(job % groups) * kWarpColumns;
  if (sequence.slot < 0) return write_zero_outputs(p, sequence, others.value, column, kWarpColumns);
  if (routing.chunked(p, n) && routing.needs_token_loop[job] == 0) return;
  Stepper<kSubtiles>(p, sequence, others, column, tokens[warp]).run(n);
}

inline Index step_warps(const Problem& p) {
  return sequences_with_padding(p) * p.shape.value_heads * column_groups(p.shape);
}

template <int kWarps = kStepWarps>
void launch_step(const Queue& queue, const Problem& p, const Routing& routing) {
  const auto kernel = p.shape.key_dim <= 128 ? step_kernel<4> : step_kernel<8>;

  launch(queue, kernel, {ceil_div(step_warps(p), kWarps), kWarps * kWarp}, p, routing);
}

}  // namespace qdelta::detail::gpu
