// The module, and its exception.
#include "module.hpp"

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "qdelta/core/config.hpp"
#include "qdelta/core/error.hpp"

namespace qdelta::python {
namespace {

std::vector<void (*)(nb::module_&)>& bindings() {
  static std::vector<void (*)(nb::module_&)> all;
  return all;
}

/// The message, with each argument under the name that it has in Python.
std::string with_python_names(std::string message) {
  constexpr std::pair<std::string_view, std::string_view> kNames[] = {
      {"log_decay", "g"}, {"lambda", "lam"}, {"raw.decay", "alpha"}, {"raw.", ""}};
  for (const auto& [from, to] : kNames) {
    for (auto at = message.find(from); at != std::string::npos; at = message.find(from, at)) {
      message.replace(at, from.size(), to);
    }
  }
  return message;
}

void bind_error(nb::module_& module) {
  PyObject* type = PyErr_NewExceptionWithDoc(
      "qdelta.Error", "A bad argument, which the message names. Nothing has been written.",
      PyExc_ValueError, nullptr);
  if (type == nullptr) throw nb::python_error();
  module.attr("Error") = nb::steal(type);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* error_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Error& error) {
          PyErr_SetString(static_cast<PyObject*>(error_type),
                          with_python_names(error.what()).c_str());
        }
      },
      type);
}

}  // namespace

Binding::Binding(void (*bind)(nb::module_&)) { bindings().push_back(bind); }

}  // namespace qdelta::python

NB_MODULE(_native, native) {
  native.attr("version") =
      nanobind::str("{}.{}.{}")
          .format(QDELTA_VERSION_MAJOR, QDELTA_VERSION_MINOR, QDELTA_VERSION_PATCH);
  qdelta::python::bind_error(native);
  for (const auto bind : qdelta::python::bindings()) bind(native);
}
