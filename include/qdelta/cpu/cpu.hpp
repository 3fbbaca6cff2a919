// The CPU executor, compiled for the includer's flags.
#pragma once

#include "qdelta/cpu/executor.hpp"
#include "qdelta/cpu/kernels.hpp"

namespace qdelta {

/// Uses the best instruction set that the compiler was allowed, so build with -march=native or
/// the like. The C library, the program and the Python package choose at run time instead.
using Cpu = BasicCpu<detail::cpu::Kernels<detail::NativeIsa>>;

}  // namespace qdelta
