// The CPU executor: compiled for the includer's flags, or taken from the compiled library.
#pragma once

#include "qdelta/cpu/executor.hpp"

#ifdef QDELTA_COMPILED
#include "qdelta/cpu/compiled.hpp"
#endif
#if !defined(QDELTA_COMPILED) || defined(QDELTA_IMPLEMENTATION)
#include "qdelta/cpu/kernels.hpp"
#endif

namespace qdelta {

#ifdef QDELTA_COMPILED
using Cpu = detail::CompiledCpu;
#else
/// Uses the best instruction set that the compiler was allowed, so build with -march=native or
/// the like. In a program that links `qdelta::compiled`, it chooses at run time instead.
using Cpu = BasicCpu<detail::cpu::Kernels<detail::NativeIsa> >;
#endif

}  // namespace qdelta
