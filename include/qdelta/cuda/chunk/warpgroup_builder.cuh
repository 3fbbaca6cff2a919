// A warpgroup turns the Gram matrices of a chunk of 64 tokens into its WY factors. Each warp weighs
// a row of blocks, and then finds a column of blocks of T.
#pragma once

#include "qdelta/cuda/chunk/gram_weights.cuh"
#include "qdelta/cuda/chunk/plan.cuh"
#include "qdelta/cuda/chunk/triangular_inverse.cuh"
#include "qdelta/cuda/tile/tile_loader.cuh"

namespace qdelta::detail::gpu {

/// It lies at the start of shared memory, in the place of the vectors.
struct BuilderStorage {
  static constexpr int kSide = WyFactors::kSide;

  uint4 triangles[sizeof(WyFactors::triangles) / 16];
  Diagonal<kSide> diagonal;
  /// The blocks of −A below the diagonal, as each lane holds them.
  AlignedVector<float, 4> below[lower(kSide - 1, 0)][2][kWarp];
  float squares[kSide];  ///< of each column of blocks of T
};

/// The row of blocks that a warp takes. The rows differ in length, so they go round the schedulers.
QDELTA_DEVICE int own_block_row() { return warp_uniform((threadIdx.x / kWarp + blockIdx.x) % 4); }

/// For a block of one warpgroup. The decay is already in the Gram matrices.
template <class T>
class WarpgroupBuilder {
 public:
  /// The weights are finished, and the vectors no longer needed.
  QDELTA_DEVICE WarpgroupBuilder(const Problem& p, const GramWeights<kChunk>& weights, int row)
      : erases_(p.x_kind != XKind::none), weights_(weights), row_(row) {}

  /// Takes block j of this warp's rows of X Kᵀ and Q Kᵀ. That on the diagonal comes first, and then
  /// a barrier, so the warp that has no other can invert them all in the meantime.
  QDELTA_DEVICE void add_block(int j, const Block& xk, const Block& qk) const {
    const GramWeights<kChunk>& s = weights_;
    const auto rows = [&](const float* numbers) { return Block::by_row(numbers + 16 * row_); };
    const auto within = [&](int e, int least) {
      return j < row_ || Block::row(e) - Block::column(e) >= least;
    };
    const Block weight = Block::by_column(s.to_write + 16 * j);
    const Block minus_a = weight * (rows(s.from_x) * xk + rows(s.from_q) * qk);
    if (!erases_) {  // T = I. A product that overflowed still reaches it, and so the state.
      store(Triangle::t, row_, j,
            Block::of([&](int e) { return within(e, 1) ? minus_a[e] : float(within(e, 0)); }));
    } else if (j == row_) {
      shared().diagonal.store(row_, minus_a);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        below(row_, j, half) =
            AlignedVector<float, 4>::of([&](int e) { return minus_a[4 * half + e]; });
      }
    }
    const Block p = weight * rows(s.to_out) * qk;
    store(Triangle::p, row_, j, Block::of([&](int e) { return within(e, 0) ? p[e] : 0.0F; }));
  }

  QDELTA_DEVICE void finish(const Plan& plan, unsigned chunk_head, int length) const {
    if (row_ % 2 == 0)
      store(Triangle::t, row_, row_ + 1, {}), store(Triangle::p, row_, row_ + 1, {});
    if (erases_ && row_ == 0) shared().diagonal.invert();
    __syncthreads();
    const bool has_t_low = erases_ && store_column(plan.t_low[chunk_head], length);
    WyFactors& wy = plan.wy(chunk_head);
    if (threadIdx.x == 0) wy.has_t_low = has_t_low;
    if (!runs_tile_loader<kWarpgroup>()) return;
    using Loader = TileLoader<kWarpgroup>;
    Loader::store(shared().triangles, wy.triangles, sizeof(wy.triangles));
    if (plan.scalars != nullptr)
      Loader::store(&weights_, plan.scalars + chunk_head, sizeof(ChunkScalars));
    Loader::wait_for_stores();
  }

 private:
  static constexpr int kSide = WyFactors::kSide;

  QDELTA_DEVICE static BuilderStorage& shared() {
    return *reinterpret_cast<BuilderStorage*>(shared_memory());
  }
  QDELTA_DEVICE static Tile<T> triangles() { return {shared_memory()}; }
  QDELTA_DEVICE static AlignedVector<float, 4>& below(int i, int j, int half) {
    return shared().below[lower(i - 1, j)][half][lane_id()];
  }
  QDELTA_DEVICE static void store(Triangle which, int i, int j, const Block& block) {
    triangles().store(triangle_row(which, i), triangle_column(which, i, j), Fragment<T>(block));
  }

  /// The transposes of T_ij = T_ii Σ_{j≤m<i} (−A_im) T_mj, for i = j + d. Those past the last are
  /// zero.
  QDELTA_DEVICE static void substitute(int j, Block (&t)[kSide]) {
    t[0] = shared().diagonal.load_transposed(j);
#pragma unroll
    for (int d = 1; d < kSide; ++d) {
      t[d] = {};
      if (j + d >= kSide) continue;
      Block sum{};
#pragma unroll
      for (int m = 0; m < d; ++m) {
        const AlignedVector<float, 4> halves[] = {below(j + d, j + m, 0), below(j + d, j + m, 1)};
        multiply_add(sum, Tf32Split(t[m]),
                     Tf32Split(Block::of([&](int e) { return halves[e / 4][e % 4]; })));
      }
      multiply_add(t[d], Tf32Split(sum), Tf32Split(shared().diagonal.load(j + d)));
    }
  }

  /// Returns whether T is so large that the error of rounding it would be amplified, as it is with
  /// repeated keys. Its low half is then stored too.
  QDELTA_DEVICE bool store_column(LowHalfOfT& t_low, int length) const {
    const int j = (row_ + 3) % kSide;
    Block t[kSide];
    substitute(j, t);
    float squares[2] = {};
#pragma unroll
    for (int d = 0; d < kSide; ++d) {
      if (j + d >= kSide) break;
      triangles().store_transposed(triangle_row(Triangle::t, j + d),
                                   triangle_column(Triangle::t, j + d, j), Fragment<T>(t[d]));
#pragma unroll
      for (int e = 0; e < 8; ++e) squares[e % 2] += t[d][e] * t[d][e];
    }
    const float own = warp_sum(squares[0] + squares[1]);
    if (lane_id() == 0) shared().squares[j] = own;
    __syncthreads();
    float off_diagonal = -kChunk;
#pragma unroll
    for (const float part : shared().squares) off_diagonal += part;
    const bool large = off_diagonal > kIllConditioned * static_cast<float>(length);
#pragma unroll
    for (int d = 0; d < kSide; ++d) {
      if (!large || j + d >= kSide) break;
      t_low.blocks[lower(j + d, j)][lane_id()] =
          bits_as<uint4>(Fragment<T>::low_half_of(t[d]).transposed());
    }
    return large;
  }

  bool erases_;
  const GramWeights<kChunk>& weights_;
  int row_;
};

}  // namespace qdelta::detail::gpu
