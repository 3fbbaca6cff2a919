// The reference executor, precompiled, because Eigen is slow to compile.
#pragma once

#include "qdelta/core/explain.hpp"

namespace qdelta::runtime {

/// Runs `qdelta::Reference`.
struct Reference {
  static constexpr Device device = Device::cpu;

  void run(const detail::Problem& problem) const;
  void run(const detail::BackwardProblem& problem) const;
  [[nodiscard]] static KernelChoice explain(const detail::Problem& problem);
  [[nodiscard]] static KernelChoice explain(const detail::BackwardProblem& problem);
};

}  // namespace qdelta::runtime
