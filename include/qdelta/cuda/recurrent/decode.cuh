// The token loop for the call that a serving engine makes at every step, with 16-bit vectors. It
// has few instructions: a token takes one round of loads and one of shuffles.
#pragma once

#include "qdelta/cuda/recurrent/decode_launch.cuh"
#include "qdelta/cuda/recurrent/token.cuh"

namespace qdelta::detail::gpu {

/// A lane has four columns, and four keys out of every `kSpan`. `kSide` lanes lie side by side.
///
/// `kWide` doubles the columns of a warp, and so the neighbouring bytes that it reads from a
/// K-first state. A large batch needs that: L2 limits the number of requests before DRAM limits
/// their bytes. With `kAllKeys`, K is `kMaxDecodeKeys`, which shortens the path to the first load.
template <class T, class Stored, bool kKeysContiguous, bool kPerKey, bool kWide = false,
          bool kAllKeys = false>
class Decoder {
 public:
  static constexpr int kSide = !kKeysContiguous
                                   ? (kWide ? 2 : 1) * kDecodeSideKv
                                   : (sizeof(Stored) == 2 ? kDecodeSideVk16Bits : kDecodeSideVk);
  static constexpr int kColumns = 4 * kSide;
  static constexpr int kWarps = kKeysContiguous ? kDecodeWarpsVk : kDecodeWarpsKv;
  /// It limits the registers of warps that have 16 columns. 0 leaves the choice to the compiler.
  static constexpr int kBlocksPerSm =
      kColumns == kWarpColumns ? (kPerKey ? kPerKeyDecodeSmWarps : kDecodeSmWarps) / kWarps : 0;

  QDELTA_DEVICE static int columns(const DecodeCall&) { return kColumns; }

  QDELTA_DEVICE Decoder(const DecodeCall& call, int head, int first_column)
      : c_(call),
        head_(head),
        key_head_(call.key_head(head)),
        key_(4 * (kKeysContiguous ? lane_id() % kGroups : lane_id() / kSide)),
        column_(first_column + 4 * (kKeysContiguous ? lane_id() / kGroups : lane_id() % kSide)) {}

  QDELTA_DEVICE void run(const DecodeSequence& sequence) {
    // The first token's inputs and the state are in flight together. Widening a 16-bit state waits
    // for its loads, so those come last.
    constexpr bool kStateFirst = sizeof(Stored) == sizeof(float);
    const Index ahead =
        kPrefetches ? c_.indices.initial_entry(static_cast<int>(blockIdx.z) + c_.ahead) : -1;
    TokenBits token;
    if (kStateFirst && sequence.initial >= 0) load_state(sequence.initial);
    if (sequence.begin < sequence.end) token = fetch_token(sequence.row, sequence.begin);
    if (!kStateFirst && sequence.initial >= 0) load_state(sequence.initial);
    if (ahead >= 0) prefetch_state(ahead);
    if (sequence.begin == sequence.end && sequence.final >= 0) store_state(sequence.final);
#pragma unroll 1
    for (int t = sequence.begin; t < sequence.end;) {
      const Float4 o = step(token);
      auto* out = const_cast<T*>(c_.out.vector_at<T>(sequence.row, t, head_)) + column_;
      if (key_ == 0) *reinterpret_cast<uint2*>(out) = {pack<T>(o[0], o[1]), pack<T>(o[2], o[3])};
      if (++t == sequence.committed && sequence.final >= 0) store_state(sequence.final);
      if (t < sequence.end) token = fetch_token(sequence.row, t);
    }
  }

 private:
  /// With 16-bit states, the warps that fit an SM have too few bytes in flight to fill its
  /// bandwidth.
  static constexpr bool kPrefetches = sizeof(Stored) == 2;
  static constexpr int kGroups = kWarp / kSide;
  static constexpr int kSpan = 4 * kGroups;
  static constexpr int kSubtiles = kMaxDecodeKeys / kSpan;

  [[nodiscard]] QDELTA_DEVICE bool has(int subtile) const {
    return kAllKeys || key_ + kSpan * subtile < c_.key_dim;
  }

  using StateVector = AlignedVector<Stored, 4>;

  /// Element i of the v-th vector that this lane has in memory.
  QDELTA_DEVICE float& state_element(int v, int i) {
    return kKeysContiguous ? state_[v / 4][i][v % 4] : state_[v / 4][v % 4][i];
  }
  template <class Visit>
  QDELTA_DEVICE void for_each_vector(const Pool& pool, Index slot, Visit visit) const {
    Stored* const first = pool.at<Stored, kKeysContiguous>(slot, head_, key_, column_);
#pragma unroll
    for (int v = 0; v < 4 * kSubtiles; ++v) {
      const int keys = kSpan * (v / 4);
      const int offset =
          kKeysContiguous ? keys + v % 4 * pool.stride : (keys + v % 4) * pool.stride;
      if (has(v / 4)) visit(v, *reinterpret_cast<StateVector*>(first + offset));
    }
  }

  QDELTA_DEVICE void load_state(Index slot) {
    StateVector stored[4 * kSubtiles] = {};
    for_each_vector(c_.initial, slot, [&](int v, const StateVector& from) { stored[v] = from; });
#pragma unroll
    for (int e = 0; e < 16 * kSubtiles; ++e) state_element(e / 4, e % 4) = stored[e / 4][e % 4];
  }

  QDELTA_DEVICE void prefetch_state(Index slot) const {
#pragma unroll
    for (int group = 0; group < kColumns; group += kWarpColumns) {
      c_.prefetch_state<Stored, kKeysContiguous>(slot, head_,
                                                 column_ / kColumns * kColumns + group);
    }
  }

