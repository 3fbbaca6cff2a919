// One instruction set's kernels, behind function pointers.
#pragma once

#include <cstddef>

#include "qdelta/cpu/task.hpp"

namespace qdelta::runtime {

/// Has the members of `detail::cpu::Kernels`.
struct KernelTable {
  const char* (*name)();
  Index (*vector_bytes)();
  bool (*has_matrix_unit)();
  Index (*forward)(const detail::Problem&, const detail::cpu::Task&, std::byte*);
  Index (*backward)(const detail::BackwardProblem&, const detail::cpu::BackwardTask&, std::byte*);
};

// kernels.cpp is compiled once for each.
extern const KernelTable sse2_kernels;
extern const KernelTable avx2_kernels;
extern const KernelTable avx512_kernels;
extern const KernelTable neon_kernels;

}  // namespace qdelta::runtime
