// The token loop for the call that a serving engine makes at every step: 16-bit vectors, f32 states
// and at most one decay for each head. A small batch takes as long as one warp needs to get through
// the code, so this has few instructions: the host works out what it can, and a token takes one
// round of loads and one of shuffles.
#pragma once

#include "qdelta/cuda/arch/launch.cuh"
#include "qdelta/cuda/recurrent/decode_call.cuh"
#include "qdelta/cuda/recurrent/token.cuh"

namespace qdelta::detail::gpu {

/// A lane has four columns, and four keys out of every `kSpan`. `kSide` lanes lie side by side.
template <class T, bool kKeysContiguous>
class Decoder {
 public:
  static constexpr int kSide = kKeysContiguous ? kDecodeSideVk : kDecodeSideKv;
  static constexpr int kColumns = 4 * kSide;
  static constexpr int kWarps = kKeysContiguous ? kDecodeWarpsVk : kDecodeWarpsKv;

  QDELTA_DEVICE Decoder(const DecodeCall& call, int head, int first_column)
      : c_(call),
        head_(head),
        key_head_(call.key_head(head)),
        key_(4 * (kKeysContiguous ? lane_id() % kGroups : lane_id() / kSide)),
        column_(first_column + 4 * (kKeysContiguous ? lane_id() / kGroups : lane_id() % kSide)) {}

  QDELTA_DEVICE void run(const Sequence& sequence) {
    const bool padding = sequence.slot < 0;
    for_each_vector(c_.initial, sequence.slot,
                    [](const float4& stored, float& a, float& b, float& c, float& d) {
                      const float4 vector = stored;
                      a = vector.x, b = vector.y, c = vector.z, d = vector.w;
                    });
    const auto row = static_cast<int>(sequence.row);
#pragma unroll 1
    for (auto t = static_cast<int>(sequence.begin); t < static_cast<int>(sequence.end); ++t) {
      const Float4 o = step(row, t);
      if (key_ != 0) continue;
      auto* out = const_cast<T*>(c_.out.vector_at<T>(row, t, head_)) + column_;
      *reinterpret_cast<uint2*>(out) =
          padding ? uint2{} : uint2{pack<T>(o[0], o[1]), pack<T>(o[2], o[3])};
    }
    for_each_vector(c_.final, sequence.slot,
                    [](float4& stored, auto... values) { stored = {values...}; });
  }

 private:
  static constexpr int kGroups = kWarp / kSide;
  static constexpr int kSpan = 4 * kGroups;
  static constexpr int kSubtiles = kMaxDecodeKeys / kSpan;

  [[nodiscard]] QDELTA_DEVICE bool has(int subtile) const {
    return key_ + kSpan * subtile < c_.key_dim;
  }

  template <class Visit>
  QDELTA_DEVICE void for_each_vector(const Pool& pool, Index slot, Visit visit) {
    if (pool.data == nullptr || slot < 0) return;
    const int corner =
        kKeysContiguous ? column_ * pool.stride + key_ : key_ * pool.stride + column_;
    float* const first = pool.data + slot * pool.slot + (head_ * pool.head + corner);
#pragma unroll
    for (int e = 0; e < 4 * kSubtiles; ++e) {
      if (!has(e / 4)) continue;
      auto& s = state_[e / 4];
      const int i = e % 4;
      if constexpr (kKeysContiguous) {
        visit(reinterpret_cast<float4*>(first + i * pool.stride)[kGroups * (e / 4)], s[0][i],
              s[1][i], s[2][i], s[3][i]);
      } else {
        visit(*reinterpret_cast<float4*>(first + (kSpan * (e / 4) + i) * pool.stride), s[i][0],
              s[i][1], s[i][2], s[i][3]);
      }
    }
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

  struct Gates {
    Alpha alpha;
    float beta, lambda;
  };

  [[nodiscard]] QDELTA_DEVICE Gates gates(int row, int t) const {
    const CompactView* views[] = {&c_.g, &c_.beta, &c_.lambda, &c_.a_log, &c_.dt_bias};
    Bits bits[5];
#pragma unroll
    for (int i = 0; i < 5; ++i)
      bits[i] = i < 3 ? views[i]->number(row, t, head_) : views[i]->number(0, 0, head_);
    const auto stored = [&](int i) { return widen(bits[i], views[i]->dtype); };
    const float g = c_.g_form == GateForm::plain
                        ? stored(0)
                        : log_decay_from(c_.g_form, stored(0), stored(3), stored(4));
    const float beta =
        c_.beta.data != nullptr ? head_gate_from(c_.beta_form, stored(1), c_.beta_max) : 1;
    return {Alpha(g), beta, head_gate_from(c_.lambda_form, stored(2), 1)};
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
    const auto [alpha, beta, lambda] = gates(row, t);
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
      s = fmaf(s, alpha.keep, fmaf(s, alpha.change, element(k[e / 16], e / 4 % 4) * write[e % 4]));
    }
    return o;
  }

  const DecodeCall& c_;
  int head_, key_head_;
  int key_, column_;
  float state_[kSubtiles][4][4] = {};
};

/// The grid is columns × heads × sequences.
template <class Decoder>
__global__ void __launch_bounds__(Decoder::kWarps* kWarp)
    decode_kernel(const __grid_constant__ DecodeCall call) {
  const auto column =
      static_cast<int>((blockIdx.x * blockDim.x + threadIdx.x) / kWarp * Decoder::kColumns);
  Decoder decoder(call, static_cast<int>(blockIdx.y), column);
  ptx::wait_for_previous_grid();
  const Sequence sequence = call.bounds.sequence(blockIdx.z);
  if (column >= call.value_dim) return;
  if (call.routing.chunked(sequence)) {
    const Index state = Index{blockIdx.z} * gridDim.y + blockIdx.y;
    if (call.routing
            .needs_token_loop[state * (call.value_dim / kWarpColumns) + column / kWarpColumns] == 0)
      return;
  }
  decoder.run(sequence);
}

template <class T>
void launch_decode(const Queue& queue, const Problem& p, const Routing& routing) {
  const Shape& s = p.shape;
  const bool keys_contiguous = keys_are_contiguous(p.initial) || keys_are_contiguous(p.final);
  using KeyFirst = Decoder<T, false>;
  using ValueFirst = Decoder<T, true>;
  const int warps = keys_contiguous ? ValueFirst::kWarps : KeyFirst::kWarps;
  const int columns = warps * (keys_contiguous ? ValueFirst::kColumns : KeyFirst::kColumns);
  const Grid grid{.blocks = ceil_div(s.value_dim, columns),
                  .threads = warps * kWarp,
                  .rows = s.value_heads,
                  .layers = s.sequences};
  launch(queue, keys_contiguous ? decode_kernel<ValueFirst> : decode_kernel<KeyFirst>, grid,
         describe_decode(p, routing, keys_contiguous));
}

}  // namespace qdelta::detail::gpu
