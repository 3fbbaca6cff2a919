// The short form in which the decode kernels get a call. A small batch takes as long as one warp
// needs to get through the code, so the host works out what it can, and offsets have 32 bits.
#pragma once

#include "qdelta/cuda/common/gates.cuh"
#include "qdelta/cuda/common/sequences.cuh"

namespace qdelta::detail::gpu {

/// A tensor whose offsets fit in 32 bits, up to its head axis. Null if absent.
struct CompactView {
  const void* data;
  int row, token, head;
  DType dtype;

  static CompactView of(const View& tensor) {
    const Dims& s = tensor.strides;
    return {tensor ? tensor.data : nullptr, int(s[0]), int(s[1]), int(s[2]), tensor.dtype};
  }
  /// Of [Hv] or [Hv, K], with the keys in the place of the tokens.
  static CompactView by_head(const View& tensor) {
    const Dims& s = tensor.strides;
    return {tensor ? tensor.data : nullptr, 0, int(s[1]), int(s[0]), tensor.dtype};
  }

  [[nodiscard]] QDELTA_DEVICE int offset(int n, int t, int h) const {
    return n * row + t * token + h * head;
  }
  [[nodiscard]] QDELTA_DEVICE Bits number(int n, int t, int h) const {
    return data != nullptr ? fetch(data, dtype, offset(n, t, h)) : 0;
  }
  /// Four of them, `step` apart, for one test of the type.
  QDELTA_DEVICE void numbers(Bits (&to)[4], int first, int step) const {
    const auto of_type = [&](const auto* all) {
#pragma unroll
      for (int i = 0; i < 4; ++i) to[i] = (all + first)[i * step];
    };
    dtype == DType::f32 ? of_type(static_cast<const std::uint32_t*>(data))
                        : of_type(static_cast<const std::uint16_t*>(data));
  }
  template <class T>
  [[nodiscard]] QDELTA_DEVICE const T* vector_at(int n, int t, int h) const {
    return static_cast<const T*>(data) + offset(n, t, h);
  }
};

/// A pool of states. `stride` is that of the axis that is not contiguous.
struct Pool {
  void* data;
  Index slot;
  int head, stride;

  static Pool of(const View& states, bool keys_contiguous) {
    const Dims& s = states.strides;
    return {const_cast<void*>(states.data), s[0], int(s[1]), int(s[keys_contiguous ? 3 : 2])};
  }

  /// For use inside a loop. The compiler would otherwise compute all addresses before the loop, and
  /// keep them in registers.
  [[nodiscard]] QDELTA_DEVICE Pool not_hoisted() const {
    Pool pool = *this;
    ptx::fence_operand(pool.stride);
    return pool;
  }

  template <class Element, bool kKeysContiguous>
  [[nodiscard]] QDELTA_DEVICE Element* at(Index entry, int h, int key, int column) const {
    const int within = kKeysContiguous ? column * stride + key : key * stride + column;
    return static_cast<Element*>(data) + entry * slot + (h * head + within);
  }
};

/// Tokens [begin, end) of a row. The state comes from the entry `initial`, and goes to the entry
/// `final` once the tokens before `committed` are in it. A negative entry means none.
struct DecodeSequence {
  int row, begin, committed, end;
  Index initial, final;
  bool padding;
};

/// What `Problem` says of a sequence, from loads that do not wait for each other.
class DecodeIndices {
 public:
  explicit DecodeIndices(const Problem& p)
      : cu_seqlens_(p.cu_seqlens),
        slots_(p.slots),
        initial_slots_(p.initial_slots),
        commit_(p.commit),
        sequences_(static_cast<int>(p.shape.sequences)),
        tokens_(static_cast<int>(p.shape.tokens)),
        pool_(p.slots ? p.pool_size() : 0),
        initial_pool_(p.initial ? p.initial.shape[0] : 0),
        padding_slot_(p.padding_slot),
        has_final_(p.final),
        has_indices_(p.cu_seqlens || p.slots || p.initial_slots || p.commit) {}

