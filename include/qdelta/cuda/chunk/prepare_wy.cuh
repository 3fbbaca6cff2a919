// The first pass of a chunked call computes the WY factors of all chunks and heads at once. One
// warp does each, so nothing waits at a block's barrier and every index is a constant.
#pragma once

#include "qdelta/cuda/chunk/gram.cuh"
#include "qdelta/cuda/chunk/plan.cuh"
#include "qdelta/cuda/chunk/triangular_inverse.cuh"
#include "qdelta/cuda/common/heads.cuh"
#include "qdelta/cuda/tile/tile_loader.cuh"

namespace qdelta::detail::gpu {

/// A warp's shared memory.
struct alignas(1024) PrepareStorage {
  struct Results {
    uint4 triangles[sizeof(WyFactors::triangles) / 16];
    Diagonal diagonal;
  };
  union {
    std::byte panels[3][kPanelBytes];
    Results results;  ///< once the Gram matrices are in registers
  };
  GramWeights weights;
  ptx::Mbarrier loaded;
};

template <class T>
class WyBuilder {
 public:
  QDELTA_DEVICE WyBuilder(const Problem& p, const ChunkJob& job, PrepareStorage& shared)
      : p_(p), job_(job), shared_(shared), weights_(shared.weights) {}

  /// The Gram matrices without the decay D, which is one number for each pair of tokens here, and
  /// is applied afterwards.
  QDELTA_DEVICE void multiply(const Plan& plan, const TmaVectors& from) {
    const Vectors<T> in{{shared_.panels[p_.x ? 2 : 0]}, {shared_.panels[1]}, {shared_.panels[0]}};
    const Heads heads(p_, job_.head, plan.member);
    if (lane_id() == 0) shared_.loaded.init(TileLoader<kWarp>::kThreads);
    ptx::fence_async_proxy();
    load_panel(in, from, heads, 0);
    weights_.load_gates(p_, job_.chunk, job_.head);
    __syncwarp();
    gram_ = {};
#pragma unroll 1
    for (int panel = 0; panel < plan.key_panels; ++panel) {
      shared_.loaded.wait(panel % 2);
      if (p_.l2norm) add_squares(in.q, weights_.q_norm);
      if (p_.l2norm && p_.x) add_squares(in.k, weights_.k_norm);
      gram_.add_panel(in);
      if (panel + 1 < plan.key_panels) load_panel(in, from, heads, panel + 1);
    }
    if (!p_.l2norm || p_.x) return;
#pragma unroll
    for (int b = 0; b < 4; ++b) gram_.xk[lower(b, b)].put_diagonal(weights_.k_norm + 16 * b);
  }

  QDELTA_DEVICE void load(const StoredGram& from) {
    weights_.load_gates(p_, job_.chunk, job_.head);
    __syncwarp();
    gram_.load(from, weights_);
  }

  QDELTA_DEVICE void finish(WyFactors& wy, LowHalfOfT& t_low) {
    __syncwarp();
    weights_.finish(p_, wy);
    __syncwarp();
    for_each_lower([&](int i, int j) { apply_weights(i, j); });
    if (p_.x_kind == XKind::none) {  // A = 0
      set_identity(gram_.xk);
    } else {
      substitute(gram_.xk, shared_.results.diagonal);
    }
    const bool has_t_low = store_t();
    if (has_t_low) store_t_low(t_low);
    if (lane_id() == 0) wy.has_t_low = has_t_low;
    __syncwarp();
#pragma unroll
    for (unsigned i = 0; i < sizeof(WyFactors::triangles) / 16; i += kWarp) {
      reinterpret_cast<uint4*>(wy.triangles)[i + lane_id()] =
          shared_.results.triangles[i + lane_id()];
    }
  }

  QDELTA_DEVICE void keep(ChunkScalars& scalars) const {
    const auto* from = reinterpret_cast<const uint4*>(static_cast<const ChunkScalars*>(&weights_));
    for (unsigned i = lane_id(); i < sizeof(ChunkScalars) / 16; i += kWarp) {
      reinterpret_cast<uint4*>(&scalars)[i] = from[i];
    }
  }

 private:
  QDELTA_DEVICE void load_panel(const Vectors<T>& to, const TmaVectors& from, const Heads& heads,
                                int panel) const {
    __syncwarp();
    if (!runs_tile_loader<kWarp>()) return;
    TileLoader<kWarp> loader(shared_.loaded);
    loader.load(to.k, from.k, {job_.chunk, heads.key, kPanel * panel, 1});
    loader.load(to.q, from.q, {job_.chunk, heads.query, kPanel * panel, 1});
    if (p_.x) loader.load(to.x, from.x, {job_.chunk, heads.x, kPanel * panel, 1});
    loader.commit();
  }

