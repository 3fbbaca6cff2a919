// How a source file adds its functions to qdelta._native.
#pragma once

#include <nanobind/nanobind.h>

namespace qdelta::python {

namespace nb = nanobind;

/// Define one at namespace scope, and `bind` runs when the module is imported.
struct Binding {
  explicit Binding(void (*bind)(nb::module_&));
};

}  // namespace qdelta::python
