// The token loop for the call that a serving engine makes at every step, with 16-bit vectors. It
// has few instructions: a token takes one round of loads and one of shuffles.
#pragma once

#include "qdelta/cuda/recurrent/decode_launch.cuh"
#include "qdelta/cuda/recurrent/token.cuh"

namespace qdelta::detail::gpu {

/// A lane has four columns, and four keys out of every `kSpan`. `kSide` lanes lie side by side.
template <class T, bool kKeysContiguous, bool kPerKey>
class Decoder {
 public:
  static constexpr int kSide = kKeysContiguous ? kDecodeSideVk : kDecodeSideKv;
  static constexpr int kColumns = 4 * kSide;
  static constexpr int kWarps = kKeysContiguous ? kDecodeWarpsVk : kDecodeWarpsKv;
  static constexpr int kBlocksPerSm = (kKeysContiguous ? 24 : 16) / kWarps;

  QDELTA_DEVICE Decoder(const DecodeCall& call, int head, int first_column)
      : c_(call),
        head_(head),
        key_head_(call.key_head(head)),
        key_(4 * (kKeysContiguous ? lane_id() % kGroups : lane_id() / kSide)),
        column_(first_column + 4 * (kKeysContiguous ? lane_id() / kGroups : lane_id() % kSide)) {}

  QDELTA_DEVICE void run(const DecodeSequence& sequence) {
    if (sequence.initial >= 0) load_state(sequence.initial);
#pragma unroll 1
    for (int t = sequence.begin;; ++t) {
      if (t == sequence.committed && sequence.final >= 0) store_state(sequence.final);
      if (t == sequence.end) return;
      const Float4 o = step(sequence.row, t);
      if (key_ != 0) continue;
      auto* out = const_cast<T*>(c_.out.vector_at<T>(sequence.row, t, head_)) + column_;
      *reinterpret_cast<uint2*>(out) = {pack<T>(o[0], o[1]), pack<T>(o[2], o[3])};
    }
  }

 private:
  static constexpr int kGroups = kWarp / kSide;
  static constexpr int kSpan = 4 * kGroups;
  static constexpr int kSubtiles = kMaxDecodeKeys / kSpan;

  [[nodiscard]] QDELTA_DEVICE bool has(int subtile) const {
    return key_ + kSpan * subtile < c_.key_dim;
  }

  /// Calls `visit(four elements in memory, the four in registers)`.
  template <class Element, class Vector, class Visit>
  QDELTA_DEVICE void for_each_vector(const Pool& pool, Index slot, Visit visit) {
    Element* const first = pool.at<Element, kKeysContiguous>(slot, head_, key_, column_);
#pragma unroll
    for (int e = 0; e < 4 * kSubtiles; ++e) {
      if (!has(e / 4)) continue;
      auto& s = state_[e / 4];
      const int i = e % 4;
      if constexpr (kKeysContiguous) {
        visit(reinterpret_cast<Vector*>(first + i * pool.stride)[kGroups * (e / 4)], s[0][i],
              s[1][i], s[2][i], s[3][i]);
      } else {
        visit(*reinterpret_cast<Vector*>(first + (kSpan * (e / 4) + i) * pool.stride), s[i][0],
              s[i][1], s[i][2], s[i][3]);
      }
    }
  }

  QDELTA_DEVICE void load_state(Index slot) {
    if (c_.initial.dtype == DType::f32) {
      for_each_vector<float, float4>(c_.initial, slot,
                                     [](float4 v, float& a, float& b, float& c, float& d) {
                                       a = v.x, b = v.y, c = v.z, d = v.w;
                                     });
      return;
    }
    // Converting waits for a load, so the bits stay as they are until all loads are in flight.
    for_each_vector<T, uint2>(c_.initial, slot, [](uint2 v, float& a, float& b, float&, float&) {
      a = __uint_as_float(v.x), b = __uint_as_float(v.y);
    });
    for_each_vector<T, uint2>(c_.initial, slot, [](uint2&, float& a, float& b, float& c, float& d) {
      const uint2 v{__float_as_uint(a), __float_as_uint(b)};
      a = element(v, 0), b = element(v, 1), c = element(v, 2), d = element(v, 3);
    });
  }

  QDELTA_DEVICE void store_state(Index slot) {
    if (c_.final.dtype == DType::f32) {
      for_each_vector<float, float4>(c_.final.not_hoisted(), slot,
                                     [](float4& to, auto... v) { to = {v...}; });
      return;
    }
    for_each_vector<T, uint2>(c_.final.not_hoisted(), slot,
                              [](uint2& to, float a, float b, float c, float d) {
                                to = {pack<T>(a, b), pack<T>(c, d)};
                              });
  }

  QDELTA_DEVICE static float element(const uint2& vector, int i) {
    return unpack<T>(i < 2 ? vector.x : vector.y, i % 2);
  }

  /// Over all keys: Sᵀk, Sᵀq, and the inner products of the raw q and k.
  struct Sums {
    float k[4], q[4], kk, qq, qk;

