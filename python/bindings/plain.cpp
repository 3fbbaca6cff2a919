// Whether torch tensors can go to the kernels without the dispatcher.
#include "arrays.hpp"

namespace qdelta::python {
namespace {

/// For the tensors among `values`: None if one has none of `plain_types` exactly, and else whether
/// one needs a gradient. The same loop in Python takes several times as long.
nb::object need_gradient(const nb::tuple& values, const nb::tuple& plain_types, bool recording) {
  static const nb::handle kRequiresGrad = PyUnicode_InternFromString("requires_grad");
  bool needed = false;
  for (const nb::handle value : values) {
    if (value.is_none() || !is_torch(value)) continue;
    bool plain = false;
    for (const nb::handle type : plain_types) plain = plain || value.type().is(type);
    if (!plain) return nb::none();
    needed = needed || (recording && value.attr(kRequiresGrad).is(Py_True));
  }
  return nb::bool_(needed);
}

const Binding kPlain([](nb::module_& module) { module.def("need_gradient", need_gradient); });

}  // namespace
}  // namespace qdelta::python
