// The reverse step of the state scan, on a fragment of G, the gradient of the state. In the terms
// of `WyFactors`,
//
//     dV = Tᵀ (Diag(write_weight) K G + Pᵀ dO)
//     G ← γ G + Qᵀ (Diag(out_weight) dO − Diag(q_weight) dV) − Xᵀ Diag(x_weight) dV
#pragma once

#include "qdelta/cuda/chunk/state_fragment.cuh"

namespace qdelta::detail::gpu {

/// It reads dO where the forward step reads V, and its results are dV.
template <class T, int kPanels>
class ReverseStep : public StateFragment<T, kPanels> {
 public:
  static constexpr ScanKind kKind = ScanKind::reverse;
  using StateFragment<T, kPanels>::StateFragment;

  QDELTA_DEVICE void step(const Operands<T>& in, const PingPong& ping_pong) {
    Block d_u[4], d_v[4];
    Fragment<T> d_out[4];
    this->start_read(d_u, in.vectors.k, in.wy, ping_pong, [](int) {});
#pragma unroll
    for (int b = 0; b < 4; ++b) d_out[b] = in.values.load_transposed(16 * b, in.column);
    warpgroup::wait(d_u);
    add_outputs(in.wy, d_out, d_u);
    solve_from_right(in, d_u, d_v, [&] { this->decay_late(in.wy); });
    update(in, d_out, d_v);
  }

 private:
  QDELTA_DEVICE static void add_outputs(const WyFactors& wy, Fragment<T> (&d_out)[4],
                                        Block (&d_u)[4]) {
#pragma unroll
    for (int b = 0; b < 4; ++b) d_u[b] = d_u[b] * Block::by_column(wy.write_weight + 16 * b);
    warpgroup::fence_operand(d_u);
    start_triangle_on_right(Triangle::p, wy, d_u, d_out, true);
    warpgroup::wait(d_u);
  }

  QDELTA_DEVICE void update(const Operands<T>& in, const Fragment<T> (&d_out)[4],
                            const Block (&d_v)[4]) {
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      const auto weights = [&](const float* all) { return Block::by_column(all + 16 * b); };
      const WyFactors& wy = in.wy;
      this->start_write(
          Fragment<T>(weights(wy.out_weight) * d_out[b].widened() - weights(wy.q_weight) * d_v[b]),
          in.vectors.q, b);
      this->start_write(Fragment<T>(weights(wy.x_weight) * d_v[b] * -1), in.vectors.x, b);
      in.store(b, Fragment<T>(d_v[b]));
    }
    this->finish_write();
  }
};

}  // namespace qdelta::detail::gpu
