// `Reference`, compiled once, so that other files need not include Eigen.
#pragma once

#include "qdelta/core/problem.hpp"

namespace qdelta::python {

struct CompiledReference {
  static constexpr Device device = Device::cpu;
  bool transposed_gram = false;  ///< run `TransposedGram` instead

  void run(const detail::Problem& problem) const;
  void run(const detail::BackwardProblem& problem) const;
};

}  // namespace qdelta::python
