// How kernels read and write the tensors of a call.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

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

/// Tells the compiler that all lanes have the same value, so that it can branch on it freely.
QDELTA_DEVICE int warp_uniform(unsigned value) {
  return static_cast<int>(__shfl_sync(kAllLanes, value, 0));
}

template <class Real>
QDELTA_DEVICE Real warp_sum(Real value) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

QDELTA_DEVICE Index index_at(const View& indices, Index n) {
  const Index at = indices.offset(n);
  return indices.dtype == DType::i32 ? static_cast<const std::int32_t*>(indices.data)[at]
                                     : static_cast<const Index*>(indices.data)[at];
}

QDELTA_DEVICE Index guarded_bound(const Problem& p, Index n) {
  return min_of(max_of(index_at(p.cu_seqlens, n), 0), p.shape.tokens);
}

/// Nobody has validated indices in device memory. Bounds are clamped to the tokens, and a slot
/// past the end of the pool is padding.
QDELTA_DEVICE Sequence guarded_sequence(const Problem& p, Index n) {
  Sequence sequence{n, 0, p.shape.tokens, n};
  if (p.slots) {
    const Index slot = index_at(p.slots, n);
    sequence.slot = slot < (p.initial ? p.initial.shape[0] : p.final.shape[0]) ? slot : -1;
  }
  if (p.cu_seqlens) {
    sequence.row = 0;
    sequence.begin = guarded_bound(p, n);
    sequence.end = max_of(guarded_bound(p, n + 1), sequence.begin);
  }
  return sequence;
}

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
  return head * (static_cast<int>(p.shape.query_heads) / states) + reader;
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
};

/// An element of 16 or 32 bits, not yet converted. Converting waits for the load, so a kernel
/// fetches all that it needs first.
using Bits = std::uint32_t;

QDELTA_DEVICE Bits fetch(const View& tensor, Index offset) {
  if (tensor.dtype == DType::f32) return static_cast<const std::uint32_t*>(tensor.data)[offset];
  return static_cast<const std::uint16_t*>(tensor.data)[offset];
}

QDELTA_DEVICE float widen(Bits bits, DType type) {
  const float half = __half2float(__ushort_as_half(static_cast<std::uint16_t>(bits)));
  return type == DType::f16 ? half : __uint_as_float(type == DType::bf16 ? bits << 16 : bits);
}

QDELTA_DEVICE std::uint16_t narrow(float value, DType type) {
  return type == DType::f16 ? __half_as_ushort(__float2half_rn(value))
                            : __bfloat16_as_ushort(__float2bfloat16_rn(value));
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

/// Out of line, because it is long and kernels want it in many places.
inline __device__ __noinline__ float raw_log_decay(const Gate& gate, float stored, int head,
                                                   int key) {
  if (gate.form == GateForm::linear_decay) return logf(stored);
  const float rate = read(gate.a_log, gate.a_log.offset(head));
  const float a = stored + (gate.dt_bias ? read(gate.dt_bias, gate.dt_bias.offset(head, key)) : 0);
  return -expf(rate) * ((a > 0 ? a : 0) + log1pf(expf(-fabsf(a))));
}

/// `Gate::at` in f32, for a fetched g.
QDELTA_DEVICE float log_decay_of(const Gate& gate, Bits bits, int head, int key = 0) {
  const float stored = widen(bits, gate.values.dtype);
  return gate.form == GateForm::plain ? stored : raw_log_decay(gate, stored, head, key);
}

/// The same for β or λ.
QDELTA_DEVICE float strength_of(const Gate& gate, Bits bits, float if_absent) {
  if (!gate) return if_absent;
  const float stored = widen(bits, gate.values.dtype);
  if (gate.form == GateForm::plain) return stored;
  return __fdividef(static_cast<float>(gate.ceiling), 1 + __expf(-stored));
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
