// What the rules share in rewriting their tensors as those of the one recurrence.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "qdelta/core/backward.hpp"

namespace qdelta {

/// An executor whose memory the host can read, such as `Cpu` or `Reference`.
template <class T>
concept HostExecutor = Executor<T> &&(std::remove_cvref_t<T>::device == Device::cpu);

namespace detail {

/// Calls `visit(row, token, head, entry)` for each index of four axes.
template <class Visit>
void for_each_entry(const Dims& shape, const Visit& visit) {
  for (Index row = 0; row < shape[0]; ++row) {
    for (Index token = 0; token < shape[1]; ++token) {
      for (Index head = 0; head < shape[2]; ++head) {
        for (Index entry = 0; entry < shape[3]; ++entry) visit(row, token, head, entry);
      }
    }
  }
}

/// The type of the arithmetic, as `Precision` defines it.
inline DType working_type(const Options& options, std::initializer_list<View> tensors) {
  const auto is_f64 = [](const View& tensor) { return tensor && tensor.dtype == DType::f64; };
  const bool implied =
      options.precision == Precision::automatic && std::ranges::any_of(tensors, is_f64);
  return implied || options.precision == Precision::f64 ? DType::f64 : DType::f32;
}

inline void require_rank(const Named& argument, const char* symbols, int rank) {
  if (argument.tensor.rank() != rank)
    QDELTA_FAIL(argument.name, symbols, describe(argument.tensor));
}

inline void require_shape_if_given(const Named& argument, const char* symbols, const Dims& shape) {
  if (argument.tensor) require_shape(argument, symbols, shape);
}

/// A rule reads and writes these itself, so `forward` and `backward` do not see them all.
inline void require_sound(std::initializer_list<Named> read, std::initializer_list<Named> written) {
  for (const Named& argument : read) require_usable(argument, Device::cpu);
  for (const Named& argument : written) {
    require_usable(argument, Device::cpu);
    require_distinct_elements(argument);
    for (const Named& other : read) require_apart(argument, other.name, other.tensor);
    for (const Named* other = written.begin(); other != &argument; ++other) {
      require_apart(argument, other->name, other->tensor);
    }
  }
}

inline void require_plain_states(const States& states) {
  for (const Named& argument : {Named{"slots", states.slots},
                                {"snapshots", states.snapshots},
                                {"initial_slots", states.initial_slots},
                                {"snapshot_slots", states.snapshot_slots},
                                {"commit", states.commit}}) {
    require_absent(argument, "this rule takes only an initial and a final state");
  }
}

inline void copy_if_wanted(const View& from, const MutableView& to) {
  if (to) copy(from, to);
}

}  // namespace detail
}  // namespace qdelta
