// Catch2 in version 2 or 3, and the seed of the tests.
#pragma once

#if QDELTA_CATCH_VERSION >= 3
#include <catch2/catch_approx.hpp>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_all.hpp>
#include <catch2/matchers/catch_matchers_all.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include <cstdint>
#include <string>

namespace qdelta::test {

#if QDELTA_CATCH_VERSION >= 3
using Catch::Approx;
#else
using Catch::Detail::Approx;
#endif

/// Matches a string that holds `part`, as in `CHECK_THROWS_WITH(call(), contains("beta"))`.
inline auto contains(const std::string& part) {
#if QDELTA_CATCH_VERSION >= 3
  return Catch::Matchers::ContainsSubstring(part);
#else
  return Catch::Matchers::Contains(part);
#endif
}

/// Sanitizers reserve terabytes of addresses, and end a program whose allocation fails.
inline constexpr bool kMemoryCanRunOut = QDELTA_SANITIZED == 0;

/// QDELTA_SEED from the environment, or a fixed number. A failing run prints it.
std::uint64_t seed();

/// Ends the program in the way that CTest reports as skipped.
[[noreturn]] void skip_all(const std::string& reason);

}  // namespace qdelta::test
