// The first pass of a chunked call: a `Record` for each chunk of each head, all at once. One warp
// makes each, so nothing waits at a block's barrier and every index is a constant.
#pragma once

#include "qdelta/cuda/gram.cuh"
#include "qdelta/cuda/rows.cuh"
#include "qdelta/cuda/solve.cuh"

namespace qdelta::detail::gpu {

/// A warp's shared memory.
struct alignas(1024) Desk {
  struct Results {
    uint4 triangles[sizeof(Record::triangles) / 16];
    Diagonal diagonal;
  };
  union {
    std::byte panels[3][kPanelBytes];
    Results results;  ///< once the Gram matrices are in registers
  };
  Scalars scalars;
  ptx::Barrier loaded;
};

template <class T>
class Preparer {
 public:
  QDELTA_DEVICE Preparer(const Problem& p, const ChunkJob& job, Desk& desk)
      : p_(p), job_(job), desk_(desk), scalars_(desk.scalars) {}

  /// Without D, which is one number for each pair of tokens and is applied afterwards.
  QDELTA_DEVICE void multiply(const Plan& plan, const MappedVectors& from) {
    const Vectors<T> in{{desk_.panels[p_.x ? 2 : 0]}, {desk_.panels[1]}, {desk_.panels[0]}};
    const Heads heads(p_, job_.head, plan.reader);
    if (lane_id() == 0) desk_.loaded.init(Mover<kWarp>::kThreads);
    ptx::publish_to_copy_engine();
    request(in, from, heads, 0);
    scalars_.load_gates(p_, job_.chunk, job_.head);
    __syncwarp();
    gram_ = {};
#pragma unroll 1
    for (int panel = 0; panel < plan.key_panels; ++panel) {
      desk_.loaded.wait(panel % 2);
      if (p_.l2norm) add_squares(in.q, scalars_.q_norm);
      if (p_.l2norm && p_.x) add_squares(in.k, scalars_.k_norm);
      gram_.add_panel(in);
      if (panel + 1 < plan.key_panels) request(in, from, heads, panel + 1);
    }
    if (!p_.l2norm || p_.x) return;
#pragma unroll
    for (int b = 0; b < 4; ++b) gram_.xk[lower(b, b)].put_diagonal(scalars_.k_norm + 16 * b);
  }

  QDELTA_DEVICE void load(const StoredGram& from) {
    scalars_.load_gates(p_, job_.chunk, job_.head);
    __syncwarp();
    gram_.load(from, scalars_);
  }

  QDELTA_DEVICE void finish(Record& record, Refinement& refinement) {
    __syncwarp();
    scalars_.finish(p_, record);
    __syncwarp();
    for_each_lower([&](int i, int j) { weigh(i, j); });
    substitute(gram_.xk, desk_.results.diagonal);
    const bool refined = store_t();
    if (refined) store_refinement(refinement);
    if (lane_id() == 0) record.refined = refined;
    __syncwarp();
#pragma unroll
    for (unsigned i = 0; i < sizeof(Record::triangles) / 16; i += kWarp) {
      reinterpret_cast<uint4*>(record.triangles)[i + lane_id()] =
          desk_.results.triangles[i + lane_id()];
    }
  }

  QDELTA_DEVICE void keep(Factors& factors) const {
    const auto* from = reinterpret_cast<const uint4*>(static_cast<const Factors*>(&scalars_));
    for (unsigned i = lane_id(); i < sizeof(Factors) / 16; i += kWarp) {
      reinterpret_cast<uint4*>(&factors)[i] = from[i];
    }
  }

 private:
  QDELTA_DEVICE void request(const Vectors<T>& to, const MappedVectors& from, const Heads& heads,
                             int panel) const {
    __syncwarp();
    if (lane_id() >= Mover<kWarp>::kThreads) return;
    const Mover<kWarp> mover{p_, desk_.loaded};
    mover.load(to.k, from.k, {job_.chunk, heads.key, kPanel * panel, 1});
    mover.load(to.q, from.q, {job_.chunk, heads.query, kPanel * panel, 1});
    if (p_.x) mover.load(to.x, from.x, {job_.chunk, heads.x, kPanel * panel, 1});
    mover.announce((p_.x ? 3 : 2) * kPanelBytes);
  }

  [[nodiscard]] QDELTA_DEVICE Tile<T> triangles() const {
    return {reinterpret_cast<std::byte*>(desk_.results.triangles)};
  }

  QDELTA_DEVICE void store(Triangle which, int i, int j, const Fragment<T>& block) const {
    triangles().store(row_in_record(which, i), column_in_record(which, i, j), block);
  }

  /// One block of P = scale · β_j q_iᵀ D_ij k_j, and of −A in place of X Kᵀ. The
  /// substitution reads nothing on or above the diagonal, so only P needs a mask.
  QDELTA_DEVICE void weigh(int i, int j) {
    const Scalars& s = scalars_;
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
      triangles().store_transposed(row_in_record(Triangle::t, i),
                                   column_in_record(Triangle::t, i, j), Fragment<T>(t));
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

  QDELTA_DEVICE void store_refinement(Refinement& refinement) const {
#pragma unroll
    for (int b = 0; b < kLowerBlocks; ++b) {
      refinement.blocks[b][lane_id()] =
          bits_as<uint4>(Fragment<T>::rest_of(gram_.xk[b]).transposed());
    }
  }

  const Problem& p_;
  const ChunkJob& job_;
  Desk& desk_;
  Scalars& scalars_;
  Gram gram_;
};

template <class T, bool kPerKey>
__global__ void __launch_bounds__(kPrepareWarps* kWarp, 1)
    prepare_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan plan,
                   const __grid_constant__ MappedVectors vectors) {
  ptx::follow_previous_kernel();
  const int warp = warp_uniform(threadIdx.x / kWarp);
  const unsigned record = blockIdx.x * (blockDim.x / kWarp) + warp;
  const ChunkJob job(p, plan.chunks, p.shape.value_heads, record);
  if (job.chunk.slot < 0) return;
  Preparer<T> preparer(p, job, reinterpret_cast<Desk*>(shared_memory())[warp]);
  if constexpr (kPerKey) {
    preparer.load(plan.grams[record]);
  } else {
    preparer.multiply(plan, vectors);
  }
  preparer.finish(plan.record(record), plan.refinements[record]);
  if (plan.factors != nullptr) preparer.keep(plan.factors[record]);
}

template <class T>
void launch_prepare(const Queue& queue, const Problem& p, const Plan& plan) {
  constexpr int kBytes = sizeof(Desk);
  const auto warps = static_cast<int>(min_of(kPrepareWarps, queue.gpu.shared_bytes / kBytes));
  const MappedVectors vectors{mapped(queue, p, p.x), mapped(queue, p, p.q), mapped(queue, p, p.k)};
  launch(queue, p.decay == Decay::per_key ? prepare_kernel<T, true> : prepare_kernel<T, false>,
         {ceil_div(plan.chunks.count * p.shape.value_heads, warps), warps * kWarp, warps * kBytes},
         p, plan, vectors);
}

}  // namespace qdelta::detail::gpu
