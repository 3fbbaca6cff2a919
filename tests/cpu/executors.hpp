// The executors behind the names of the backends.
#pragma once

#include "runtime/runtime.hpp"

namespace qdelta::test {

/// "emulated tiles", and "amx" if this processor has it.
std::vector<std::string> matrix_units();

/// For the name of an instruction set or of a matrix unit.
runtime::Cpu executor_named(const std::string& name, int threads);

}  // namespace qdelta::test
