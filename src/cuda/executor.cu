#include "cuda/backend.hpp"
#include "qdelta/cuda/chunked.cuh"

namespace qdelta::detail::gpu {

// Each has a file of its own, so that they compile side by side.
extern template void launch_chunked<__nv_bfloat16>(const Queue&, const Problem&, Plan);
extern template void launch_chunked<__half>(const Queue&, const Problem&, Plan);

}  // namespace qdelta::detail::gpu

#include "qdelta/cuda/executor.cuh"

namespace qdelta::runtime {

CudaExecutor::CudaExecutor(void* stream, int ordinal)
    : cuda_(std::make_unique<Cuda>(static_cast<cudaStream_t>(stream), ordinal)) {}
CudaExecutor::CudaExecutor(CudaExecutor&&) noexcept = default;
CudaExecutor& CudaExecutor::operator=(CudaExecutor&&) noexcept = default;
CudaExecutor::~CudaExecutor() = default;

void CudaExecutor::run(const detail::Problem& problem) { cuda_->run(problem); }
void CudaExecutor::reserve(const detail::Problem& problem) { cuda_->reserve(problem); }
std::size_t CudaExecutor::workspace_bytes() const { return cuda_->workspace_bytes(); }

}  // namespace qdelta::runtime
