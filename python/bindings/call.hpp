// The Python class `Call`, as the arguments of the C++ functions.
#pragma once

#include <initializer_list>
#include <string>

#include "arrays.hpp"
#include "qdelta/core/gradients.hpp"
#include "qdelta/core/state.hpp"

namespace qdelta::python {

/// Each argument is found by its Python name in the table of core/arguments.hpp.
struct Call {
  /// From the fields of a named tuple.
  explicit Call(const nb::tuple& fields);
  /// And from `more`, a dict or None. Here the arrays have to be all NumPy's or all torch's,
  /// because a mixture would lose gradients without a word.
  Call(const nb::tuple& fields, nb::handle more);

  Inputs inputs;
  States states;
  Options options;
  MutableView out{};
  OutputGradients given{};
  InputGradients wanted{};

  // What only Python has.
  bool reference = false;  ///< the method is "reference"
  bool transposed_gram = false;
  int threads = 0;
  nb::handle out_dtype = Py_None;
  View source{};  ///< the pool that `advance` reads, if it is not the one that it writes

  Arrays arrays;  ///< keeps the views alive, and takes more
  nb::handle q;   ///< the arrays themselves, which new ones take after
  nb::handle v;
  bool one_library = false;  ///< refuse an array that is not of q's library
};

/// The enumerator whose name `value` is, of `names` in their order.
template <class Enum, class Names = std::initializer_list<const char*>>
Enum choice(const char* argument, nb::handle value, const Names& names) {
  int index = 0;
  for (const char* name : names) {
    if (nb::isinstance<nb::str>(value) &&
        PyUnicode_CompareWithASCIIString(value.ptr(), name) == 0) {
      return static_cast<Enum>(index);
    }
    ++index;
  }
  std::string expected;
  for (const char* name : names) expected.append(expected.empty() ? "one of " : ", ").append(name);
  throw Error(argument, expected, nb::repr(value).c_str());
}

template <class T>
T scalar(const char* argument, nb::handle value, const char* expected) {
  T result{};
  if (!nb::try_cast(value, result)) throw Error(argument, expected, nb::repr(value).c_str());
  return result;
}

}  // namespace qdelta::python
