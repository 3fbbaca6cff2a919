// One vocabulary of vector operations for every instruction set.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

#include "qdelta/core/config.hpp"

#ifdef QDELTA_VECTOR_INSTRUCTIONS
// g++ 12 warns about the deliberately undefined operands of its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
// xsimd has functions with the names of windows.h's macros.
#pragma push_macro("min")
#pragma push_macro("max")
#undef min
#undef max
#include <xsimd/xsimd.hpp>
#pragma pop_macro("max")
#pragma pop_macro("min")
#pragma GCC diagnostic pop
#else
#include "qdelta/simd/portable.hpp"
#endif

namespace qdelta::detail {

#ifdef QDELTA_VECTOR_INSTRUCTIONS
namespace lanewise = xsimd;
#else
namespace lanewise = portable;
#endif

/// The best instruction set that the compiler's flags allow. Each is a type of its own, and all
/// kernels are templates on it, so that units built with different flags share no symbol.
#if !defined(QDELTA_VECTOR_INSTRUCTIONS)
struct Portable {
  struct Arch {
    static constexpr std::size_t kBytes = 16;
  };
  static constexpr const char* kName = "portable";
  static constexpr int kRegisters = 16;
};
using NativeIsa = Portable;
#elif defined(__AVX512F__)
struct Avx512 {
  using Arch = xsimd::avx512f;
  static constexpr const char* kName = "avx512";
  static constexpr int kRegisters = 32;
};
using NativeIsa = Avx512;
#elif defined(__AVX2__) && defined(__FMA__)
struct Avx2 {
  using Arch = xsimd::fma3<xsimd::avx2>;
  static constexpr const char* kName = "avx2";
  static constexpr int kRegisters = 16;
};
using NativeIsa = Avx2;
#elif defined(__SSE2__)
struct Sse2 {
  using Arch = xsimd::sse2;
  static constexpr const char* kName = "sse2";
  static constexpr int kRegisters = 16;
};
using NativeIsa = Sse2;
#elif defined(__aarch64__)
struct Neon {
  using Arch = xsimd::neon64;
  static constexpr const char* kName = "neon";
  static constexpr int kRegisters = 32;
};
using NativeIsa = Neon;
#endif

template <class RealType, class Isa>
struct Simd {
  using Real = RealType;
  using Vec = lanewise::batch<Real, typename Isa::Arch>;
  using Register = typename Vec::register_type;

  static constexpr int kLanes = static_cast<int>(Vec::size);
  static constexpr int kRegisters = Isa::kRegisters;

  static QDELTA_CPU_INLINE Vec load(const Real* from) { return Vec::load_unaligned(from); }
  static QDELTA_CPU_INLINE void store(Real* to, Vec value) { value.store_unaligned(to); }
  static QDELTA_CPU_INLINE Vec zero() { return Vec(Real(0)); }

  /// For a vector with two uses, which g++ would otherwise load for each.
  static QDELTA_CPU_INLINE Vec in_register(Register value) {
#if defined(QDELTA_VECTOR_INSTRUCTIONS) && defined(__AVX2__)
    __asm__("" : "+v"(value));
#endif
    return value;
  }

  /// a · b + c. Kernels spell it out, so that rounding never depends on what the compiler fuses.
  static QDELTA_CPU_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(QDELTA_VECTOR_INSTRUCTIONS) && defined(__AVX512F__)
    // xsimd 8 leaves this one to the compiler.
    if constexpr (sizeof(Vec) == 64 && sizeof(Real) == 4) return _mm512_fmadd_ps(a, b, c);
    if constexpr (sizeof(Vec) == 64 && sizeof(Real) == 8) return _mm512_fmadd_pd(a, b, c);
#endif
    return lanewise::fma(a, b, c);
  }

