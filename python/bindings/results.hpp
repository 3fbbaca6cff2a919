// New arrays for a call. Making them in Python would cost as much as a small call.
#pragma once

#include "call.hpp"

namespace qdelta::python {

// Each is uninitialised, of v's library and on its device.

/// Sets `call.out`, in `out_dtype` or else in v's type.
nb::object new_output(Call& call);

/// Sets `call.states.final`, in f32, or in f64 if v or the initial state is.
nb::object new_state(Call& call);

/// Bytes from torch's allocator, which live as long as `call`.
void* new_bytes(Call& call, Index count);

/// Touching a new tensor in pages of 4 KiB takes a fifth as long as computing it. NumPy asks for
/// huge pages by itself, and torch does not. Only a hint.
void prefer_huge_pages(const View& view);

}  // namespace qdelta::python