    QDELTA_DEVICE void add_across_lanes() {
#pragma unroll
      for (int step = 1; step < kGroups; step *= 2) {
        const auto add = [&](float& sum) {
          sum += __shfl_xor_sync(kAllLanes, sum, kKeysContiguous ? step : step * kSide);
        };
#pragma unroll
        for (int j = 0; j < 4; ++j) add(k[j]), add(q[j]);
        add(kk), add(qq), add(qk);
      }
    }
  };

  QDELTA_DEVICE Sums read_state(const uint2 (&q)[kSubtiles], const uint2 (&k)[kSubtiles]) const {
    Sums sums{};
#pragma unroll
    for (int e = 0; e < 4 * kSubtiles; ++e) {
      const float query = element(q[e / 4], e % 4);
      const float key = element(k[e / 4], e % 4);
      sums.kk += key * key, sums.qq += query * query, sums.qk += query * key;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums.k[j] += key * state_[e / 4][e % 4][j];
        sums.q[j] += query * state_[e / 4][e % 4][j];
      }
    }
    sums.add_across_lanes();
    return sums;
  }

  /// S ← Diag(α) S. Each lane finds α for four keys, and they meet in shared memory.
  QDELTA_DEVICE void decay_keys(int row, int t) {
    __shared__ Float4 keep[kWarps][kWarp], change[kWarps][kWarp];
    const auto warp = static_cast<int>(threadIdx.x / kWarp);
    const int first = min(4 * lane_id(), c_.key_dim - 4);
    const Bits a_log = c_.a_log.number(0, 0, head_);
    Bits stored[4], dt_bias[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      stored[i] = fetch(c_.g.data, c_.g.dtype, c_.g.offset(row, t, head_) + first + i);
      dt_bias[i] = c_.dt_bias.number(0, first + i, head_);
    }
    Float4 own_keep, own_change;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Alpha alpha(c_.log_decay(stored[i], a_log, dt_bias[i]));
      own_keep[i] = alpha.keep, own_change[i] = alpha.change;
    }
    __syncwarp();
    keep[warp][lane_id()] = own_keep;
    change[warp][lane_id()] = own_change;
    __syncwarp();
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const Float4 a = keep[warp][key_ / 4 + kGroups * subtile];
      const Float4 b = change[warp][key_ / 4 + kGroups * subtile];
#pragma unroll
      for (int e = 0; e < 16; ++e) {
        float& s = state_[subtile][e / 4][e % 4];
        s = fmaf(s, b[e / 4], s * a[e / 4]);
      }
    }
  }

  QDELTA_DEVICE Float4 step(int row, int t) {
    uint2 q[kSubtiles] = {}, k[kSubtiles] = {};
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      if (!has(subtile)) continue;
      q[subtile] = reinterpret_cast<const uint2*>(c_.q.vector_at<T>(row, t, key_head_) +
                                                  key_)[kGroups * subtile];
      k[subtile] = reinterpret_cast<const uint2*>(c_.k.vector_at<T>(row, t, key_head_) +
                                                  key_)[kGroups * subtile];
    }
    const uint2 v = *reinterpret_cast<const uint2*>(c_.v.vector_at<T>(row, t, head_) + column_);
    const auto [g, beta, lambda] = c_.gates<!kPerKey>(row, t, head_);
    if constexpr (kPerKey) decay_keys(row, t);
    const Alpha alpha(g);
    const Sums sums = read_state(q, k);
    const float k_norm = c_.l2norm ? inverse_norm(sums.kk) : 1;
    const float q_norm = c_.l2norm ? inverse_norm(sums.qq) : 1;
    const float decay = alpha.keep + alpha.change;
    Float4 write, o;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float predicted = c_.erases ? k_norm * sums.k[j] : 0;  // Sᵀx
      if (c_.lambda.data != nullptr) predicted += lambda * q_norm * sums.q[j];
      write[j] = k_norm * beta * (element(v, j) - decay * predicted);
      o[j] = c_.scale * q_norm * (decay * sums.q[j] + sums.qk * write[j]);  // S'ᵀq + (k·q) z
    }
#pragma unroll
    for (int e = 0; e < 16 * kSubtiles; ++e) {
      float& s = state_[e / 16][e / 4 % 4][e % 4];
      const float key = element(k[e / 16], e / 4 % 4);
      s = kPerKey ? fmaf(key, write[e % 4], s)
                  : fmaf(s, alpha.keep, fmaf(s, alpha.change, key * write[e % 4]));
    }
    return o;
  }

  const DecodeCall& c_;
  int head_, key_head_;
  int key_, column_;
  float state_[kSubtiles][4][4] = {};
};

template <class T>
void launch_decode(const Queue& queue, const Problem& p, const Routing& routing) {
  constexpr decltype(&launch_decode<T>) kLaunches[2][2] = {
      {launch_decoder<Decoder<T, false, false>>, launch_decoder<Decoder<T, false, true>>},
      {launch_decoder<Decoder<T, true, false>>, launch_decoder<Decoder<T, true, true>>}};
  kLaunches[keys_are_contiguous(p)][p.decay == Decay::per_key](queue, p, routing);
}

}  // namespace qdelta::detail::gpu
