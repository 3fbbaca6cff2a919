// Single elements of 16 or 32 bits: loading, converting, packing and storing them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "qdelta/core/view.hpp"
#include "qdelta/cuda/arch/warp.cuh"

namespace qdelta {

template <>
struct DTypeOf<__nv_bfloat16> : DTypeOf<bf16> {};
template <>
struct DTypeOf<__half> : DTypeOf<fp16> {};

namespace detail::gpu {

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

/// Neighbouring elements of type f32, bf16 or fp16, which move in one access.
template <class T, int kCount>
struct alignas(kCount * sizeof(T)) AlignedVector {
  static constexpr bool kWide = sizeof(T) == sizeof(Bits);
  Bits words[kCount * sizeof(T) / sizeof(Bits)];

  QDELTA_DEVICE float operator[](int i) const {
    return kWide ? __uint_as_float(words[i]) : unpack<T>(words[i / 2], i % 2);
  }

  /// The vector whose element i is `make(i)`.
  template <class Make>
  QDELTA_DEVICE static AlignedVector of(Make make) {
    AlignedVector vector;
#pragma unroll
    for (int i = 0; i < kCount; i += kWide ? 1 : 2) {
      vector.words[kWide ? i : i / 2] =
          kWide ? __float_as_uint(make(i)) : pack<T>(make(i), make(i + 1));
    }
    return vector;
  }
};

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

}  // namespace detail::gpu

}  // namespace qdelta
