// The host's side of the CUDA runtime: errors, the current GPU, and its limits.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "qdelta/cuda/error.hpp"

namespace qdelta::detail::gpu {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the caller's next check would find it again
  throw CudaError(action,
                  std::string(cudaGetErrorString(status)) + " (" + cudaGetErrorName(status) + ")");
}

inline int current_ordinal() {
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "find a GPU");
  return ordinal;
}

/// Makes a GPU current for a scope.
class CurrentGpu {
 public:
  explicit CurrentGpu(int ordinal) : before_(current_ordinal()), changed_(ordinal != before_) {
    if (!changed_) return;
    check(cudaSetDevice(ordinal), ("use GPU " + std::to_string(ordinal)).c_str());
  }
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu() {
    if (changed_) cudaSetDevice(before_);
  }

 private:
  int before_;
  bool changed_;
};

/// What launches have to know about a GPU.
struct Gpu {
  int ordinal = 0;
  int capability = 0;  ///< 80 for compute capability 8.0
  int multiprocessors = 0;
  int shared_bytes = 0;  ///< the most that a block may have
};

inline void require_supported(const Gpu& gpu) {
  if (gpu.capability >= 80) return;
  throw CudaError("use GPU " + std::to_string(gpu.ordinal),
                  "it has compute capability " + std::to_string(gpu.capability / 10) + "." +
                      std::to_string(gpu.capability % 10) + ", and qdelta needs 8.0 or later");
}

inline Gpu describe_gpu(int ordinal) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, ordinal),
          ("find GPU " + std::to_string(ordinal)).c_str());
    return value;
  };
  const Gpu gpu{ordinal,
                10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                    attribute(cudaDevAttrComputeCapabilityMinor),
                attribute(cudaDevAttrMultiProcessorCount),
                attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
  require_supported(gpu);
  return gpu;
}

/// For a scope, lets this thread allocate and free while a stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace qdelta::detail::gpu
