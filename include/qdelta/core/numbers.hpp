// The element types of tensors.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "qdelta/core/config.hpp"

namespace qdelta {
namespace detail {

template <class To, class From>
QDELTA_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace detail

/// bfloat16, for storage. Conversion rounds to nearest, ties to even.
struct bf16 {
  std::uint16_t bits;

  bf16() = default;
  QDELTA_INLINE explicit bf16(float value) {
    const auto wide = detail::bits_as<std::uint32_t>(value);
    const bool nan = (wide & 0x7fffffffU) > 0x7f800000U;
    const std::uint32_t rounded = wide + 0x7fffU + ((wide >> 16) & 1U);
    bits = static_cast<std::uint16_t>((nan ? wide | 0x400000U : rounded) >> 16);
  }
  QDELTA_INLINE explicit operator float() const {
    return detail::bits_as<float>(std::uint32_t{bits} << 16);
  }
};

/// IEEE binary16, for storage. Conversion rounds to nearest, ties to even.
struct fp16 {
  std::uint16_t bits;

  fp16() = default;
  QDELTA_INLINE explicit fp16(float value) {
    const auto wide = detail::bits_as<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & 0x7fffffffU;
    std::uint32_t narrow = 0;
    if (magnitude >= kOverflow) {
      narrow = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
    } else if (magnitude < kSmallestNormal) {
      // Floats near ½ are 2⁻²⁴ apart, as subnormal halves are, so the addition does the rounding.
      narrow = detail::bits_as<std::uint32_t>(detail::bits_as<float>(magnitude) + 0.5F) & 0x7ffU;
    } else {
      narrow = (magnitude - kBiasGap + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    }
    bits = static_cast<std::uint16_t>(narrow | ((wide >> 16) & 0x8000U));
  }
  QDELTA_INLINE explicit operator float() const {
    const std::uint32_t magnitude = bits & 0x7fffU;
    std::uint32_t wide = (magnitude << 13) + (magnitude >= 0x7c00U ? 2 * kBiasGap : kBiasGap);
    if (magnitude < 0x400U) {
      wide = detail::bits_as<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    }
    return detail::bits_as<float>(wide | ((bits & 0x8000U) << 16));
  }

 private:
  // As bit patterns of floats.
  static constexpr std::uint32_t kBiasGap = (127U - 15U) << 23;
  static constexpr std::uint32_t kSmallestNormal = (127U - 14U) << 23;
  static constexpr std::uint32_t kOverflow = (127U + 16U) << 23;
};

enum class DType : std::uint8_t { f64, f32, f16, bf16, i64, i32 };

/// Specialise this to view a type of your own that has the same bits as one of ours.
template <class T>
struct DTypeOf {};
template <>
struct DTypeOf<double> : std::integral_constant<DType, DType::f64> {};
template <>
struct DTypeOf<float> : std::integral_constant<DType, DType::f32> {};
template <>
struct DTypeOf<fp16> : std::integral_constant<DType, DType::f16> {};
template <>
struct DTypeOf<bf16> : std::integral_constant<DType, DType::bf16> {};
template <class T>
requires(std::is_integral_v<T>&& std::is_signed_v<T> && sizeof(T) >= 4) struct DTypeOf<T>
    : std::integral_constant<DType, sizeof(T) == 8 ? DType::i64 : DType::i32> {
};

template <class T>
concept Element = requires {
  DTypeOf<std::remove_cv_t<T>>::value;
};

template <Element T>
inline constexpr DType dtype_of = DTypeOf<std::remove_cv_t<T>>::value;

QDELTA_INLINE constexpr bool is_floating(DType type) {
  return type != DType::i64 && type != DType::i32;
}

/// Bytes per element.
QDELTA_INLINE constexpr Index size_of(DType type) {
  if (type == DType::f64 || type == DType::i64) return 8;
  return type == DType::f32 || type == DType::i32 ? 4 : 2;
}

constexpr const char* name_of(DType type) {
  constexpr const char* kNames[] = {"f64", "f32", "f16", "bf16", "i64", "i32"};
  return kNames[static_cast<int>(type)];
}

namespace detail {

/// Element `offset` of an array whose type is known at run time.
template <class To>
QDELTA_INLINE To load(const void* data, DType type, Index offset) {
  switch (type) {
    case DType::f32: return static_cast<To>(static_cast<const float*>(data)[offset]);
    case DType::f64: return static_cast<To>(static_cast<const double*>(data)[offset]);
    case DType::f16: return static_cast<To>(float(static_cast<const fp16*>(data)[offset]));
    case DType::bf16: return static_cast<To>(float(static_cast<const bf16*>(data)[offset]));
    case DType::i64: return static_cast<To>(static_cast<const std::int64_t*>(data)[offset]);
    default: return static_cast<To>(static_cast<const std::int32_t*>(data)[offset]);
  }
}

template <class From>
QDELTA_INLINE void store(void* data, DType type, Index offset, From value) {
  switch (type) {
    case DType::f32: static_cast<float*>(data)[offset] = static_cast<float>(value); break;
    case DType::f64: static_cast<double*>(data)[offset] = static_cast<double>(value); break;
    case DType::f16: static_cast<fp16*>(data)[offset] = fp16(static_cast<float>(value)); break;
    case DType::bf16: static_cast<bf16*>(data)[offset] = bf16(static_cast<float>(value)); break;
    case DType::i64: static_cast<std::int64_t*>(data)[offset] = std::int64_t(value); break;
    default: static_cast<std::int32_t*>(data)[offset] = std::int32_t(value);
  }
}

}  // namespace detail
}  // namespace qdelta
