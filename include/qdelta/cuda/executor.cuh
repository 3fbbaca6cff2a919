// The CUDA backend in one include.
#pragma once

#include "qdelta/core/explain.hpp"
#include "qdelta/core/workspace.hpp"
#include "qdelta/cuda/schedule.cuh"
#include "qdelta/cuda/workspace.hpp"

namespace qdelta {

/// Runs calls on views of device memory, in the order of a stream. A call queues kernels and
/// returns: it never waits, and allocates only if it needs more workspace than any before it.
/// Throws `CudaError` if there is no suitable GPU, or if CUDA reports a failure.
class Cuda {
 public:
  static constexpr Device device = Device::cuda;

  /// On the current GPU.
  explicit Cuda(cudaStream_t stream = nullptr) : Cuda(stream, detail::gpu::current_ordinal()) {}
  Cuda(cudaStream_t stream, int ordinal) : Cuda(stream, detail::gpu::describe_gpu(ordinal)) {}
  Cuda(cudaStream_t stream, const detail::gpu::Gpu& gpu)
      : queue_(detail::gpu::open_queue(gpu, stream)) {}

  /// Later calls use this device memory and allocate nothing; `qdelta::explain` says how much each
  /// needs. It has to stay valid until their kernels have run. `{}` goes back to the executor's
  /// own.
  void set_workspace(const Workspace& workspace) { supplied_ = workspace; }

  /// Grows the executor's own workspace to what `forward` needs for these arguments. Nothing is
  /// read or written.
  void reserve(const Inputs& in, const States& states, const MutableView& out,
               const Options& options = {}) {
    reserve(detail::validate(in, states, out, options, device));
  }

  /// The same for `backward`. A template, so that only programs that use it compile those kernels.
  template <class Backward = detail::BackwardProblem>
  void reserve(const Inputs& in, const States& states, const OutputGradients& given,
               const InputGradients& wanted, const Options& options = {}) {
    reserve<Backward>(detail::validate_backward(in, states, given, wanted, options, device));
  }

  /// The memory that the executor owns.
  [[nodiscard]] std::size_t workspace_bytes() const {
    return static_cast<std::size_t>(workspace_.bytes());
  }

  template <class Problem>
  [[nodiscard]] KernelChoice explain(const Problem& problem) const {
    return choose(problem);
  }

  template <class Problem>
  void reserve(const Problem& problem) {
    const detail::gpu::CurrentGpu current(queue_.gpu.ordinal);
    workspace_of(choose(problem).workspace_bytes);
  }

  template <class Problem>
  void run(const Problem& problem) {
    const detail::gpu::CurrentGpu current(queue_.gpu.ordinal);
    const auto choice = choose(problem);
    detail::gpu::Arena arena(workspace_of(choice.workspace_bytes));
    detail::gpu::schedule(queue_, problem, choice, arena);
  }

 private:
  template <class Problem>
  [[nodiscard]] auto choose(const Problem& problem) const {
    auto choice = detail::gpu::choose_kernel(queue_, problem);
    detail::gpu::Arena count;
    detail::gpu::schedule(queue_, problem, choice, count);
    choice.workspace_bytes = count.used();
    return choice;
  }

  std::byte* workspace_of(Index bytes) {
    if (supplied_.data == nullptr && supplied_.bytes == 0)
      return workspace_.reserve(bytes, queue_.stream);
    detail::require_workspace(supplied_, bytes);
    return static_cast<std::byte*>(supplied_.data);
  }

  detail::gpu::Queue queue_;
  detail::gpu::OwnedWorkspace workspace_;
  Workspace supplied_;
};

}  // namespace qdelta
