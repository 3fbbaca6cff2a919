// One instruction set's kernels, behind function pointers.
#pragma once

#include <cstddef>

#include "qdelta/cpu/task.hpp"

namespace qdelta::detail {

/// Has the members of `cpu::Kernels`.
struct KernelTable {
  const char* (*name)();
  Index (*vector_bytes)();
  bool (*has_matrix_unit)();
  Index (*forward)(const Problem&, const cpu::Task&, std::byte*);
  Index (*backward)(const BackwardProblem&, const cpu::BackwardTask&, std::byte*);
};

template <class Kernels>
constexpr KernelTable table_of() {
  return {&Kernels::name, &Kernels::vector_bytes, &Kernels::has_matrix_unit, &Kernels::forward,
          &Kernels::backward};
}

}  // namespace qdelta::detail
