// A copy on the GPU of all the host memory that a call touches.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "qdelta/core/overlap.hpp"
#include "qdelta/core/problem.hpp"
#include "qdelta/cuda/arch/memory.hpp"

namespace qdelta::runtime {

/// Views keep their strides, their alignment and their overlaps, so kernels see what they would
/// if the caller had laid out device memory in the same way.
template <class Problem>
class Mirror {
 public:
  explicit Mirror(const Problem& host) : host_(host), device_(host) {
    std::vector<detail::ByteRange> ranges;
    detail::for_each_view(host_, [&](const View& tensor) {
      if (tensor.size() > 0) ranges.push_back(detail::byte_range(tensor));
    });
    allocate_regions(ranges);
    upload();
    detail::for_each_view(device_, [&](auto& tensor) {
      tensor.data = tensor.size() > 0 ? on_device(tensor, 0) : nullptr;
      tensor.device = Device::cuda;
    });
  }

  /// The call, on device views.
  [[nodiscard]] const Problem& problem() const { return device_; }

  /// The results too, because what lies between their elements comes back with them.
  void upload() {
    detail::for_each_view(host_, [&](const View& tensor) {
      if (tensor.size() == 0) return;
      const auto [start, bytes] = extent(tensor);
      detail::gpu::check(
          cudaMemcpy(on_device(tensor, start), static_cast<const std::byte*>(tensor.data) + start,
                     static_cast<std::size_t>(bytes), cudaMemcpyHostToDevice),
          "copy to the GPU");
    });
  }

  void download_results() {
    detail::for_each_view(host_, [&]<class Void>(const BasicView<Void>& tensor) {
      if constexpr (!std::is_const_v<Void>) {
        if (tensor.size() == 0) return;
        const auto [start, bytes] = extent(tensor);
        detail::gpu::check(
            cudaMemcpy(static_cast<std::byte*>(tensor.data) + start, on_device(tensor, start),
                       static_cast<std::size_t>(bytes), cudaMemcpyDeviceToHost),
            "copy from the GPU");
      }
    });
  }

 private:
  static constexpr Index kAlignment = 256;

  struct Region {
    Index first;  ///< the host address that `memory` stands for
    detail::gpu::DeviceMemory memory;
  };

  static Index address(const View& tensor) { return reinterpret_cast<std::intptr_t>(tensor.data); }

  /// The bytes of a view, counted from its `data`.
  static detail::ByteRange extent(const View& tensor) {
    const detail::ByteRange range = detail::byte_range(tensor);
    return {range.first - address(tensor), range.length};
  }

  /// One allocation for each run of ranges that overlap.
  void allocate_regions(std::vector<detail::ByteRange>& ranges) {
    std::sort(ranges.begin(), ranges.end(), [](auto a, auto b) { return a.first < b.first; });
    for (auto range = ranges.begin(); range != ranges.end();) {
      const Index first = range->first;
      Index end = first + range->length;
      for (; range != ranges.end() && range->first < end; ++range) {
        end = std::max(end, range->first + range->length);
      }
      regions_.push_back({first, detail::gpu::allocate(first % kAlignment + end - first)});
    }
  }

  [[nodiscard]] std::byte* on_device(const View& tensor, Index offset) const {
    const Index at = address(tensor) + offset;
    const Region& region = *std::find_if(regions_.rbegin(), regions_.rend(),
                                         [&](const Region& r) { return r.first <= at; });
    return region.memory.get() + region.first % kAlignment + (at - region.first);
  }

  Problem host_;
  Problem device_;
  std::vector<Region> regions_;
};

}  // namespace qdelta::runtime
