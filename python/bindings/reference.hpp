// `Reference`, compiled once, so that other files need not include Eigen.
#pragma once

#include "qdelta/core/explain.hpp"

namespace qdelta::python {

struct CompiledReference {
  static constexpr Device device = Device::cpu;
  bool transposed_gram = false;  ///< run `TransposedGram` instead

  template <class Problem>
  [[nodiscard]] KernelChoice explain(const Problem& /*problem*/) const {
    if (transposed_gram) return {"transposed-gram", Method::chunked, 0, "the variant asks for it"};
    return {"reference", Method::recurrent, 0, "the method asks for it"};
  }

  void run(const detail::Problem& problem) const;
  void run(const detail::BackwardProblem& problem) const;
};

}  // namespace qdelta::python
