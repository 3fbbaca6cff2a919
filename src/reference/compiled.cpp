#include "reference/compiled.hpp"

#include "qdelta/reference/executor.hpp"

namespace qdelta::runtime {

void Reference::run(const detail::Problem& problem) const { qdelta::Reference{}.run(problem); }

void Reference::run(const detail::BackwardProblem& problem) const {
  qdelta::Reference{}.run(problem);
}

}  // namespace qdelta::runtime
