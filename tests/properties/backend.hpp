// What the property tests need from an executor. Each program that links them defines `backends`.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "qdelta/core/backward.hpp"

namespace qdelta::test {

/// Takes host views, of any strides.
struct Backend {
  std::string name;
  std::function<void(const Inputs&, const States&, const MutableView&, const Options&)> forward;
  std::function<void(const Inputs&, const States&, const OutputGradients&, const InputGradients&,
                     const Options&)>
      backward{};  ///< empty if it has none

  /// Head sizes that it has kernels of its own for. Half of the cases use them.
  std::vector<Index> tuned_sizes{};
  /// Whether bf16 and fp16 inputs make it round operands to that type, as tensor cores do.
  bool rounds_operands = false;
  /// Cases for each property.
  int cases = 60;
};

std::vector<Backend>& backends();

}  // namespace qdelta::test
