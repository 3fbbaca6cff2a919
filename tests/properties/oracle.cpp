// The reference, compiled once for all the tests that need it.
#include "properties/cases.hpp"
#include "qdelta/reference/executor.hpp"

namespace qdelta::test {

Results expected(const Case& c) { return evaluate(Reference{}, c); }

Gradients expected_gradients(const Case& c, const OutputGradients& given) {
  Gradients gradients = c.blank_gradients(DType::f64);
  backward(Reference{}, c.inputs(), c.states(), given, gradients.views());
  return gradients;
}

}  // namespace qdelta::test