  QDELTA_DEVICE void store_state(Index slot) {
    for_each_vector(c_.final.not_hoisted(), slot, [&](int v, StateVector& to) {
      to = StateVector::of([&](int i) { return state_element(v, i); });
    });
  }

  /// With per-key decay, each lane fetches g for four keys.
  struct TokenBits {
    uint2 q[kSubtiles], k[kSubtiles], v;
    GateBits gates;
    Bits g[4], dt_bias[4];
  };

  [[nodiscard]] QDELTA_DEVICE TokenBits fetch_token(int row, int t) const {
    TokenBits token{};
    const auto* q = reinterpret_cast<const uint2*>(c_.q.vector_at<T>(row, t, key_head_) + key_);
    const auto* k = reinterpret_cast<const uint2*>(c_.k.vector_at<T>(row, t, key_head_) + key_);
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      if (!has(subtile)) continue;
      token.q[subtile] = q[kGroups * subtile];
      token.k[subtile] = k[kGroups * subtile];
    }
    token.v = *reinterpret_cast<const uint2*>(c_.v.vector_at<T>(row, t, head_) + column_);
    token.gates = c_.fetch_gates<!kPerKey>(row, t, head_);
    if constexpr (kPerKey) {
      const int first = kAllKeys ? 4 * lane_id() : min(4 * lane_id(), c_.key_dim - 4);
      c_.g.numbers(token.g, c_.g.offset(row, t, head_) + first, 1);
      if (c_.dt_bias.data != nullptr) {
        c_.dt_bias.numbers(token.dt_bias, c_.dt_bias.offset(0, first, head_), c_.dt_bias.token);
      }
    }
    return token;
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
  QDELTA_DEVICE void decay_keys(const TokenBits& token) {
    __shared__ Float4 keep[kWarps][kWarp], change[kWarps][kWarp];
    const auto warp = static_cast<int>(threadIdx.x / kWarp);
    Float4 g, own_keep, own_change;
#pragma unroll
    for (int i = 0; i < 4; ++i) g[i] = widen(token.g[i], c_.g.dtype);
    if (__builtin_expect(c_.g_form != GateForm::plain, false)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) g[i] = c_.from_raw(g[i], token.gates.a_log, token.dt_bias[i]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Alpha alpha(g[i]);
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

  QDELTA_DEVICE Float4 step(const TokenBits& token) {
    const auto& q = token.q;
    const auto& k = token.k;
    const auto [g, beta, lambda] = c_.gates(token.gates);
    if constexpr (kPerKey) decay_keys(token);
    const Alpha alpha(kPerKey ? 0 : g);
    const Sums sums = read_state(q, k);
    const float k_norm = c_.l2norm ? inverse_norm(sums.kk) : 1;
    const float q_norm = c_.l2norm ? inverse_norm(sums.qq) : 1;
    const float decay = alpha.keep + alpha.change;
    Float4 write, o;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float predicted = c_.erases ? k_norm * sums.k[j] : 0;  // Sᵀx
      if (c_.lambda.data != nullptr) predicted += lambda * q_norm * sums.q[j];
      write[j] = k_norm * beta * (element(token.v, j) - decay * predicted);
      o[j] = c_.scale * q_norm * (decay * sums.q[j] + sums.qk * write[j]);  // S'ᵀq + (k·q) z
    }
#pragma unroll
    for (int e = 0; e < 16 * kSubtiles; ++e) {
      float& s = state_[e / 16][e / 4 % 4][e % 4];
      const float key = element(k[e / 16], e / 4 % 4);
      if constexpr (kPerKey || sizeof(Stored) == 2) {  // where rounding α does no harm
        s = fmaf(key, write[e % 4], decay * s);
      } else {
        s = fmaf(s, alpha.keep, fmaf(s, alpha.change, key * write[e % 4]));
      }
    }
    return o;
  }

  const DecodeCall& c_;
  int head_, key_head_;
  int key_, column_;
  float state_[kSubtiles][4][4] = {};
};

/// The wide kernel sums in another order, and its warps span two of the routing's column groups.
inline bool suits_wide_decode(const Gpu& gpu, const Problem& p, const Routing& routing) {
  const Shape& s = p.shape;
  const Index groups = s.sequences * s.value_heads * column_groups(s);
  return groups >= kWideDecodeGroups * gpu.multiprocessors && !p.options.batch_invariant &&
         routing.needs_token_loop == nullptr && s.value_dim % (2 * kWarpColumns) == 0;
}

template <class T>
void launch_decode(const Queue& queue, const Problem& p, const Routing& routing) {
  with_state_layout<T>(p, [&]<class Stored, bool kKeysContiguous>() {
    using PerKey = Decoder<T, Stored, kKeysContiguous, true>;
    using PerHead = Decoder<T, Stored, kKeysContiguous, false>;
    using Wide = Decoder<T, Stored, kKeysContiguous, false, !kKeysContiguous>;
    using AllKeys = Decoder<T, Stored, kKeysContiguous, true, false, sizeof(Stored) == 4>;
    if (p.decay == Decay::per_key && p.shape.key_dim == kMaxDecodeKeys) {
      launch_decoder<AllKeys>(queue, p, routing, AllKeys::kColumns);
    } else if (p.decay == Decay::per_key) {
      launch_decoder<PerKey>(queue, p, routing, PerKey::kColumns);
    } else if (suits_wide_decode(queue.gpu, p, routing)) {
      launch_decoder<Wide>(queue, p, routing, Wide::kColumns);
    } else {
      launch_decoder<PerHead>(queue, p, routing, PerHead::kColumns);
    }
  });
}

}  // namespace qdelta::detail::gpu
