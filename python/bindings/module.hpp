// How a source file adds its functions to qdelta._native, and finds those of other modules.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

namespace qdelta::python {

namespace nb = nanobind;

/// Define one at namespace scope, and `bind` runs when the module is imported.
struct Binding {
  explicit Binding(void (*bind)(nb::module_&));
};

/// Raises `qdelta.Error`. A C++ `Error` becomes one by itself, with Python's names in it.
[[noreturn]] void raise_error(const std::string& message);

/// `module.name`, looked up once and kept for the life of the process.
inline nb::handle imported(nb::handle& kept, const char* module, const char* name) {
  if (!kept.is_valid()) kept = nb::object(nb::module_::import_(module).attr(name)).release();
  return kept;
}

}  // namespace qdelta::python
