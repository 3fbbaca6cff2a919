// What the headers leave to the library when QDELTA_COMPILED is defined.
#include "qdelta/cpu/compiled.hpp"

#include "qdelta/core/backward.hpp"
#include "runtime/runtime.hpp"

namespace qdelta::detail {

template Problem validate(const Inputs&, const States&, const MutableView&, const Options&, Device);
template BackwardProblem validate_backward(const Inputs&, const States&, const OutputGradients&,
                                           const InputGradients&, const Options&, Device);

CompiledCpu::CompiledCpu() : CompiledCpu(CpuOptions{}) {}
CompiledCpu::CompiledCpu(const CpuOptions& options) : CompiledCpu(runtime::cpu(options)) {}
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