  /// For n = N, the padding after the last packed sequence.
  [[nodiscard]] QDELTA_DEVICE DecodeSequence sequence(int n) const {
    if (!has_indices_)
      return {n, 0, tokens_, tokens_, n < initial_pool_ ? n : -1, has_final_ ? n : -1, false};
    const auto begin = static_cast<int>(clamped(cu_seqlens_.at(n, 0), 0, tokens_));
    if (n == sequences_) return {.begin = begin, .end = tokens_, .padding = true};
    const Index slot = slots_.at(n, n);
    const Index initial = initial_slots_.at(n, slot);
    const Index commit = commit_.at(n, tokens_);
    const auto end = static_cast<int>(clamped(cu_seqlens_.at(n + 1, tokens_), begin, tokens_));
    const auto kept = static_cast<int>(clamped(commit, 0, end - begin));
    return {cu_seqlens_ ? 0 : n,
            begin,
            begin + kept,
            end,
            in_pool(initial, initial_pool_) ? initial : -1,
            has_final_ && (kept > 0 || !commit_) ? slot : -1,
            slots_ && !in_pool(slot, pool_)};
  }

  /// `sequence(n).initial`, for any n and without the other loads.
  [[nodiscard]] QDELTA_DEVICE Index initial_entry(int n) const {
    if (n >= sequences_) return -1;
    const Index entry = (initial_slots_ ? initial_slots_ : slots_).at(n, n);
    return in_pool(entry, initial_pool_) ? entry : -1;
  }

 private:
  struct Indices {
    const void* data;
    Index stride;
    bool narrow;

    explicit Indices(const View& v)
        : data(v ? v.data : nullptr), stride(v.strides[0]), narrow(v.dtype == DType::i32) {}

    QDELTA_DEVICE explicit operator bool() const { return data != nullptr; }
    [[nodiscard]] QDELTA_DEVICE Index at(Index n, Index if_absent) const {
      if (data == nullptr) return if_absent;
      return narrow ? static_cast<const std::int32_t*>(data)[n * stride]
                    : static_cast<const Index*>(data)[n * stride];
    }
  };

  [[nodiscard]] QDELTA_DEVICE bool in_pool(Index entry, Index size) const {
    return entry >= 0 && entry < size && entry != padding_slot_;
  }

  Indices cu_seqlens_, slots_, initial_slots_, commit_;
  int sequences_, tokens_;
  Index pool_, initial_pool_, padding_slot_;
  bool has_final_, has_indices_;
};

/// Fetched, and not yet converted.
struct GateBits {
  Bits g, a_log, dt_bias, beta, lambda;
};

struct HeadGates {
  float g, beta, lambda;
};

struct DecodeCall {
  DecodeIndices indices;
  Routing routing;
  Pool initial, final;
  CompactView q, k, v, out, g, beta, lambda, a_log, dt_bias;
  GateForm g_form, beta_form, lambda_form;
  bool l2norm, erases, tiled;
  int key_dim, value_dim;
  int warp_columns;              ///< of S, that each warp takes
  int ahead;                     ///< how many sequences further on a warp prefetches
  unsigned divisor, reciprocal;  ///< what turns a value head into a key head, and 2³¹ over that
  float scale, beta_max, lower_bound;

  [[nodiscard]] QDELTA_DEVICE int key_head(unsigned head) const {
    const unsigned quotient = __umulhi(2 * head, reciprocal);
    return static_cast<int>(tiled ? head - quotient * divisor : quotient);
  }

  /// g, from a raw form.
  [[nodiscard]] QDELTA_DEVICE float from_raw(float value, Bits a_log_bits,
                                             Bits dt_bias_bits) const {
    return log_decay_from(g_form, value, widen(a_log_bits, a_log.dtype),
                          widen(dt_bias_bits, dt_bias.dtype), lower_bound);
  }

