// The executor for CUDA tensors.
#pragma once

#include "qdelta/core/problem.hpp"

namespace qdelta::python {

/// Queues work on a stream of a device, which need not be the current one.
struct OnCuda {
  static constexpr Device device = Device::cuda;
#ifdef QDELTA_WITH_CUDA
  static constexpr bool kBuilt = true;
#else
  static constexpr bool kBuilt = false;
#endif

  int ordinal;
  void* stream;

  void run(const detail::Problem& problem) const;
  void run(const detail::BackwardProblem& problem) const;
};

}  // namespace qdelta::python
