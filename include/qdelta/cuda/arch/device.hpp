// The host's side of the CUDA runtime: errors, the current GPU, and its limits.
#pragma once

#include <cuda.h>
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

/// A function of the driver API. The runtime finds it, so that nothing has to link libcuda.
template <class Function>
Function* driver_function(const char* name) {
  void* entry = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &entry, 12000, 0, nullptr), "load the driver");
  return reinterpret_cast<Function*>(entry);
}

inline void check_driver(CUresult status, const char* action) {
  if (status != CUDA_SUCCESS) throw CudaError(action, "driver error " + std::to_string(status));
}

/// The driver's stack of current contexts, and its primary contexts.
struct ContextApi {
  decltype(&cuCtxGetCurrent) current =
      driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxPushCurrent) push =
      driver_function<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent");
  decltype(&cuCtxPopCurrent) pop = driver_function<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent");
  decltype(&cuDeviceGet) device = driver_function<decltype(cuDeviceGet)>("cuDeviceGet");
  decltype(&cuDevicePrimaryCtxRetain) retain =
      driver_function<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");
  decltype(&cuDevicePrimaryCtxRelease) release =
      driver_function<decltype(cuDevicePrimaryCtxRelease)>("cuDevicePrimaryCtxRelease");

  static const ContextApi& get() {
    static const ContextApi api;
    return api;
  }
  /// Null if this thread has none.
  [[nodiscard]] CUcontext current_context() const {
    CUcontext context = nullptr;
    check_driver(current(&context), "find the current context");
    return context;
  }
};

/// Makes a GPU current for a scope, by pushing its context. Going back with cudaSetDevice would
/// create a context, and take hundreds of MiB, on a GPU that this thread may never have used.
class CurrentGpu {
 public:
  explicit CurrentGpu(int ordinal) {
    if (current_ordinal() == ordinal && ContextApi::get().current_context() != nullptr) return;
    const ContextApi& api = ContextApi::get();
    const std::string action = "use GPU " + std::to_string(ordinal);
    CUcontext context = nullptr;
    check(cudaInitDevice(ordinal, 0, 0), action.c_str());  // so the context outlives this scope
    check_driver(api.device(&device_, ordinal), action.c_str());
    check_driver(api.retain(&context, device_), action.c_str());
    check_driver(api.push(context), action.c_str());
    pushed_by_ = &api;
  }
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu() {
    if (pushed_by_ == nullptr) return;
    CUcontext context = nullptr;
    pushed_by_->pop(&context);
    pushed_by_->release(device_);
  }

 private:
  const ContextApi* pushed_by_ = nullptr;
  CUdevice device_ = 0;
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
