// How a promise about the interface is written down. One that fails breaks users' code, so add to
// the pins, and take nothing away.
#pragma once

#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <utility>

#include "qdelta/core/tensor.hpp"
#include "support/test.hpp"

/// The expression compiles, and has exactly this type. It is never run, so the functions that hold
/// these are there only to name arguments.
#define PIN_CALL(Type, ...) static_assert(std::same_as<decltype(__VA_ARGS__), Type>)

namespace qdelta::test {

/// The enumerators are 0, 1, 2 and so on.
template <class Enum>
constexpr bool count_from_zero(std::initializer_list<Enum> enumerators) {
  int expected = 0;
  for (const Enum enumerator : enumerators) {
    if (static_cast<int>(enumerator) != expected++) return false;
  }
  return true;
}

/// What `name_of` calls the first enumerators.
template <class Enum>
std::string names_of(int count) {
  std::string names = name_of(Enum{});
  for (int value = 1; value < count; ++value)
    names.append(" ").append(name_of(static_cast<Enum>(value)));
  return names;
}

/// Walks an aggregate from its first field on. Designated initialisers need the order kept, and
/// plain ones need nothing put between, so a new field can only come at the end.
template <class Aggregate>
class Fields {
 public:
  static_assert(std::is_aggregate_v<Aggregate>);

  /// `start` is the size of the base class.
  explicit Fields(std::size_t start = 0) : end_(start) {}

  /// The next field has this type and default.
  template <class Type>
  Fields& next(Type Aggregate::*field, const std::type_identity_t<Type>& by_default) {
    next<Type>({field});
    INFO("the default of field " << count_);
    CHECK((blank_.*field == by_default));
    return *this;
  }

  /// The next fields have this type. Those that can be absent are that by default.
  template <class Type>
  Fields& next(std::initializer_list<Type Aggregate::*> fields) {
    for (const auto field : fields) {
      const Type& value = blank_.*field;
      INFO("field " << ++count_ << " of " << __PRETTY_FUNCTION__);
      const auto offset =
          reinterpret_cast<const char*>(&value) - reinterpret_cast<const char*>(&blank_);
      CHECK(offset == detail::round_up(static_cast<Index>(end_), alignof(Type)));
      end_ = static_cast<std::size_t>(offset) + sizeof(Type);
      if constexpr (std::is_class_v<Type> && std::is_constructible_v<bool, Type>) CHECK(!value);
    }
    return *this;
  }

 private:
  Aggregate blank_{};
  std::size_t end_;
  int count_ = 0;
};

}  // namespace qdelta::test
