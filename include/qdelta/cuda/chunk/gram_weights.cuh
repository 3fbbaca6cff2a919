// Reads the gates of a chunk, and turns them and the norms into weights.
#pragma once

#include <numbers>

#include "qdelta/cuda/chunk/wy_factors.cuh"
#include "qdelta/cuda/common/gates.cuh"

namespace qdelta::detail::gpu {

/// The gates of a lane's tokens, fetched and not yet converted.
template <int kTokens>
struct FetchedGates {
  static constexpr int kPerLane = kTokens / kWarp;
  Bits g[kPerLane], beta[kPerLane], lambda[kPerLane];

  QDELTA_DEVICE FetchedGates(const Problem& p, const Sequence& chunk, int head) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const Index t = min_of(chunk.begin + kPerLane * lane_id() + i, chunk.end - 1);
      g[i] = p.decay == Decay::per_head ? fetch_gate(p.log_decay, chunk.row, t, head) : 0;
      beta[i] = fetch_gate(p.beta, chunk.row, t, head);
      lambda[i] = fetch_gate(p.lambda, chunk.row, t, head);
    }
  }
};

/// In one warp's shared memory. Until `finish`, the norms are sums of squares.
template <int kTokens>
struct GramWeights : BasicChunkScalars<kTokens> {
  using Scalars = BasicChunkScalars<kTokens>;
  using Scalars::beta, Scalars::lambda, Scalars::q_norm, Scalars::k_norm;

  /// What row i of a Gram matrix is multiplied by: for −A from X Kᵀ and Q Kᵀ, and for P.
  float from_x[kTokens], from_q[kTokens], to_out[kTokens];
  float to_write[kTokens];  ///< and column j, for both

  QDELTA_DEVICE void clear_norms() {
#pragma unroll
    for (int first = 0; first < kTokens; first += kWarp) {
      q_norm[first + lane_id()] = k_norm[first + lane_id()] = 0;
    }
    __syncwarp();
  }

  /// Tokens past the chunk's `length` neither decay nor write.
  template <bool kPerKey = false>
  QDELTA_DEVICE void set_gates(const Problem& p, const FetchedGates<kTokens>& gates, int length,
                               int head) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int token = kPerLane * lane_id() + i;
      beta[token] = token < length ? head_gate_of(p.beta, gates.beta[i], 1) : 0;
      lambda[token] = head_gate_of(p.lambda, gates.lambda[i], 0);
    }
    if (!kPerKey) sum_decays(p, gates, length, head);
  }

  /// Once the squares are summed: the factors of the rows, and the weights in `WyFactors`.
  template <bool kPerKey, class Wy>
  QDELTA_DEVICE void finish(const Problem& p, Wy& wy) {
    constexpr int kLast = kTokens - 1;
#pragma unroll
    for (int first = 0; first < kTokens; first += kWarp) {
      const int i = first + lane_id();
      const float q = p.l2norm ? inverse_norm(q_norm[i]) : 1;
      const float k = p.l2norm ? inverse_norm(k_norm[i]) : 1;
      // The rule's x is x_factor · (raw k, or the given x) + q_factor · (raw q).
      const float x_factor = p.x_kind == XKind::none ? 0 : (p.x_kind == XKind::given ? 1 : k);
      const float q_factor = lambda[i] * q;
      const float out_factor = static_cast<float>(p.scale) * q;
      const float write_factor = beta[i] * k;
      const float from_start = kPerKey ? 1 : this->gamma(i);
      const float to_end = kPerKey ? 1 : this->decay(kLast, i);
      q_norm[i] = q;
      k_norm[i] = k;
      from_x[i] = -x_factor;
      from_q[i] = -q_factor;
      to_out[i] = out_factor;
      to_write[i] = write_factor;
      wy.x_weight[i] = from_start * x_factor;
      wy.q_weight[i] = from_start * q_factor;
      wy.out_weight[i] = from_start * out_factor;
      wy.write_weight[i] = write_factor * to_end;
    }
    if (kPerKey) return;
    const float whole = this->gamma(kLast);
    if constexpr (Wy::kOneGamma) {
      if (lane_id() == 0) wy.gamma[0] = whole;
    } else {
      const auto keys = static_cast<int>(round_up(p.shape.key_dim, kPanel));
#pragma unroll 1
      for (int key = 0; key < keys; key += kWarp) wy.gamma[key + lane_id()] = whole;
    }
  }

 private:
  static constexpr int kPerLane = FetchedGates<kTokens>::kPerLane;

  QDELTA_DEVICE void sum_decays(const Problem& p, const FetchedGates<kTokens>& gates, int length,
                                int head) {
    constexpr float kVanishes = -128;  // exp underflows well before this
    float2 g[kPerLane], sum{};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      float value = 0;
      if (p.decay == Decay::per_head) {
        value = widen(gates.g[i], p.log_decay.values.dtype);
        if (p.log_decay.form != GateForm::plain) value = raw_log_decay(p.log_decay, value, head, 0);
      }
      if (kPerLane * lane_id() + i >= length) value = 0;
      value = std::numbers::log2e_v<float> * (value < kVanishes ? kVanishes : value);
      const float high = rintf(value * 0x1p10F) * 0x1p-10F;  // sums of these are exact
      g[i] = {high, value - high};
      sum = {sum.x + g[i].x, sum.y + g[i].y};
    }
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      const float high = __shfl_up_sync(kAllLanes, sum.x, step);
      const float low = __shfl_up_sync(kAllLanes, sum.y, step);
      if (lane_id() >= step) sum = {sum.x + high, sum.y + low};
    }
#pragma unroll
    for (int i = kPerLane - 1; i >= 0; --i) {
      this->high[kPerLane * lane_id() + i] = sum.x;
      this->low[kPerLane * lane_id() + i] = sum.y;
      sum = {sum.x - g[i].x, sum.y - g[i].y};
    }
  }
};

}  // namespace qdelta::detail::gpu
