#include "cuda/backend.hpp"
#include "cuda/instances.cuh"
#include "qdelta/cuda/executor.cuh"

namespace qdelta::runtime {

CudaExecutor::CudaExecutor(void* stream, int ordinal)
    : cuda_(std::make_unique<Cuda>(static_cast<cudaStream_t>(stream), ordinal)) {}
CudaExecutor::CudaExecutor(CudaExecutor&&) noexcept = default;
CudaExecutor& CudaExecutor::operator=(CudaExecutor&&) noexcept = default;
CudaExecutor::~CudaExecutor() = default;

void CudaExecutor::run(const detail::Problem& problem) { cuda_->run(problem); }
void CudaExecutor::reserve(const detail::Problem& problem) { cuda_->reserve(problem); }
void CudaExecutor::run(const detail::BackwardProblem& problem) { cuda_->run(problem); }
void CudaExecutor::reserve(const detail::BackwardProblem& problem) { cuda_->reserve(problem); }
std::size_t CudaExecutor::workspace_bytes() const { return cuda_->workspace_bytes(); }

}  // namespace qdelta::runtime
