// Takes the place of the compiled library, in the one file that defines QDELTA_IMPLEMENTATION.
#pragma once

#ifndef QDELTA_COMPILED
#error "QDELTA_IMPLEMENTATION needs QDELTA_COMPILED, in every file of the program"
#endif

#include "qdelta/cpu/compiled_members.hpp"
#include "qdelta/cpu/kernels.hpp"

namespace qdelta::detail {

// NOLINTNEXTLINE(misc-definitions-in-headers)
CompiledCpu::CompiledCpu(const CpuOptions& options)
    : CompiledCpu(options, table_of<cpu::Kernels<NativeIsa>>()) {}

}  // namespace qdelta::detail
