#include "cuda/backend.hpp"
#include "cuda/instances.cuh"
#include "qdelta/cuda/executor.cuh"

namespace qdelta::runtime {

CudaExecutor::CudaExecutor(void* stream, int ordinal, const GpuLimits& limits) {
  detail::gpu::Gpu gpu = detail::gpu::describe_gpu(ordinal);
  gpu.shared_bytes = std::min(gpu.shared_bytes, limits.shared_bytes);
  gpu.multiprocessors = std::min(gpu.multiprocessors, limits.multiprocessors);
  cuda_ = std::make_unique<Cuda>(static_cast<cudaStream_t>(stream), gpu);
}
CudaExecutor::CudaExecutor(CudaExecutor&&) noexcept = default;
CudaExecutor& CudaExecutor::operator=(CudaExecutor&&) noexcept = default;
CudaExecutor::~CudaExecutor() = default;

void CudaExecutor::run(const detail::Problem& problem) { cuda_->run(problem); }
void CudaExecutor::reserve(const detail::Problem& problem) { cuda_->reserve(problem); }
void CudaExecutor::run(const detail::BackwardProblem& problem) { cuda_->run(problem); }
void CudaExecutor::reserve(const detail::BackwardProblem& problem) { cuda_->reserve(problem); }
KernelChoice CudaExecutor::explain(const detail::Problem& problem) const {
  return cuda_->explain(problem);
}
KernelChoice CudaExecutor::explain(const detail::BackwardProblem& problem) const {
  return cuda_->explain(problem);
}
void CudaExecutor::set_workspace(const Workspace& workspace) { cuda_->set_workspace(workspace); }
std::size_t CudaExecutor::workspace_bytes() const { return cuda_->workspace_bytes(); }

}  // namespace qdelta::runtime