  /// eˣ, with 0 for −∞ and NaN for NaN.
  static QDELTA_CPU_INLINE Vec exp(Vec x) {
#if defined(QDELTA_VECTOR_INSTRUCTIONS) && defined(__AVX512F__)
    // With an instruction for 2ⁿ that handles overflow, this takes half as long as xsimd's.
    if constexpr (sizeof(Vec) == 64 && sizeof(Real) == 4) {
      x = _mm512_min_ps(Vec(128.0F), _mm512_max_ps(Vec(-128.0F), x));  // a NaN passes both
      const Vec n =
          _mm512_maskz_roundscale_ps(0xffff, x * Vec(1.44269504F), _MM_FROUND_TO_NEAREST_INT);
      // r = x − n log 2, with log 2 in two parts. Then eʳ by its series, for |r| < 0.35.
      const Vec r = fma(n, Vec(-1.42860677e-6F), fma(n, Vec(-0.693145752F), x));
      Vec sum(1.0F / 5040);
      QDELTA_UNROLL
      for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
        sum = fma(sum, r, Vec(term));
      }
      return _mm512_scalef_ps(sum, n);
    }
#endif
    return lanewise::exp(x);
  }

  /// first, first + 1, …
  static QDELTA_CPU_INLINE Vec count_from(Index first) {
    Real values[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = static_cast<Real>(lane);
    return load(values) + Vec(static_cast<Real>(first));
  }

  /// Swaps the lanes of `a` whose index has the bit kBit with those of `b` that lack it.
  template <int kBit>
  static QDELTA_CPU_INLINE void exchange(Vec& a, Vec& b) {
    exchange<kBit>(a, b, std::make_integer_sequence<int, kLanes>{});
  }

  /// The even lanes of both go to `a`, and the odd ones to `b`.
  static QDELTA_CPU_INLINE void deinterleave(Vec& a, Vec& b) {
    deinterleave(a, b, std::make_integer_sequence<int, kLanes>{});
  }
  /// The inverse.
  static QDELTA_CPU_INLINE void interleave(Vec& a, Vec& b) {
    interleave(a, b, std::make_integer_sequence<int, kLanes>{});
  }

  /// Transposes a square block, one bit of the index at a time.
  template <int kBit = kLanes / 2>
  static QDELTA_CPU_INLINE void transpose(Vec (&rows)[kLanes]) {
    QDELTA_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      if ((row & kBit) == 0) exchange<kBit>(rows[row], rows[row | kBit]);
    }
    if constexpr (kBit > 1) transpose<kBit / 2>(rows);
  }

  /// Lane i of the result is the sum of rows[i]. Overwrites `rows`.
  template <int kBit = kLanes / 2>
  static QDELTA_CPU_INLINE Vec row_sums(Vec (&rows)[kLanes]) {
    QDELTA_UNROLL
    for (int row = 0; row < kBit; ++row) {
      exchange<kBit>(rows[row], rows[row + kBit]);
      rows[row] += rows[row + kBit];
    }
    if constexpr (kBit > 1) return row_sums<kBit / 2>(rows);
    return rows[0];
  }

  template <int kBit = kLanes / 2>
  static QDELTA_CPU_INLINE Real sum(Vec value) {
    Vec twin = value;
    exchange<kBit>(value, twin);
    if constexpr (kBit > 1) return sum<kBit / 2>(value + twin);
    return Register(value + twin)[0];
  }

  // Operations on rows whose length is a whole number of vectors.

  /// to = factor · from
  static QDELTA_CPU_INLINE void scale(Real* to, Real factor, const Real* from, Index length) {
    for (Index at = 0; at < length; at += kLanes) store(to + at, Vec(factor) * load(from + at));
  }

  /// to += factor · from
  static QDELTA_CPU_INLINE void add(Real* to, Real factor, const Real* from, Index length) {
    for (Index at = 0; at < length; at += kLanes) {
      store(to + at, fma(Vec(factor), load(from + at), load(to + at)));
    }
  }

  /// The dot product, before its lanes are summed.
  static QDELTA_CPU_INLINE Vec products(const Real* a, const Real* b, Index length) {
    Vec total = zero();
    for (Index at = 0; at < length; at += kLanes) total = fma(load(a + at), load(b + at), total);
    return total;
  }
  static QDELTA_CPU_INLINE Real dot(const Real* a, const Real* b, Index length) {
    return sum(products(a, b, length));
  }

 private:
  template <int kBit, int... kLane>
  static QDELTA_CPU_INLINE void exchange(Vec& a, Vec& b, std::integer_sequence<int, kLane...>) {
    const Register first = a;
    const Register second = b;
    a = shuffle<((kLane & kBit) != 0 ? kLanes + kLane - kBit : kLane)...>(first, second);
    b = shuffle<((kLane & kBit) != 0 ? kLanes + kLane : kLane + kBit)...>(first, second);
  }

  template <int... kLane>
  static QDELTA_CPU_INLINE void deinterleave(Vec& a, Vec& b, std::integer_sequence<int, kLane...>) {
    const Register first = a;
    a = shuffle<(2 * kLane)...>(first, b);
    b = shuffle<(2 * kLane + 1)...>(first, b);
  }

  template <int... kLane>
  static QDELTA_CPU_INLINE void interleave(Vec& a, Vec& b, std::integer_sequence<int, kLane...>) {
    const Register even = a;
    a = shuffle<(kLane % 2 * kLanes + kLane / 2)...>(even, b);
    b = shuffle<(kLane % 2 * kLanes + (kLanes + kLane) / 2)...>(even, b);
  }

  // xsimd 8 has no shuffle of two vectors.
  template <int... kPick>
  static QDELTA_CPU_INLINE Register shuffle(Register a, Register b) {
#if !defined(QDELTA_VECTOR_INSTRUCTIONS)
    return {(kPick < kLanes ? a : b)[kPick % kLanes]...};
#elif defined(__clang__)
    return __builtin_shufflevector(a, b, kPick...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){kPick...});
#endif
  }
};

}  // namespace qdelta::detail
