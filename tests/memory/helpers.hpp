// What the tests of the memory analysis share.
#pragma once

#include "qdelta/check/distance.hpp"
#include "qdelta/check/generate.hpp"
#include "qdelta/memory.hpp"
#include "reference/compiled.hpp"
#include "support/test.hpp"

namespace qdelta::test {

using memory::Head;
using memory::Matrix;
using memory::Write;

inline double error_of(const Matrix& got, const Matrix& want) {
  return relative_error(view(got), view(want));
}

/// Two sequences of 20 tokens, with two heads of 5 × 3.
inline Recipe small_recipe(Rule rule = Rule::qdelta, std::uint64_t offset = 0) {
  return {.rule = rule,
          .batch = 2,
          .tokens = 20,
          .key_dim = 5,
          .value_dim = 3,
          .dtype = DType::f64,
          .seed = seed() + offset};
}

inline Head head_of(const Case& c, const memory::Place& place = {}) {
  return {c.inputs(), c.states(), place};
}

}  // namespace qdelta::test
