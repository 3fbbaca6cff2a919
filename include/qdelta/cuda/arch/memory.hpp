// Device memory: allocations, and how a call divides its workspace.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "qdelta/core/view.hpp"
#include "qdelta/cuda/arch/device.hpp"

namespace qdelta::detail::gpu {

struct DeviceFree {
  int ordinal = 0;

  void operator()(std::byte* memory) const {
    try {
      const CurrentGpu current(ordinal);
      cudaFree(memory);
    } catch (const CudaError&) {  // at exit, the driver may have freed everything already
      return;
    }
  }
};
using DeviceMemory = std::unique_ptr<std::byte, DeviceFree>;

inline DeviceMemory allocate(Index bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, static_cast<std::size_t>(bytes)),
        ("allocate " + std::to_string(bytes) + " bytes").c_str());
  return {static_cast<std::byte*>(memory), DeviceFree{current_ordinal()}};
}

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
