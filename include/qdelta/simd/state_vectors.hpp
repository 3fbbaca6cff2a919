// Loads and stores for a step that works on a state in its own storage type.
#pragma once

#include "qdelta/simd/convert.hpp"

namespace qdelta::detail {

/// A state is read and written in groups of `kVectors` vectors, whose lanes may be in another order
/// than the elements are in memory.
template <class S, class Stored>
struct StateVectors {
  using Vec = typename S::Vec;
  static constexpr int kVectors = 1;

  static QDELTA_CPU_INLINE void load(const Stored* from, Vec* to) {
    to[0] = Convert<S>::load(from);
  }
  static QDELTA_CPU_INLINE void store(Stored* to, const Vec* from) {
    Convert<S>::store(to, from[0]);
  }

  static QDELTA_CPU_INLINE void to_lane_order(Vec*) {}
  static QDELTA_CPU_INLINE void to_memory_order(Vec*) {}
  static QDELTA_CPU_INLINE Vec as_operand(Vec value) { return value; }
};

#ifdef QDELTA_VECTOR_INSTRUCTIONS
/// A 32-bit lane holds two bf16 numbers. One vector takes the even ones and the other the odd ones,
/// so that widening and narrowing move nothing between lanes.
template <class S>
struct StateVectors<S, bf16> {
  using Vec = typename S::Vec;
  static constexpr int kVectors = 2;

  static QDELTA_CPU_INLINE void load(const bf16* from, Vec* to) {
    Words pairs;
    std::memcpy(&pairs, from, sizeof pairs);
    to[0] = Register(pairs << 16);
    to[1] = Register(pairs & kUpperHalf);
  }

  /// Keeps a NaN only if its lower half is zero, as it is if it came from `load` or `as_operand`.
  static QDELTA_CPU_INLINE void store(bf16* to, const Vec* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    // With the upper halves in one vector and the lower in another, both are rounded at once.
    const auto even = Words(Register(from[0]));
    const auto odd = Words(Register(from[1]));
    const __m256i upper = _mm256_blend_epi16(__m256i(even >> 16), __m256i(odd), 0xaa);
    const __m256i lower = _mm256_blend_epi16(__m256i(even), __m256i(odd << 16), 0xaa);
    const __m256i untied =
        _mm256_subs_epu16(lower, _mm256_andnot_si256(upper, _mm256_set1_epi16(1)));
    const __m256i pairs = _mm256_sub_epi16(upper, _mm256_cmpgt_epi16(__m256i{}, untied));
#else
    const Words pairs = (rounded(from[0]) >> 16) | (rounded(from[1]) & kUpperHalf);
#endif
    std::memcpy(static_cast<void*>(to), &pairs, sizeof pairs);
  }

  static QDELTA_CPU_INLINE void to_lane_order(Vec* pair) { S::deinterleave(pair[0], pair[1]); }
  static QDELTA_CPU_INLINE void to_memory_order(Vec* pair) { S::interleave(pair[0], pair[1]); }

  /// Replaces any NaN by the default one. Results inherit its bits, which spares `store` a test.
  static QDELTA_CPU_INLINE Vec as_operand(Vec value) {
    return xsimd::select(xsimd::isnan(value), Vec(__builtin_nanf("")), value);
  }

 private:
  using Register = typename S::Register;
  using Words = typename Lanes<std::uint32_t, S::kLanes>::Type;
  static constexpr std::uint32_t kUpperHalf = 0xffff0000U;

  /// To nearest even, in the upper half.
  static QDELTA_CPU_INLINE Words rounded(Vec value) {
    const auto bits = Words(Register(value));
    return bits + 0x7fffU + ((bits >> 16) & 1U);
  }
};
#endif

}  // namespace qdelta::detail
