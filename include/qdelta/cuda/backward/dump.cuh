// Writes a chunk's products to device memory, for calls that `Fold` does not take.
#pragma once

#include "qdelta/cuda/backward/products.cuh"
#include "qdelta/cuda/backward/spread.cuh"

namespace qdelta::detail::gpu {

struct Dump {
  using Results = StoredProducts<float>;
  static constexpr int kSharedBytes = 0;

  const Problem& p;
  const Tape& tape;
  const Results& to;
  const Seat& seat;

  // It keeps nothing between heads, and needs no help.
  QDELTA_DEVICE static void open(const Tape&) {}
  QDELTA_DEVICE static void serve(const Problem&, const Tape&, const Results&, int) {}
  QDELTA_DEVICE void begin() const {}
  QDELTA_DEVICE void finish() const {}

  QDELTA_DEVICE void take(const Task& task, const Products& in) const {
    const int head = task.group;
    const int first_key = kSlabKeys * task.slab + kPanel * seat.side;
    const Index record = task.record(p, head);
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
      const int i = seat.row + Block::row(e);
      const Index row = Results::offset(p.shape, task.chunk, i, head);
#pragma unroll
      for (int b = 0; b < 4; ++b) {
        const int key = first_key + 16 * b + Block::column(e);
        if (i >= task.chunk.length() || key >= p.shape.key_dim) continue;
        const auto put = [&](float* all, const Block& block) {
          *reinterpret_cast<float2*>(all + row + key) = {block[e], block[e + 1]};
        };
        put(to.out_s, in.out_s[b]), put(to.v_s, in.v_s[b]), put(to.u_g, in.u_g[b]);
      }
#pragma unroll
      for (int b = 0; b < 2; ++b) {
        const int column = 32 * seat.side + 16 * b;
        if (task.slab > 0 || column > seat.row) continue;
        to.pairs[record].at[i][(column + Block::column(e)) / 2] = {
            {in.out_u[b][e], in.out_u[b][e + 1]}, {in.v_u[b][e], in.v_u[b][e + 1]}};
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = first_key + seat.row + Block::row(2 * half);
      if (!Products::holds_diagonal() || key >= p.shape.key_dim) continue;
      to.g_s[record * p.shape.key_dim + key] = in.g_s[half];
    }
  }
};

}  // namespace qdelta::detail::gpu
