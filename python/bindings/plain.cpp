// Whether torch tensors can go to the kernels without the dispatcher.
#include "arrays.hpp"

namespace qdelta::python {
namespace {

/// For the tensors in a call and among the values of `more`: None if one has none of `plain_types`
/// exactly, and else whether one needs a gradient. In Python this takes several times as long.
nb::object need_gradient(const nb::tuple& call, const nb::dict& more, const nb::tuple& plain_types,
                         bool recording) {
  static const nb::handle kRequiresGrad = PyUnicode_InternFromString("requires_grad");
  bool plain = true;
  bool needed = false;
  const auto look_at = [&](nb::handle value) {
    if (value.is_none() || !is_torch(value)) return;
    bool known = false;
    for (const nb::handle type : plain_types) known = known || value.type().is(type);
    plain = plain && known;
    needed = needed || (plain && recording && value.attr(kRequiresGrad).is(Py_True));
  };
  for (const nb::handle value : call) look_at(value);
  for (const auto& [name, value] : more) look_at(value);
  return plain ? nb::object(nb::bool_(needed)) : nb::none();
}

const Binding kPlain([](nb::module_& module) { module.def("need_gradient", need_gradient); });

}  // namespace
}  // namespace qdelta::python
