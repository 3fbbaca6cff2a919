// Vector loads and stores that convert from and to any storage type.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "qdelta/core/numbers.hpp"
#include "qdelta/simd/vector.hpp"

namespace qdelta::detail {

#ifdef QDELTA_VECTOR_INSTRUCTIONS
/// The compiler's own vector type, which converts between widths where xsimd goes lane by lane.
template <class T, int kLanes>
struct Lanes {
  typedef T Type __attribute__((vector_size(sizeof(T) * kLanes)));  // NOLINT(modernize-use-using)
};
#endif

template <class S>
struct Convert {
  using Real = typename S::Real;
  using Vec = typename S::Vec;

  template <class Stored>
  static QDELTA_CPU_INLINE Real widen(Stored value) {
    if constexpr (sizeof(Stored) == 2) {
      return static_cast<float>(value);
    } else {
      return static_cast<Real>(value);
    }
  }

  template <class Stored>
  static QDELTA_CPU_INLINE Stored narrow(Real value) {
    return Stored(static_cast<std::conditional_t<sizeof(Stored) == 8, double, float>>(value));
  }

  template <class Stored>
  static QDELTA_CPU_INLINE Vec load(const Stored* from) {
    if constexpr (std::is_same_v<Stored, Real>) {
      return S::load(from);
#ifdef QDELTA_VECTOR_INSTRUCTIONS
    } else if constexpr (kSingle && std::is_same_v<Stored, bf16>) {
      Halves bits;
      std::memcpy(&bits, from, sizeof bits);
      return Register(zero_extended(bits) << 16);
    } else if constexpr (kHardwareHalf && std::is_same_v<Stored, fp16>) {
      return load_half(from);
#endif
    } else {
      Real values[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) values[lane] = widen(from[lane]);
      return S::load(values);
    }
  }

  template <class Stored>
  static QDELTA_CPU_INLINE void store(Stored* to, Vec value) {
    if constexpr (std::is_same_v<Stored, Real>) {
      S::store(to, value);
#ifdef QDELTA_VECTOR_INSTRUCTIONS
    } else if constexpr (kSingle && std::is_same_v<Stored, bf16>) {
      const auto wide = Words(Register(value));
      const Words rounded = wide + 0x7fffU + ((wide >> 16) & 1U);
      const Words kept = (wide & 0x7fffffffU) > 0x7f800000U ? wide | 0x400000U : rounded;  // NaN
      const Halves bits = __builtin_convertvector(kept >> 16, Halves);
      std::memcpy(static_cast<void*>(to), &bits, sizeof bits);
    } else if constexpr (kHardwareHalf && std::is_same_v<Stored, fp16>) {
      store_half(to, value);
#endif
    } else {
      Real values[kLanes];
      S::store(values, value);
      for (int lane = 0; lane < kLanes; ++lane) to[lane] = narrow<Stored>(values[lane]);
    }
  }

 private:
  static constexpr int kLanes = S::kLanes;

#ifdef QDELTA_VECTOR_INSTRUCTIONS
  using Register = typename S::Register;
  static constexpr bool kSingle = std::is_same_v<Real, float>;
  using Halves = typename Lanes<std::uint16_t, kLanes>::Type;
  using Words = typename Lanes<std::uint32_t, kLanes>::Type;

  static QDELTA_CPU_INLINE Words zero_extended(Halves bits) {
    // g++ 12 would do each half of the vector on its own.
#if defined(__AVX512F__)
    if constexpr (kLanes == 16) return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(bits)));
#elif defined(__AVX2__)
    if constexpr (kLanes == 8) return Words(_mm256_cvtepu16_epi32(__m128i(bits)));
#endif
    return __builtin_convertvector(bits, Words);
  }

#if defined(__AVX512F__)
  static constexpr bool kHardwareHalf = kSingle && kLanes == 16;
  static QDELTA_CPU_INLINE Vec load_half(const fp16* from) {
    return _mm512_maskz_cvtph_ps(0xffff,
                                 _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
  static QDELTA_CPU_INLINE void store_half(fp16* to, Vec value) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__F16C__)
  static constexpr bool kHardwareHalf = kSingle && kLanes == 8;
  static QDELTA_CPU_INLINE Vec load_half(const fp16* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  static QDELTA_CPU_INLINE void store_half(fp16* to, Vec value) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__aarch64__)
  static constexpr bool kHardwareHalf = kSingle;
  static QDELTA_CPU_INLINE Vec load_half(const fp16* from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits)));
  }
  static QDELTA_CPU_INLINE void store_half(fp16* to, Vec value) {
    vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(value)));
  }
#else
  static constexpr bool kHardwareHalf = false;
  static Vec load_half(const fp16*);
  static void store_half(fp16*, Vec);
#endif
#endif  // QDELTA_VECTOR_INSTRUCTIONS
};

}  // namespace qdelta::detail
