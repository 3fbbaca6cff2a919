// The CUDA backend, precompiled, for code that is built without nvcc.
#pragma once

#include <cstddef>
#include <limits>
#include <memory>
#include <string>

#include "qdelta/core/explain.hpp"
#include "qdelta/core/workspace.hpp"
#include "qdelta/cuda/error.hpp"

namespace qdelta {

class Cuda;

namespace runtime {

/// Why the GPU with this ordinal cannot be used, or an empty string if it can.
std::string cuda_obstacle(int ordinal = 0);

/// These make an executor choose and size its kernels as on a smaller GPU.
struct GpuLimits {
  int shared_bytes = std::numeric_limits<int>::max();  ///< of a block
  int multiprocessors = std::numeric_limits<int>::max();
};

/// `qdelta::Cuda` on a chosen GPU: device views, queued on a `cudaStream_t`. Use one executor for
/// each stream, because its workspace serves one call at a time. Throws `CudaError`.
class CudaExecutor {
 public:
  static constexpr Device device = Device::cuda;

  explicit CudaExecutor(void* stream = nullptr, int ordinal = 0, const GpuLimits& limits = {});
  CudaExecutor(CudaExecutor&&) noexcept;
  CudaExecutor& operator=(CudaExecutor&&) noexcept;
  ~CudaExecutor();

  void run(const detail::Problem& problem);
  void run(const detail::BackwardProblem& problem);
  [[nodiscard]] KernelChoice explain(const detail::Problem& problem) const;
  [[nodiscard]] KernelChoice explain(const detail::BackwardProblem& problem) const;
  void set_workspace(const Workspace& workspace);
  /// Grows its own workspace to what `run(problem)` needs.
  void reserve(const detail::Problem& problem);
  void reserve(const detail::BackwardProblem& problem);
  [[nodiscard]] std::size_t workspace_bytes() const;

 private:
  std::unique_ptr<Cuda> cuda_;
};

/// Takes views of host memory: copies them to the GPU, computes there, and copies the results back.
class StagedCuda {
 public:
  static constexpr Device device = Device::cpu;

  struct Settings {
    int ordinal = 0;
    Index repeat = 1;  ///< runs of each call, all from the same inputs, for timing
    GpuLimits limits{};
  };

  StagedCuda() : StagedCuda(Settings{}) {}
  explicit StagedCuda(const Settings& settings);

  void run(const detail::Problem& problem);
  void run(const detail::BackwardProblem& problem);
  [[nodiscard]] KernelChoice explain(const detail::Problem& problem) const {
    return executor_.explain(problem);
  }
  [[nodiscard]] KernelChoice explain(const detail::BackwardProblem& problem) const {
    return executor_.explain(problem);
  }
  /// The GPU's time for the fastest run of the last call, without the copies.
  [[nodiscard]] double seconds() const { return seconds_; }
  /// The GPU's name.
  [[nodiscard]] std::string name() const;

 private:
  template <class Problem>
  void run_mirrored(const Problem& problem);

  Settings settings_;
  CudaExecutor executor_;
  double seconds_ = 0;
};

}  // namespace runtime
}  // namespace qdelta
