// For GPUs that lack the shared memory for a fused epilogue: it writes a chunk's products to device
// memory, where the unfused epilogue finds them.
#pragma once

#include "qdelta/cuda/backward/products.cuh"
#include "qdelta/cuda/backward/unfused_epilogue.cuh"

namespace qdelta::detail::gpu {

struct StoreProducts {
  using Results = StoredProducts<float>;
  static constexpr bool kKeysAreRows = false;
  static constexpr bool kErases = true;

  const Problem& p;
  const ScanResults& scanned;
  const Results& to;
  const WarpPosition& position;

  // It keeps nothing between heads, and needs no helper warps.
  static int shared_bytes(const Problem&) { return 0; }
  QDELTA_DEVICE static void init_barriers() {}
  QDELTA_DEVICE static void run_helper_warp(const Problem&, const ScanResults&, const Results&,
                                            int) {}
  QDELTA_DEVICE void begin_task() const {}
  QDELTA_DEVICE void end_task() const {}

  QDELTA_DEVICE void add_head(const Task& task, const Products& in) const {
    const int head = task.group;
    const int first_key = kKeyTile * task.key_tile + kPanel * position.side;
    const Index chunk_head = task.chunk_head(p, head);
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
      const int i = position.row + Block::row(e);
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
        const int column = 32 * position.side + 16 * b;
        if (task.key_tile > 0 || column > position.row) continue;
        to.pairs[chunk_head].at[i][(column + Block::column(e)) / 2] = {
            {in.out_u[b][e], in.out_u[b][e + 1]}, {in.v_u[b][e], in.v_u[b][e + 1]}};
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = first_key + position.row + Block::row(2 * half);
      if (!Products::holds_diagonal() || key >= p.shape.key_dim) continue;
      to.g_s[chunk_head * p.shape.key_dim + key] = in.g_s[half];
    }
  }
};

}  // namespace qdelta::detail::gpu
