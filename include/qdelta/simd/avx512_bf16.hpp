// AVX-512 BF16: rounding to pairs of bf16, and their dot products in vector registers.
//
// This is assembly, so that a unit built for plain AVX-512 can use it where the processor has it.
#pragma once

#include "qdelta/simd/processor.hpp"
#include "qdelta/simd/vector.hpp"

#if defined(QDELTA_VECTOR_INSTRUCTIONS) && defined(__AVX512BW__)
#define QDELTA_HAS_AVX512_BF16 1

#include <cpuid.h>

namespace qdelta::detail {

/// A vector of pairs has two bf16 in the place of each float.
template <class S>
struct Avx512Bf16 {
  using Vec = typename S::Vec;

  static bool available() {
    constexpr unsigned kBf16 = 1U << 5;  // in EAX of leaf 7.1
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) != 0 && (a & kBf16) != 0;
  }

  /// AMD's cores start a dot product as often as an FMA, and Intel's at most half as often.
  static bool beats_fma() {
    static const bool beats = amd_family<S>() != 0 && available();
    return beats;
  }

  /// Rounds two vectors, and keeps their entries in order: each pair has two neighbours.
  static QDELTA_CPU_INLINE Vec pair_neighbours(Vec first, Vec second) {
    __m512 pairs;
    __asm__("vcvtne2ps2bf16 %2, %1, %0" : "=v"(pairs) : "v"(__m512(second)), "v"(__m512(first)));
    return pairs;
  }

  /// Rounds two vectors. Each lane of the result has the pair of their entries in that lane.
  static QDELTA_CPU_INLINE Vec pair_lanes(Vec first, Vec second) {
    const __m512i order =
        _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6,
                         21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    const __m512i halves = _mm512_castps_si512(pair_neighbours(first, second));
    return _mm512_castsi512_ps(_mm512_permutexvar_epi16(order, halves));
  }

  /// Takes two vectors of pairs, and leaves their first numbers in `a` and their second in `b`.
  static QDELTA_CPU_INLINE void split_pairs(Vec& a, Vec& b) {
    const __m512i firsts =
        _mm512_set_epi16(62, 60, 58, 56, 54, 52, 50, 48, 46, 44, 42, 40, 38, 36, 34, 32, 30, 28, 26,
                         24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
    const __m512i seconds = _mm512_or_si512(firsts, _mm512_set1_epi16(1));
    const __m512i low = _mm512_castps_si512(a);
    const __m512i high = _mm512_castps_si512(b);
    a = _mm512_castsi512_ps(_mm512_permutex2var_epi16(low, firsts, high));
    b = _mm512_castsi512_ps(_mm512_permutex2var_epi16(low, seconds, high));
  }

  /// sum + a · b in each lane, where · is the dot product of two pairs.
  static QDELTA_CPU_INLINE Vec add_dot(Vec a, Vec b, Vec sum) {
    __m512 total = sum;
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(__m512(a)), "v"(__m512(b)));
    return total;
  }
};

}  // namespace qdelta::detail

#endif
