// The CPU executor of the compiled library, which chooses its kernels at run time.
#pragma once

#include "qdelta/cpu/executor.hpp"
#include "qdelta/cpu/kernel_table.hpp"

namespace qdelta::detail {

/// Declares again the members that are slow to compile or depend on OpenMP, so that the library
/// holds them.
class CompiledCpu : public BasicCpu<KernelTable> {
 public:
  /// With the instruction set in the environment variable QDELTA_ISA, or else the best. Without the
  /// library, with that of the file that defines QDELTA_IMPLEMENTATION.
  CompiledCpu();
  explicit CompiledCpu(const CpuOptions& options);
  CompiledCpu(const CpuOptions& options, const KernelTable& kernels);

  [[nodiscard]] int threads() const;
  [[nodiscard]] KernelChoice explain(const Problem& problem) const;
  [[nodiscard]] KernelChoice explain(const BackwardProblem& problem) const;
  void run(const Problem& problem);
  void run(const BackwardProblem& problem);
};

}  // namespace qdelta::detail
