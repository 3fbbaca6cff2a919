// Whether torch tensors can go to the kernels without the dispatcher.
#include "module.hpp"

namespace qdelta::python {
namespace {

/// Each is None, or has one of `types` exactly, needs no gradient if `recording`, and is not
/// negated lazily. The same loop in Python takes twice as long.
bool are_plain(const nb::tuple& tensors, const nb::tuple& types, bool recording) {
  static const nb::handle kRequiresGrad = PyUnicode_InternFromString("requires_grad");
  static const nb::handle kIsNeg = PyUnicode_InternFromString("is_neg");
  for (const nb::handle tensor : tensors) {
    if (tensor.is_none()) continue;
    bool known = false;
    for (const nb::handle type : types) known = known || tensor.type().is(type);
    if (!known || (recording && tensor.attr(kRequiresGrad).is(Py_True)) ||
        tensor.attr(kIsNeg)().is(Py_True))
      return false;
  }
  return true;
}

const Binding kPlain([](nb::module_& module) { module.def("are_plain", are_plain); });

}  // namespace
}  // namespace qdelta::python
