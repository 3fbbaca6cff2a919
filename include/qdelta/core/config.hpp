// The version, and the few macros that differ between compilers.
#pragma once

#include <cstdint>

#define QDELTA_VERSION_MAJOR 0
#define QDELTA_VERSION_MINOR 1
#define QDELTA_VERSION_PATCH 0

#ifdef __CUDACC__
#define QDELTA_HOST_DEVICE __host__ __device__
#else
#define QDELTA_HOST_DEVICE
#endif

// For small functions that kernels call. An out-of-line copy built for one instruction set could
// be picked by the linker for all of them.
#define QDELTA_INLINE QDELTA_HOST_DEVICE inline __attribute__((always_inline))

namespace qdelta {

/// Every size, stride and offset.
using Index = std::int64_t;

namespace detail {

QDELTA_INLINE constexpr Index min_of(Index a, Index b) { return a < b ? a : b; }
QDELTA_INLINE constexpr Index max_of(Index a, Index b) { return a < b ? b : a; }
QDELTA_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
QDELTA_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

}  // namespace detail
}  // namespace qdelta
