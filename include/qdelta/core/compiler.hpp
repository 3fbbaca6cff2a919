// What qdelta asks of a compiler beyond standard C++, and what stands in where it is missing.
// Vector types, intrinsics and assembly are in simd/, under QDELTA_VECTOR_INSTRUCTIONS.
#pragma once

#include <cstdint>

// Define QDELTA_PORTABLE to get the standard C++ from any compiler.
#if defined(__GNUC__) && !defined(QDELTA_PORTABLE)

#define QDELTA_GNU_EXTENSIONS 1
#if defined(__SSE2__) || defined(__aarch64__)
#define QDELTA_VECTOR_INSTRUCTIONS 1
#endif

#define QDELTA_ALWAYS_INLINE __attribute__((always_inline))
// For code that has many callers and takes little of their time, so that it is compiled once.
#define QDELTA_NEVER_INLINE __attribute__((noinline))
// Tiles stay in registers only if the loops over them are unrolled, which -O2 does not promise.
#define QDELTA_UNROLL _Pragma("GCC unroll 16")
// For long loops with short bodies.
#define QDELTA_UNROLL_BY_4 _Pragma("GCC unroll 4")
#define QDELTA_PREFETCH_TO_L1(address) __builtin_prefetch(address, 0, 3)
#define QDELTA_PREFETCH_TO_L2(address) __builtin_prefetch(address, 0, 2)

#else

#define QDELTA_ALWAYS_INLINE
#define QDELTA_NEVER_INLINE
#define QDELTA_UNROLL
#define QDELTA_UNROLL_BY_4
#define QDELTA_PREFETCH_TO_L1(address) static_cast<void>(address)
#define QDELTA_PREFETCH_TO_L2(address) static_cast<void>(address)

#endif

#ifdef __CUDACC__
#define QDELTA_HOST_DEVICE __host__ __device__
#else
#define QDELTA_HOST_DEVICE
#endif

#ifdef __NVCC__
#pragma nv_diag_suppress 1675  // nvcc does not know "GCC unroll", and hands it to the host compiler
#endif

// For small functions that kernels call. An out-of-line copy built for one instruction set could
// be picked by the linker for all of them.
#define QDELTA_INLINE QDELTA_HOST_DEVICE inline QDELTA_ALWAYS_INLINE
// The same for the CPU alone: device code may not even name a vector type.
#define QDELTA_CPU_INLINE inline QDELTA_ALWAYS_INLINE
#define QDELTA_INLINE_LAMBDA QDELTA_ALWAYS_INLINE

namespace qdelta::detail {

/// Multiplies by `factor`, and returns whether that overflowed. Both are positive.
inline bool multiply_overflows(std::int64_t& product, std::int64_t factor) {
#ifdef QDELTA_GNU_EXTENSIONS
  return __builtin_mul_overflow(product, factor, &product);
#else
  if (product > INT64_MAX / factor) return true;
  product *= factor;
  return false;
#endif
}

}  // namespace qdelta::detail
