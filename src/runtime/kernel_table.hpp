// The kernels of each instruction set.
#pragma once

#include "qdelta/cpu/kernel_table.hpp"

namespace qdelta::runtime {

using detail::KernelTable;

// kernels.cpp is compiled once for each.
extern const KernelTable sse2_kernels;
extern const KernelTable avx2_kernels;
extern const KernelTable avx512_kernels;
extern const KernelTable neon_kernels;

}  // namespace qdelta::runtime
