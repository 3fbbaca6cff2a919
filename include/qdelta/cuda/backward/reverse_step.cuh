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
    solve(in, d_u, d_v);
    update(in, d_out, d_v);
  }

 private:
  /// Starts c += a T or c += a P. Without `add`, c is overwritten.
  QDELTA_DEVICE static void start_triangle(Triangle which, const WyFactors& wy, Block (&c)[4],
                                           Fragment<T> (&a)[4], bool add) {
    const Tile<T> tile{const_cast<std::byte*>(wy.triangles)};
    warpgroup::fence(a);
#pragma unroll
    for (int b = 3; b >= 0; --b) {
#pragma unroll
      for (int column = 0; column <= b; column += 2) {
        warpgroup::multiply<2, Over::rows>(c + column, a[b], tile, triangle_row(which, b),
                                           triangle_column(which, b, column), add || b < 3);
      }
    }
    warpgroup::commit();
  }

  QDELTA_DEVICE static void add_outputs(const WyFactors& wy, Fragment<T> (&d_out)[4],
                                        Block (&d_u)[4]) {
#pragma unroll
    for (int b = 0; b < 4; ++b) d_u[b] = d_u[b] * Block::by_column(wy.write_weight + 16 * b);
    warpgroup::fence_operand(d_u);
    start_triangle(Triangle::p, wy, d_u, d_out, true);
    warpgroup::wait(d_u);
  }

  QDELTA_DEVICE void solve(const Operands<T>& in, const Block (&d_u)[4], Block (&d_v)[4]) {
    const bool has_t_low = in.wy.has_t_low != 0;
    Fragment<T> rounded[4];
#pragma unroll
    for (int b = 0; b < 4; ++b) rounded[b] = Fragment<T>(d_u[b]);
    start_triangle(Triangle::t, in.wy, d_v, rounded, false);
    this->decay_late(in.wy);
    warpgroup::wait(d_v);
    if (!has_t_low) return;
    for_each_lower([&](int i, int j) {
      multiply_add(d_v[j], rounded[i], in.low_half_of_t(i, j).transposed());
    });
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
