// The CPU executor with precompiled kernels, chosen at run time.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "qdelta/cpu/compiled.hpp"
#include "runtime/kernel_table.hpp"

namespace qdelta::runtime {

using Cpu = detail::CompiledCpu;

/// Those that this processor and its operating system can run, best first.
std::vector<std::string> instruction_sets();

/// Those of the named instruction set; else of the one in the environment variable QDELTA_ISA; else
/// of the best. Throws `Error` for one that cannot run here.
const KernelTable& kernels(std::string_view instruction_set = {});

/// An executor with those kernels.
Cpu cpu(const CpuOptions& options = {}, std::string_view instruction_set = {});

}  // namespace qdelta::runtime
