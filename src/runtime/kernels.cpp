// Compiled once for each instruction set, with its flags and the name of its table.
#include "qdelta/cpu/kernels.hpp"

#include "runtime/kernel_table.hpp"

namespace qdelta::runtime {

using Native = detail::cpu::Kernels<detail::NativeIsa>;

// Constant, because a start-up initialiser would run this unit's instructions on any processor.
constinit const KernelTable QDELTA_KERNEL_TABLE = detail::table_of<Native>();

}  // namespace qdelta::runtime
