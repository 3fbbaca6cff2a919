// New arrays for a call's results. Making them in Python would cost as much as a small call.
#pragma once

#include "call.hpp"

namespace qdelta::python {

/// An uninitialised array of v's kind and on its device, and a view of it.
struct Result {
  nb::object array;
  MutableView view;
};

/// In v's type.
Result new_output(Call& call);

/// In f32, or in f64 if v or the initial state is.
Result new_state(Call& call);

}  // namespace qdelta::python
