// Which processor with AVX-512 this is, for choices that the instruction set does not decide.
#pragma once

#include "qdelta/core/config.hpp"

#if defined(QDELTA_VECTOR_INSTRUCTIONS) && defined(__AVX512F__)
#include <cpuid.h>
#endif

namespace qdelta::detail {

inline constexpr unsigned kZen5Family = 0x1a;

/// The family of an AMD processor. It is 0 for any other, and in a build without AVX-512.
/// It is a template on the kernel's `Simd`, so that no two instruction sets share its code.
template <class S>
unsigned amd_family() {
#if defined(QDELTA_VECTOR_INSTRUCTIONS) && defined(__AVX512F__)
  static const unsigned family = [] {
    unsigned a = 0, b = 0, c = 0, d = 0;
    const bool is_amd = __get_cpuid(0, &a, &b, &c, &d) != 0 && b == signature_AMD_ebx;
    if (!is_amd || __get_cpuid(1, &a, &b, &c, &d) == 0) return 0U;
    return (a >> 8 & 0xfU) + (a >> 20 & 0xffU);  // the base family and the extended one
  }();
  return family;
#else
  return 0;
#endif
}

}  // namespace qdelta::detail
