#include "reference.hpp"

#include "qdelta/reference/executor.hpp"
#include "qdelta/reference/transposed_gram.hpp"

namespace qdelta::python {

void CompiledReference::run(const detail::Problem& problem) const {
  if (transposed_gram) return TransposedGram{}.run(problem);
  Reference{}.run(problem);
}

void CompiledReference::run(const detail::BackwardProblem& problem) const {
  if (transposed_gram) throw Error("variant", "none, to have gradients", "transposed-gram");
  Reference{}.run(problem);
}

}  // namespace qdelta::python
