// A chunk's step back on a strip of G, the gradient of the state. In the terms of `Record`,
//
//     dV = Tᵀ (Diag(write_weight) K G + Pᵀ dO)
//     G ← γ G + Qᵀ (Diag(out_weight) dO − Diag(q_weight) dV) − Xᵀ Diag(x_weight) dV
#pragma once

#include "qdelta/cuda/strip.cuh"

namespace qdelta::detail::gpu {

/// It reads dO where the forward step reads V, and its results are dV.
template <class T, int kPanels>
class Retreat : public Strip<T, kPanels> {
 public:
  static constexpr Role kRole = Role::reverse;
  using Strip<T, kPanels>::Strip;

  QDELTA_DEVICE void step(const Operands<T>& in, const Turns& turns) {
    Block d_u[4], d_v[4];
    Fragment<T> d_out[4];
    turns.take();
    this->start_read(d_u, in.vectors.k, in.record, [](int) {});
    turns.pass();
#pragma unroll
    for (int b = 0; b < 4; ++b) d_out[b] = in.values.load_transposed(16 * b, in.column);
    warpgroup::finish(d_u);
    add_outputs(in.record, d_out, d_u);
    solve(in, d_u, d_v);
    update(in, d_out, d_v);
  }

 private:
  /// Starts c += a T or c += a P. Without `add`, c is overwritten.
  QDELTA_DEVICE static void start_triangle(Triangle which, const Record& record, Block (&c)[4],
                                           Fragment<T> (&a)[4], bool add) {
    const Tile<T> tile{const_cast<std::byte*>(record.triangles)};
    warpgroup::begin(a);
#pragma unroll
    for (int b = 3; b >= 0; --b) {
#pragma unroll
      for (int column = 0; column <= b; column += 2) {
        warpgroup::multiply<2, Over::rows>(c + column, a[b], tile, row_in_record(which, b),
                                           column_in_record(which, b, column), add || b < 3);
      }
    }
    warpgroup::end();
  }

  QDELTA_DEVICE static void add_outputs(const Record& record, Fragment<T> (&d_out)[4],
                                        Block (&d_u)[4]) {
#pragma unroll
    for (int b = 0; b < 4; ++b) d_u[b] = d_u[b] * Block::by_column(record.write_weight + 16 * b);
    warpgroup::pin(d_u);
    start_triangle(Triangle::p, record, d_u, d_out, true);
    warpgroup::finish(d_u);
  }

  QDELTA_DEVICE void solve(const Operands<T>& in, const Block (&d_u)[4], Block (&d_v)[4]) {
    const bool refined = in.record.refined != 0;
    Fragment<T> rounded[4];
#pragma unroll
    for (int b = 0; b < 4; ++b) rounded[b] = Fragment<T>(d_u[b]);
    start_triangle(Triangle::t, in.record, d_v, rounded, false);
    this->decay_late(in.record);
    warpgroup::finish(d_v);
    if (!refined) return;
    for_each_lower(
        [&](int i, int j) { multiply_add(d_v[j], rounded[i], in.rest_of_t(i, j).transposed()); });
  }

  QDELTA_DEVICE void update(const Operands<T>& in, const Fragment<T> (&d_out)[4],
                            const Block (&d_v)[4]) {
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      const auto weights = [&](const float* all) { return Block::by_column(all + 16 * b); };
      const Record& record = in.record;
      this->start_write(Fragment<T>(weights(record.out_weight) * d_out[b].widened() -
                                    weights(record.q_weight) * d_v[b]),
                        in.vectors.q, b);
      this->start_write(Fragment<T>(weights(record.x_weight) * d_v[b] * -1), in.vectors.x, b);
      in.store(b, Fragment<T>(d_v[b]));
    }
    warpgroup::finish(this->state_);
  }
};

}  // namespace qdelta::detail::gpu
