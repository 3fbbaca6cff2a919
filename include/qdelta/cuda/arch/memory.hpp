// Device memory: allocations, the workspace that an executor owns, and how a call divides it.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "qdelta/core/view.hpp"
#include "qdelta/cuda/arch/device.hpp"

namespace qdelta::detail::gpu {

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
class OwnedWorkspace {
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

/// A bump allocator over a workspace. Without memory it only counts how large one has to be.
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

/// For a view that has the place of an input, but points into the workspace.
inline MutableView writable(const View& space) {
  return {const_cast<void*>(space.data), space.dtype, space.shape, space.strides, space.device};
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
