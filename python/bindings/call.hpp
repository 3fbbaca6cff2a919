// The Python class `Call`, as the arguments of the C++ functions.
#pragma once

#include <initializer_list>
#include <string>

#include "arrays.hpp"
#include "qdelta/core/state.hpp"

namespace qdelta::python {

struct Call {
  explicit Call(const nb::tuple& fields);

  Arrays arrays;  ///< keeps the views alive, and takes more
  nb::object v;   ///< the array itself, which new results take after
  Inputs inputs;
  States states;  ///< with `initial` and `layout`
  Options options;
  bool reference = false;  ///< the method is "reference"
  bool transposed_gram = false;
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
