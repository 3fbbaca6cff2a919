// One token's inputs, on their way from device memory to a warp of the token loop.
#pragma once

#include "qdelta/cuda/recurrent/register_state.cuh"

namespace qdelta::detail::gpu {

/// Four fetched elements along the last axis.
struct Bits4 {
  Bits bits[4] = {};

  Bits4() = default;
  QDELTA_DEVICE Bits4(const View& tensor, Index offset) {
#pragma unroll
    for (int i = 0; i < 4; ++i) bits[i] = fetch(tensor, offset + i * tensor.strides[3]);
  }

  [[nodiscard]] QDELTA_DEVICE float at(int i, DType type) const { return widen(bits[i], type); }
};

/// A lane's part of a vector of K: four keys out of every 128.
template <int kVectors>
struct LaneVector {
  Bits4 vectors[kVectors];

  QDELTA_DEVICE static int key(int vector) { return 4 * (kWarp * vector + lane_id()); }

  LaneVector() = default;
  QDELTA_DEVICE LaneVector(const View& tensor, Index row, Index t, int head) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (key(i) >= static_cast<int>(tensor.shape[3])) continue;
      vectors[i] = {tensor, tensor.offset(row, t, head) + key(i) * tensor.strides[3]};
    }
  }

  QDELTA_DEVICE void unpack(DType type, bool normalise, Float4* to) const {
    Float4 values[kVectors];
    float squares = 0;
#pragma unroll
    for (int e = 0; e < 4 * kVectors; ++e) {
      const float value = values[e / 4][e % 4] = vectors[e / 4].at(e % 4, type);
      squares += value * value;
    }
    const float factor = normalise ? inverse_norm(warp_sum(squares)) : 1;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const Float4& v = values[i];
      to[key(i) / 4] = {{factor * v[0], factor * v[1], factor * v[2], factor * v[3]}};
    }
  }
};

/// α = keep + change. Near 1 that is 1 + expm1(g): α itself would round the same way each time.
struct Alpha {
  float keep, change;

  QDELTA_DEVICE explicit Alpha(float g) {
    const bool slight = fabsf(g) < 0.125F;  // where five terms of the series are enough
    keep = slight ? 1 : __expf(g);
    change =
        slight ? g + g * g * (1.0F / 2 + g * (1.0F / 6 + g * (1.0F / 24 + g * (1.0F / 120)))) : 0;
  }
};

/// A token's vectors, in a warp's own shared memory.
template <int kVectors>
struct Token {
  static constexpr int kSize = kWarp * kVectors;
  Float4 q[kSize], k[kSize], x[kSize], keep[kSize], change[kSize];

  /// x = k + λq
  QDELTA_DEVICE void mix(float lambda) {
#pragma unroll
    for (int first = 0; first < kSize; first += kWarp) {
      const Float4 key = k[first + lane_id()];
      const Float4 query = q[first + lane_id()];
      x[first + lane_id()] = {{key[0] + lambda * query[0], key[1] + lambda * query[1],
                               key[2] + lambda * query[2], key[3] + lambda * query[3]}};
    }
  }

  QDELTA_DEVICE void set_decay(Alpha a) {
#pragma unroll
    for (int first = 0; first < kSize; first += kWarp) {
      keep[first + lane_id()] = {{a.keep, a.keep, a.keep, a.keep}};
      change[first + lane_id()] = {{a.change, a.change, a.change, a.change}};
    }
  }

  QDELTA_DEVICE void set_decay(const Gate& gate, const LaneVector<kVectors>& g, int head) {
#pragma unroll
    for (int e = 0; e < 4 * kVectors; ++e) {
      const int key = g.key(e / 4) + e % 4;
      const bool exists = key < gate.values.shape[3];
      const Alpha a(exists ? log_decay_of(gate, g.vectors[e / 4].bits[e % 4], head, key) : 0);
      keep[key / 4][e % 4] = a.keep;
      change[key / 4][e % 4] = a.change;
    }
  }
};

}  // namespace qdelta::detail::gpu
