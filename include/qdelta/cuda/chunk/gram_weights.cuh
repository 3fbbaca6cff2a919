// Reads the gates of a chunk, and turns them and the norms into weights.
#pragma once

#include <numbers>

#include "qdelta/cuda/chunk/wy_factors.cuh"
#include "qdelta/cuda/common/gates.cuh"

namespace qdelta::detail::gpu {

/// In one warp's shared memory. Each lane computes two tokens.
struct GramWeights : ChunkScalars {
  /// What row i of a Gram matrix is multiplied by: for −A from X Kᵀ and Q Kᵀ, and for P.
  float from_x[kChunk], from_q[kChunk], to_out[kChunk];
  float to_write[kChunk];  ///< and column j, for both

  /// Tokens past the end neither decay nor write. Until `finish`, the norms are sums of squares.
  QDELTA_DEVICE void load_gates(const Problem& p, const Sequence& chunk, int head) {
    constexpr float kVanishes = -128;  // exp underflows well before this
    const bool per_head = p.decay == Decay::per_head;
    Bits bits[2][3];
    double g[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Index t = min_of(chunk.begin + 2 * lane_id() + i, chunk.end - 1);
      bits[i][0] = per_head ? fetch_gate(p.log_decay, chunk.row, t, head) : 0;
      bits[i][1] = fetch_gate(p.beta, chunk.row, t, head);
      bits[i][2] = fetch_gate(p.lambda, chunk.row, t, head);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_id() + i;
      const bool exists = token < chunk.length();
      const float value = per_head && exists ? log_decay_of(p.log_decay, bits[i][0], head) : 0;
      g[i] = std::numbers::log2e * (value < kVanishes ? kVanishes : value);
      beta[token] = exists ? head_gate_of(p.beta, bits[i][1], 1) : 0;
      lambda[token] = head_gate_of(p.lambda, bits[i][2], 0);
      q_norm[token] = k_norm[token] = 0;
    }
    double sum = g[0] + g[1];
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      const double before = __shfl_up_sync(kAllLanes, sum, step);
      if (lane_id() >= step) sum += before;
    }
    set_log_gamma(2 * lane_id(), sum - g[1]);
    set_log_gamma(2 * lane_id() + 1, sum);
  }

  /// Once the squares are summed: the factors of the rows, and the weights in `WyFactors`.
  QDELTA_DEVICE void finish(const Problem& p, WyFactors& wy) {
    constexpr int kLast = kChunk - 1;
#pragma unroll
    for (int first = 0; first < kChunk; first += kWarp) {
      const int i = first + lane_id();
      const float q = p.l2norm ? inverse_norm(q_norm[i]) : 1;
      const float k = p.l2norm ? inverse_norm(k_norm[i]) : 1;
      // The rule's x is x_factor · (raw k, or the given x) + q_factor · (raw q).
      const float x_factor = p.x_kind == XKind::none ? 0 : (p.x_kind == XKind::given ? 1 : k);
      const float q_factor = lambda[i] * q;
      q_norm[i] = q;
      k_norm[i] = k;
      from_x[i] = -x_factor;
      from_q[i] = -q_factor;
      to_out[i] = static_cast<float>(p.scale) * q;
      to_write[i] = beta[i] * k;
      const float from_start = gamma(i);
      wy.x_weight[i] = from_start * x_factor;
      wy.q_weight[i] = from_start * q_factor;
      wy.out_weight[i] = from_start * to_out[i];
      wy.write_weight[i] = to_write[i] * decay(kLast, i);
    }
    if (p.decay == Decay::per_key) return;
    const float whole = gamma(kLast);
    const auto keys = static_cast<int>(round_up(p.shape.key_dim, kPanel));
#pragma unroll 1
    for (int key = lane_id(); key < keys; key += kWarp) wy.gamma[key] = whole;
  }

 private:
  QDELTA_DEVICE void set_log_gamma(int token, double value) {
    const auto rounded = static_cast<float>(value);
    high[token] = rounded;
    low[token] = static_cast<float>(value - rounded);
  }
};

}  // namespace qdelta::detail::gpu
