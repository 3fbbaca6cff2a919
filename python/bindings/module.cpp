// The module, and its exception.
#include "module.hpp"

#include <vector>

#include "qdelta/core/arguments.hpp"
#include "qdelta/core/config.hpp"

namespace qdelta::python {
namespace {

std::vector<void (*)(nb::module_&)>& bindings() {
  static std::vector<void (*)(nb::module_&)> all;
  return all;
}

PyObject* error_type = nullptr;

void bind_error(nb::module_& module) {
  error_type = PyErr_NewExceptionWithDoc(
      "qdelta.Error", "A bad argument, which the message names. Nothing has been written.",
      PyExc_ValueError, nullptr);
  if (error_type == nullptr) throw nb::python_error();
  module.attr("Error") = nb::handle(error_type);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      PyErr_SetString(error_type, detail::message_in(&detail::Argument::python, error).c_str());
    }
  });
}

}  // namespace

void raise_error(const std::string& message) {
  PyErr_SetString(error_type, message.c_str());
  throw nb::python_error();
}

Binding::Binding(void (*bind)(nb::module_&)) { bindings().push_back(bind); }

}  // namespace qdelta::python

NB_MODULE(_native, native) {
  native.attr("version") =
      nanobind::str("{}.{}.{}")
          .format(QDELTA_VERSION_MAJOR, QDELTA_VERSION_MINOR, QDELTA_VERSION_PATCH);
  qdelta::python::bind_error(native);
  for (const auto bind : qdelta::python::bindings()) bind(native);
}
