// The CUDA backend in one include.
#pragma once

#include "qdelta/core/backward.hpp"
#include "qdelta/cuda/backward/schedule.cuh"
#include "qdelta/cuda/schedule.cuh"

namespace qdelta {

/// Runs calls on views of device memory, in the order of a stream. A call queues kernels and
/// returns: it never waits, and allocates only if it needs more workspace than any before it.
/// Throws `CudaError` if there is no suitable GPU, or if CUDA reports a failure.
class Cuda {
 public:
  static constexpr Device device = Device::cuda;

  /// On the current GPU.
  explicit Cuda(cudaStream_t stream = nullptr) : Cuda(stream, detail::gpu::current_ordinal()) {}
  Cuda(cudaStream_t stream, int ordinal) : queue_(detail::gpu::open_queue(ordinal, stream)) {}

  /// Grows the workspace to what `forward` needs for these arguments. Nothing is read or written.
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

  [[nodiscard]] std::size_t workspace_bytes() const {
    return static_cast<std::size_t>(workspace_.bytes());
  }

  template <class Problem>
  void reserve(const Problem& problem) {
    const detail::gpu::CurrentGpu current(queue_.gpu.ordinal);
    workspace_for(problem);
  }

  template <class Problem>
  void run(const Problem& problem) {
    const detail::gpu::CurrentGpu current(queue_.gpu.ordinal);
    detail::gpu::Arena arena(workspace_for(problem));
    detail::gpu::schedule(queue_, problem, arena);
  }

 private:
  template <class Problem>
  std::byte* workspace_for(const Problem& problem) {
    detail::gpu::Arena count;
    detail::gpu::schedule(queue_, problem, count);
    return workspace_.reserve(count.used(), queue_.stream);
  }

  detail::gpu::Queue queue_;
  detail::gpu::OwnedWorkspace workspace_;
};

}  // namespace qdelta
