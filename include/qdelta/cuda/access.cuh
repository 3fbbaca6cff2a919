// How kernels read and write the tensors of a call.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <limits>

#include "qdelta/core/problem.hpp"
#include "qdelta/cuda/ptx.cuh"

namespace qdelta {

template <>
struct DTypeOf<__nv_bfloat16> : DTypeOf<bf16> {};
template <>
struct DTypeOf<__half> : DTypeOf<fp16> {};

namespace detail::gpu {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;
/// The columns of S that one warp holds.
inline constexpr int kStrip = 16;

QDELTA_DEVICE int lane_id() { return static_cast<int>(threadIdx.x % kWarp); }

/// The block's dynamic shared memory.
QDELTA_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte qdelta_shared_memory[];
  return qdelta_shared_memory;
}

/// Tells the compiler that all lanes have the same value, so that it can branch on it freely.
QDELTA_DEVICE int warp_uniform(unsigned value) {
  return static_cast<int>(__shfl_sync(kAllLanes, value, 0));
}

/// Over each group of `kLanes`.
template <int kLanes = kWarp, class Real>
QDELTA_DEVICE Real warp_sum(Real value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

/// Finds a call's sequences. Nobody has validated indices in device memory, so bounds are clamped
/// to the tokens, and a slot past the end of the pool is padding.
class Bounds {
 public:
  QDELTA_INLINE explicit Bounds(const Problem& p)
      : cu_seqlens_(p.cu_seqlens),
        slots_(p.slots),
        tokens_(p.shape.tokens),
        pool_(p.initial ? p.initial.shape[0] : p.final.shape[0]) {}

  [[nodiscard]] QDELTA_DEVICE Sequence sequence(Index n) const {
    if (cu_seqlens_.data == nullptr && slots_.data == nullptr) return {n, 0, tokens_, n};
    const Index slot = slots_.at(n, n);
    const Index first = cu_seqlens_.at(n, 0);
    const Index last = cu_seqlens_.at(n + 1, tokens_);
    const Index begin = min_of(max_of(first, 0), tokens_);
    return {cu_seqlens_.data == nullptr ? n : 0, begin, min_of(max_of(last, begin), tokens_),
            slots_.data == nullptr || slot < pool_ ? slot : -1};
  }

 private:
  struct Indices {
    const void* data;
    Index stride;
    bool narrow;

    QDELTA_INLINE explicit Indices(const View& v)
        : data(v ? v.data : nullptr), stride(v.strides[0]), narrow(v.dtype == DType::i32) {}

    [[nodiscard]] QDELTA_DEVICE Index at(Index n, Index if_absent) const {
      if (data == nullptr) return if_absent;
      return narrow ? static_cast<const std::int32_t*>(data)[n * stride]
                    : static_cast<const Index*>(data)[n * stride];
    }
  };

  Indices cu_seqlens_, slots_;
  Index tokens_, pool_;
};

QDELTA_DEVICE Sequence guarded_sequence(const Problem& p, Index n) { return Bounds(p).sequence(n); }

/// `Problem::shared_head` without its 64-bit divisions, which take a hundred instructions each.
QDELTA_DEVICE int shared_head(const Problem& p, int head, Index many, Index few) {
  if (many == few) return head;
  const auto h = static_cast<unsigned>(head);
  const auto n = static_cast<unsigned>(few);
  return static_cast<int>(p.head_map == HeadMap::tiled ? h % n
                                                       : h / (static_cast<unsigned>(many) / n));
}

/// `Problem::output_head`, likewise.
QDELTA_DEVICE int reading_head(const Problem& p, int head, int reader) {
  const auto states = static_cast<int>(p.shape.value_heads);
  if (p.head_map == HeadMap::tiled) return reader * states + head;
  return head * (static_cast<int>(p.shape.output_heads()) / states) + reader;
}

/// The heads of the other tensors that go with a value head and one of its readers.
struct Heads {
  int value, key, x, out, query;

  QDELTA_DEVICE Heads(const Problem& p, int head, int reader)
      : value(head),
        key(shared_head(p, head, p.shape.value_heads, p.shape.key_heads)),
        x(p.x && p.x.shape[2] == p.shape.value_heads ? head : key),
        out(p.shape.query_heads > p.shape.value_heads ? reading_head(p, head, reader) : head),
        query(shared_head(p, out, p.shape.output_heads(), p.shape.query_heads)) {}

  QDELTA_DEVICE static Heads of_output(const Problem& p, int out) {
    const auto states = static_cast<int>(p.shape.value_heads);
    const int readers = static_cast<int>(p.shape.output_heads()) / states;
    if (p.head_map == HeadMap::tiled) return {p, out % states, out / states};
    return {p, out / readers, out % readers};
  }
};

/// An element of 16 or 32 bits, not yet converted. Converting waits for the load, so a kernel
/// fetches all that it needs first.
using Bits = std::uint32_t;

QDELTA_DEVICE Bits fetch(const void* data, DType type, Index offset) {
  if (type == DType::f32) return static_cast<const std::uint32_t*>(data)[offset];
  return static_cast<const std::uint16_t*>(data)[offset];
}
QDELTA_DEVICE Bits fetch(const View& tensor, Index offset) {
  return fetch(tensor.data, tensor.dtype, offset);
}

QDELTA_DEVICE float widen(Bits bits, DType type) {
  const float half = __half2float(__ushort_as_half(static_cast<std::uint16_t>(bits)));
  return type == DType::f16 ? half : __uint_as_float(type == DType::bf16 ? bits << 16 : bits);
}

QDELTA_DEVICE std::uint16_t narrow(float value, DType type) {
  return type == DType::f16 ? __half_as_ushort(__float2half_rn(value))
                            : __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

/// Two numbers of a type known at compile time, in one word.
template <class T>
QDELTA_DEVICE Bits pack(float first, float second) {
  if constexpr (ptx::kIsHalf<T>) return bits_as<Bits>(__floats2half2_rn(first, second));
  return bits_as<Bits>(__floats2bfloat162_rn(first, second));
}
template <class T>
QDELTA_DEVICE float unpack(Bits pair, int i) {
  if constexpr (ptx::kIsHalf<T>) return widen(i == 0 ? pair : pair >> 16, DType::f16);
  return __uint_as_float(i == 0 ? pair << 16 : pair & 0xffff0000U);
}

QDELTA_DEVICE void put(const MutableView& tensor, Index offset, float value) {
  if (tensor.dtype == DType::f32) {
    static_cast<float*>(tensor.data)[offset] = value;
  } else {
    static_cast<std::uint16_t*>(tensor.data)[offset] = narrow(value, tensor.dtype);
  }
}

QDELTA_DEVICE float read(const View& tensor, Index offset) {
  return widen(fetch(tensor, offset), tensor.dtype);
}

/// g, from one of its raw forms.
QDELTA_DEVICE float log_decay_from(GateForm form, float stored, float a_log, float dt_bias) {
  if (form == GateForm::linear_decay) return logf(stored);
  const float a = stored + dt_bias;
  return -expf(a_log) * ((a > 0 ? a : 0) + log1pf(expf(-fabsf(a))));
}

/// β or λ.
QDELTA_DEVICE float strength_from(GateForm form, float stored, float ceiling) {
  return form == GateForm::plain ? stored : __fdividef(ceiling, 1 + __expf(-stored));
}

/// Out of line, because it is long and kernels want it in many places.
inline __device__ __noinline__ float raw_log_decay(const Gate& gate, float stored, int head,
                                                   int key) {
  const float a_log = gate.a_log ? read(gate.a_log, gate.a_log.offset(head)) : 0;
  const float dt_bias = gate.dt_bias ? read(gate.dt_bias, gate.dt_bias.offset(head, key)) : 0;
  return log_decay_from(gate.form, stored, a_log, dt_bias);
}

/// `Gate::at` in f32, for a fetched g.
QDELTA_DEVICE float log_decay_of(const Gate& gate, Bits bits, int head, int key = 0) {
  const float stored = widen(bits, gate.values.dtype);
  return gate.form == GateForm::plain ? stored : raw_log_decay(gate, stored, head, key);
}

/// The same for β or λ.
QDELTA_DEVICE float strength_of(const Gate& gate, Bits bits, float if_absent) {
  if (!gate) return if_absent;
  return strength_from(gate.form, widen(bits, gate.values.dtype), static_cast<float>(gate.ceiling));
}

QDELTA_DEVICE Bits fetch_gate(const Gate& gate, Index row, Index token, int head, int key = 0) {
  return gate ? fetch(gate.values, gate.values.offset(row, token, head, key)) : 0;
}

QDELTA_DEVICE float inverse_norm(float squares) {
  return rsqrtf(squares + static_cast<float>(kL2Epsilon));
}

/// Which sequences the tensor cores take. The token loop runs last, and does all the others.
struct Division {
  Index shortest_chunked = std::numeric_limits<Index>::max();
  /// [N, Hv, strips]: set where the tensor cores met a number that is not finite. In a matrix
  /// product it would reach earlier tokens too, so the token loop does that strip again.
  std::uint8_t* redo = nullptr;

  [[nodiscard]] QDELTA_DEVICE bool chunked(const Sequence& sequence) const {
    return sequence.slot >= 0 && sequence.length() >= shortest_chunked;
  }
};

QDELTA_INLINE Index strips_of(const Shape& shape) { return ceil_div(shape.value_dim, kStrip); }

}  // namespace detail::gpu
}  // namespace qdelta