  [[nodiscard]] QDELTA_DEVICE Tile<T> triangles() const {
    return {reinterpret_cast<std::byte*>(shared_.results.triangles)};
  }

  QDELTA_DEVICE void store(Triangle which, int i, int j, const Fragment<T>& block) const {
    triangles().store(triangle_row(which, i), triangle_column(which, i, j), block);
  }

  /// One block of P = scale · β_j q_iᵀ D_ij k_j, and of −A in place of X Kᵀ. The
  /// substitution reads nothing on or above the diagonal, so only P needs a mask.
  QDELTA_DEVICE void apply_weights(int i, int j) {
    const GramWeights& s = weights_;
    const auto rows = [&](const float* numbers) { return Block::by_row(numbers + 16 * i); };
    const Block weight = Block::by_column(s.to_write + 16 * j) * s.decays(16 * i, 16 * j);
    Block& xk = gram_.xk[lower(i, j)];
    const Block& qk = gram_.qk[lower(i, j)];
    xk = weight *
         Block::of([&](int e) { return rows(s.from_x)[e] * xk[e] + rows(s.from_q)[e] * qk[e]; });
    const Block p = weight * rows(s.to_out) * qk;
    store(Triangle::p, i, j, Fragment<T>(Block::of([&](int e) {
            return j < i || Block::column(e) <= Block::row(e) ? p[e] : 0.0F;
          })));
  }

  /// Returns whether T is so large that the error of rounding it would be amplified, as it is with
  /// repeated keys.
  QDELTA_DEVICE bool store_t() {
    float squares[2] = {};
    for_each_lower([&](int i, int j) {
      const Block& t = gram_.xk[lower(i, j)];
      triangles().store_transposed(triangle_row(Triangle::t, i), triangle_column(Triangle::t, i, j),
                                   Fragment<T>(t));
#pragma unroll
      for (int e = 0; e < 8; ++e) squares[e % 2] += t[e] * t[e];
    });
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      store(Triangle::t, i, i + 1, Fragment<T>{});
      store(Triangle::p, i, i + 1, Fragment<T>{});
    }
    const float off_diagonal = warp_sum(squares[0] + squares[1]) - kChunk;
    return off_diagonal > kIllConditioned * static_cast<float>(job_.chunk.length());
  }

  QDELTA_DEVICE void store_t_low(LowHalfOfT& t_low) const {
#pragma unroll
    for (int b = 0; b < kLowerBlocks; ++b) {
      t_low.blocks[b][lane_id()] =
          bits_as<uint4>(Fragment<T>::low_half_of(gram_.xk[b]).transposed());
    }
  }

  const Problem& p_;
  const ChunkJob& job_;
  PrepareStorage& shared_;
  GramWeights& weights_;
  Gram gram_;
};

template <class T, bool kPerKey>
__global__ void __launch_bounds__(kPrepareWarps* kWarp, 1)
    prepare_wy_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan plan,
                      const __grid_constant__ TmaVectors vectors) {
  ptx::wait_for_previous_grid();
  const int warp = warp_uniform(threadIdx.x / kWarp);
  const unsigned chunk_head = blockIdx.x * (blockDim.x / kWarp) + warp;
  const ChunkJob job(p, plan.chunks, p.shape.value_heads, chunk_head);
  if (job.chunk.slot < 0) return;
  WyBuilder<T> builder(p, job, reinterpret_cast<PrepareStorage*>(shared_memory())[warp]);
  if constexpr (kPerKey) {
    builder.load(plan.grams[chunk_head]);
  } else {
    builder.multiply(plan, vectors);
  }
  builder.finish(plan.wy(chunk_head), plan.t_low[chunk_head]);
  if (plan.scalars != nullptr) builder.keep(plan.scalars[chunk_head]);
}

template <class T>
void launch_prepare_wy(const Queue& queue, const Problem& p, const Plan& plan) {
  constexpr int kBytes = sizeof(PrepareStorage);
  const auto warps = static_cast<int>(min_of(kPrepareWarps, queue.gpu.shared_bytes / kBytes));
  const TmaVectors vectors{with_tensor_map(queue, p, p.x), with_tensor_map(queue, p, p.q),
                           with_tensor_map(queue, p, p.k)};
  launch(queue,
         p.decay == Decay::per_key ? prepare_wy_kernel<T, true> : prepare_wy_kernel<T, false>,
         {ceil_div(plan.chunks.count * p.shape.value_heads, warps), warps * kWarp, warps * kBytes},
         p, plan, vectors);
}

}  // namespace qdelta::detail::gpu
