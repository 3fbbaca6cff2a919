// The version, and the integer type of sizes.
#pragma once

#include <cstdint>

#include "qdelta/core/compiler.hpp"

#define QDELTA_VERSION_MAJOR 0
#define QDELTA_VERSION_MINOR 1
#define QDELTA_VERSION_PATCH 0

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
