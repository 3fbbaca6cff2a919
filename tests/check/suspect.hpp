// A kernel such as a user might write, correct or with one bug. It shares no code with the checker
// or the reference, and gets its bugs the way real kernels do: in the middle of its own loops.
#pragma once

#include <string>

#include "qdelta/check/case.hpp"

namespace qdelta::test {

struct Suspect {
  std::string bug{};     ///< none if empty; several are joined by "+"
  Index chunk = 64;      ///< 0 for the token loop
  bool inverse = false;  ///< forms (I + A)⁻¹ and rounds it, instead of substituting
  bool last_chunk_only = false;

  /// Sums in float, or in double for f64 input. In a chunk, factors are rounded to the type of v.
  Results operator()(const Case& c) const;
};

}  // namespace qdelta::test
