#include "reference/compiled.hpp"

#include "qdelta/reference/executor.hpp"

namespace qdelta::runtime {

void Reference::run(const detail::Problem& problem) const { qdelta::Reference{}.run(problem); }

void Reference::run(const detail::BackwardProblem& problem) const {
  qdelta::Reference{}.run(problem);
}

KernelChoice Reference::explain(const detail::Problem& problem) {
  return qdelta::Reference::explain(problem);
}

KernelChoice Reference::explain(const detail::BackwardProblem& problem) {
  return qdelta::Reference::explain(problem);
}

}  // namespace qdelta::runtime
