// The gradients of a chunk's gates, from each warp's partial sums. That of g_t is the sum of all
// terms whose decay spans token t. Nothing is subtracted, so it is precise at any g.
#pragma once

#include "qdelta/cuda/backward/reduce_heads.cuh"
#include "qdelta/cuda/chunk/plan.cuh"

namespace qdelta::detail::gpu {

/// For each t, Σ terms_ij over j < t ≤ i, where the terms' corner is (row, column). A product with
/// ones sums over j. bf16 has the range of f32, and two of them have enough precision.
QDELTA_DEVICE void sum_spanning(const Block (&terms)[2], int row, int column, float* sums) {
  using Half = Fragment<__nv_bfloat16>;
  const Half halves[2][2] = {{Half(terms[0]), Half::low_half_of(terms[0])},
                             {Half(terms[1]), Half::low_half_of(terms[1])}};
#pragma unroll
  for (int t = 0; t < kChunk; t += 16) {
    Block before{};  // t by i
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      if (t < column + 16 * b || t > row) continue;
      const bool all = t > column + 16 * b;
      const Half ones(
          Block::of([&](int e) { return all || Block::column(e) < Block::row(e) ? 1.0F : 0.0F; }));
      for (const Half& half : halves[b]) multiply_add(before, ones, half);
    }
    Block::of([&](int e) {
      return t < row || Block::column(e) >= Block::row(e) ? before[e] : 0.0F;
    }).put_row_sums(sums + t);
  }
}

/// The terms of dg, in shared memory. The first index of each array is the warp or warpgroup that
/// wrote it.
template <int kStartParts>
struct DecayTerms {
  float from_start[kStartParts][kChunk];  ///< terms with γ_i, which span all t ≤ i
  float to_end[2][kChunk];    ///< terms with D_Cj, which span all t > j; still without β_j
  float whole[8];             ///< Σ G ⊙ S, which γ_C makes span all
  float spanning[8][kChunk];  ///< terms with D_ij, already summed for each t

  /// By one warp, with two tokens to a lane.
  [[nodiscard]] QDELTA_DEVICE float2 d_g(const ChunkScalars& scalars) const {
    const int first = 2 * lane_id();
    const float starts[] = {total(from_start, first), total(from_start, first + 1)};
    const float writes[] = {scalars.beta[first] * total(to_end, first),
                            scalars.beta[first + 1] * total(to_end, first + 1)};
    float all = 0;
    for (const float part : whole) all += part;
    const float outer = scalars.gamma(kChunk - 1) * all + starts[1] +
                        sum_of_lanes<true>(starts[0] + starts[1]) +
                        sum_of_lanes<false>(writes[0] + writes[1]);
    return {outer + starts[0] + total(spanning, first),
            outer + writes[0] + total(spanning, first + 1)};
  }

 protected:
  template <int kParts>
  QDELTA_DEVICE static float total(const float (&parts)[kParts][kChunk], int token) {
    float sum = 0;
#pragma unroll
    for (const auto& part : parts) sum += part[token];
    return sum;
  }

  /// Over the lanes after this one, or before it.
  template <bool kAfter>
  QDELTA_DEVICE static float sum_of_lanes(float value) {
    const auto from = [](float own, int step) {
      const int lane = lane_id() + (kAfter ? step : -step);
      const float other = __shfl_sync(kAllLanes, own, lane);
      return lane >= 0 && lane < kWarp ? other : 0.0F;
    };
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) value += from(value, step);
    return from(value, 1);
  }
};

/// The same for all gates, and for the norms.
struct GatePartialSums : DecayTerms<2> {
  float d_beta[4][kChunk];  ///< from pairs of tokens
  float d_lambda[2][kChunk];
  float radial_q[2][kChunk], radial_k[2][kChunk];  ///< q·dq and k·dk

  /// By one warp. The first token's gradients go to offset `at`.
  QDELTA_DEVICE void write_gradients(const ChunkScalars& scalars, const GatePartials& to, Index at,
                                     int tokens) const {
    const float2 of_decay = d_g(scalars);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int t = 2 * lane_id() + i;
      if (t >= tokens) continue;
      to.put(at + to.offset(0, t), {i == 0 ? of_decay.x : of_decay.y,
                                    total(to_end, t) + total(d_beta, t), total(d_lambda, t)});
    }
  }
};

}  // namespace qdelta::detail::gpu
