// The host's side of the CUDA runtime: errors, the GPU's limits, and memory.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "qdelta/core/view.hpp"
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

struct DeviceFree {
  void operator()(std::byte* memory) const { cudaFree(memory); }
};
using DeviceMemory = std::unique_ptr<std::byte, DeviceFree>;

inline DeviceMemory allocate(Index bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, static_cast<std::size_t>(bytes)),
        ("allocate " + std::to_string(bytes) + " bytes").c_str());
  return DeviceMemory(static_cast<std::byte*>(memory));
}

/// Scratch memory that only grows. What a captured graph points to is kept until the end.
class Workspace {
 public:
  [[nodiscard]] Index bytes() const { return bytes_; }

  /// At least `bytes`, for work that is about to be queued on `stream`.
  std::byte* reserve(Index bytes, cudaStream_t stream) {
    if (bytes == 0) return memory_.get();
    cudaStreamCaptureStatus status{};
    check(cudaStreamIsCapturing(stream, &status), "query the stream");
    const bool capturing = status != cudaStreamCaptureStatusNone;
    if (bytes > bytes_) {
      const RelaxedCapture relaxed;
      if (captured_ || capturing) {
        retired_.push_back(std::move(memory_));
        bytes = max_of(bytes, bytes_ + bytes_ / 2);  // bounds the total that is retired
      }
      memory_.reset();
      bytes_ = 0;
      captured_ = false;
      memory_ = allocate(bytes);
      bytes_ = bytes;
    }
    captured_ = captured_ || capturing;
    return memory_.get();
  }

 private:
  DeviceMemory memory_;
  Index bytes_ = 0;
  bool captured_ = false;
  std::vector<DeviceMemory> retired_;
};

/// Deals out a workspace, or only counts how large one has to be.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::byte* base) : base_(base), counts_(false) {}

  [[nodiscard]] bool counts() const { return counts_; }

  template <class T>
  T* take(Index count) {
    const Index at = used_;
    used_ += round_up(count * Index{sizeof(T)}, 256);
    return base_ != nullptr ? reinterpret_cast<T*>(base_ + at) : nullptr;
  }
  [[nodiscard]] Index used() const { return used_; }

 private:
  std::byte* base_ = nullptr;
  bool counts_ = true;
  Index used_ = 0;
};

/// For a view that stands for an input, and points to room in the workspace.
inline MutableView writable(const View& room) {
  return {const_cast<void*>(room.data), room.dtype, room.shape, room.strides, room.device};
}

/// Zeros a tensor from `take_tensor`.
inline void clear(const MutableView& tensor, cudaStream_t stream) {
  const auto bytes = static_cast<std::size_t>(tensor.size() * size_of(tensor.dtype));
  check(cudaMemsetAsync(tensor.data, 0, bytes, stream), "clear memory");
}

inline MutableView take_tensor(Arena& arena, const Dims& shape, DType type) {
  return {arena.take<std::byte>(element_count(shape) * size_of(type)), type, shape,
          row_major_strides(shape), Device::cuda};
}

}  // namespace qdelta::detail::gpu
