// What QDELTA_COMPILED leaves undefined, except the constructor that chooses the kernels. Only one
// file of a program may include this.
#pragma once

#include "qdelta/core/backward.hpp"
#include "qdelta/cpu/compiled.hpp"

// NOLINTBEGIN(misc-definitions-in-headers)
namespace qdelta::detail {

template Problem validate(const Inputs&, const States&, const MutableView&, const Options&, Device);
template BackwardProblem validate_backward(const Inputs&, const States&, const OutputGradients&,
                                           const InputGradients&, const Options&, Device);

CompiledCpu::CompiledCpu() : CompiledCpu(CpuOptions{}) {}
CompiledCpu::CompiledCpu(const CpuOptions& options, const KernelTable& kernels)
    : BasicCpu(options, kernels) {}

int CompiledCpu::threads() const { return BasicCpu::threads(); }

KernelChoice CompiledCpu::explain(const Problem& problem) const {
  return BasicCpu::explain(problem);
}
KernelChoice CompiledCpu::explain(const BackwardProblem& problem) const {
  return BasicCpu::explain(problem);
}

void CompiledCpu::run(const Problem& problem) { BasicCpu::run(problem); }
void CompiledCpu::run(const BackwardProblem& problem) { BasicCpu::run(problem); }

}  // namespace qdelta::detail
// NOLINTEND(misc-definitions-in-headers)
