// The CUDA backend in one include.
#pragma once

#include "qdelta/core/forward.hpp"
#include "qdelta/cuda/general.cuh"

namespace qdelta {

class Cuda {
 public:
  static constexpr Device device = Device::cuda;

  explicit Cuda(cudaStream_t stream = nullptr) : Cuda(stream, detail::gpu::current_ordinal()) {}
  Cuda(cudaStream_t stream, int ordinal) : queue_{detail::gpu::describe_gpu(ordinal), stream} {}

  void run(const detail::Problem& p) {
    const detail::gpu::CurrentGpu current(queue_.gpu.ordinal);
    auto* scratch = reinterpret_cast<double*>(workspace_.reserve(
        8 * p.shape.key_dim * detail::gpu::general_blocks(queue_.gpu, p.shape), queue_.stream));
    detail::gpu::launch_general<double>(queue_, p, {}, scratch);
  }
  void reserve(const detail::Problem&) {}
  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_.bytes(); }

 private:
  detail::gpu::Queue queue_;
  detail::gpu::Workspace workspace_;
};

}  // namespace qdelta
