// The reference executor, precompiled, because Eigen is slow to compile.
#pragma once

#include "qdelta/core/backward.hpp"

namespace qdelta::runtime {

/// Runs `qdelta::Reference`.
struct Reference {
  static constexpr Device device = Device::cpu;

  void run(const detail::Problem& problem) const;
  void run(const detail::BackwardProblem& problem) const;
};

}  // namespace qdelta::runtime
