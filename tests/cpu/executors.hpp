// The executors behind the names of the backends.
#pragma once

#include "runtime/runtime.hpp"

namespace qdelta::test {

/// "emulated tiles" and "emulated dot products", and those of "amx" and "avx512-bf16" that this
/// processor has.
std::vector<std::string> matrix_units();

/// For the name of an instruction set or of a matrix unit, or "" for the best instruction set.
runtime::KernelTable kernels_named(const std::string& name);
runtime::Cpu executor_named(const std::string& name, int threads);

}  // namespace qdelta::test