  /// By one warp: brings 16 columns of an initial state into L2, up to 64 bytes for each lane at a
  /// time.
  template <class Stored, bool kKeysContiguous>
  QDELTA_DEVICE void prefetch_state(Index entry, int head, int column) const {
    constexpr int kPerAccess = kKeysContiguous ? 64 / sizeof(Stored) : 1;
    constexpr int kLanes = kKeysContiguous ? kWarp / kWarpColumns : kWarp;  // along the keys
#pragma unroll
    for (int first = 0; first < kMaxDecodeKeys; first += kLanes * kPerAccess) {
      const int key = first + lane_id() % kLanes * kPerAccess;
      if (key >= key_dim) continue;
      ptx::prefetch_l2(
          initial.at<Stored, kKeysContiguous>(entry, head, key, column + lane_id() / kLanes));
    }
  }

  template <bool kHeadDecay = true>
  [[nodiscard]] QDELTA_DEVICE GateBits fetch_gates(int row, int t, int head) const {
    return {kHeadDecay ? g.number(row, t, head) : 0, a_log.number(0, 0, head),
            kHeadDecay ? dt_bias.number(0, 0, head) : 0, beta.number(row, t, head),
            lambda.number(row, t, head)};
  }

  [[nodiscard]] QDELTA_DEVICE HeadGates gates(const GateBits& bits) const {
    const float stored = widen(bits.g, g.dtype);
    return {g_form == GateForm::plain ? stored : from_raw(stored, bits.a_log, bits.dt_bias),
            beta.data != nullptr ? head_gate_from(beta_form, widen(bits.beta, beta.dtype), beta_max)
                                 : 1,
            head_gate_from(lambda_form, widen(bits.lambda, lambda.dtype), 1)};
  }
};

inline bool keys_are_contiguous(const View& states) { return states && states.strides[3] != 1; }
inline bool keys_are_contiguous(const Problem& p) {
  return keys_are_contiguous(p.initial) || keys_are_contiguous(p.final);
}

/// The initial and the final state have the same type here.
inline bool has_16_bit_states(const Problem& p) {
  return size_of(p.initial ? p.initial.dtype : p.final.dtype) == 2;
}

inline DecodeCall describe_decode(const Problem& p, const Routing& routing, int warp_columns) {
  const bool keys_contiguous = keys_are_contiguous(p);
  const Shape& s = p.shape;
  const bool tiled = p.head_map == HeadMap::tiled;
  const auto divisor = static_cast<unsigned>(tiled ? s.key_heads : s.value_heads / s.key_heads);
  const Index sequence_bytes = 2 * s.value_heads * s.key_dim * s.value_dim;
  return {.indices = DecodeIndices(p),
          .routing = routing,
          .initial = Pool::of(p.initial, keys_contiguous),
          .final = Pool::of(p.final, keys_contiguous),
          .q = CompactView::of(p.q),
          .k = CompactView::of(p.k),
          .v = CompactView::of(p.v),
          .out = CompactView::of(p.out),
          .g = CompactView::of(p.log_decay.values),
          .beta = CompactView::of(p.beta.values),
          .lambda = CompactView::of(p.lambda.values),
          .a_log = CompactView::by_head(p.log_decay.a_log),
          .dt_bias = CompactView::by_head(p.log_decay.dt_bias),
          .g_form = p.log_decay.form,
          .beta_form = p.beta.form,
          .lambda_form = p.lambda.form,
          .l2norm = p.l2norm,
          .erases = p.x_kind != XKind::none,
          .tiled = tiled,
          .key_dim = static_cast<int>(s.key_dim),
          .value_dim = static_cast<int>(s.value_dim),
          .warp_columns = warp_columns,
          .ahead = static_cast<int>(max_of(kDecodeAheadBytes / max_of(sequence_bytes, 1), 1)),
          .divisor = divisor,
          .reciprocal = (1U << 31) / divisor + 1,
          .scale = static_cast<float>(p.scale),
          .beta_max = static_cast<float>(p.beta.ceiling),
          .lower_bound = static_cast<float>(p.log_decay.lower_bound)};
}

}  // namespace qdelta::detail::gpu
