// Fetches the next inputs from memory while the current ones are being computed on.
#pragma once

#include <cstddef>

#include "qdelta/cpu/task.hpp"

namespace qdelta::detail::cpu {

/// A queue of blocks, fetched a few cache lines at a time. A token's row of one head is too short,
/// and the next too far away, for the hardware to guess; and a burst would stall the core.
class Prefetcher {
 public:
  QDELTA_INLINE void clear() {
    count_ = current_ = 0;
    lines_ = 0;
  }

  template <class Void>
  QDELTA_INLINE void add(const BasicBlock<Void>& given) {
    const bool by_columns = given.column_stride != 1 && given.row_stride == 1;
    const BasicBlock<Void> block = by_columns ? given.transposed() : given;
    if (!block || block.column_stride != 1 || block.rows == 0 || count_ == kCapacity) return;
    const Index element = size_of(block.dtype);
    const auto* first = static_cast<const std::byte*>(block.data);
    const auto skew = static_cast<Index>(reinterpret_cast<std::uintptr_t>(first) % Arena::kLine);
    const Index length = ceil_div(skew + block.columns * element, Arena::kLine);
    const Region region{reinterpret_cast<std::intptr_t>(first), block.row_stride * element,
                        block.rows, length, 0};
    // Each row may lie in a page of its own. Asked for together, their page walks overlap.
    for (Index row = 0; length > 1 && row < region.rows; ++row) {
      fetch(region.row + row * region.stride);
    }
    queue_[count_++] = region;
    lines_ += region.rows * length;
  }

  template <class Real>
  QDELTA_INLINE void add(Rows<Real> scratch, Index rows) {
    add(Block{scratch.data, dtype_of<Real>, 1, rows * scratch.stride, 0, 1});
  }

  /// Sets the pace so that the queue empties over this many calls of `step`.
  QDELTA_INLINE void spread_over(Index steps) { pace_ = ceil_div(lines_, max_of(steps, 1)); }

  QDELTA_INLINE void step() {
    for (Index budget = pace_; budget > 0 && current_ < count_;) {
      Region& region = queue_[current_];
      const Index end = min_of(region.length, region.done + budget);
      for (Index line = region.done; line < end; ++line) fetch(region.row + line * Arena::kLine);
      budget -= end - region.done;
      region.done = end;
      if (end < region.length) return;
      region.done = 0;
      region.row += region.stride;
      if (--region.rows == 0) ++current_;
    }
  }

  /// Into L2. The address is a number, because it may lie past the end of a tensor.
  static QDELTA_INLINE void fetch(std::intptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(*-int-to-ptr)
  }

 private:
  struct Region {
    std::intptr_t row;
    Index stride;
    Index rows;
    Index length;  ///< of a row, in lines
    Index done;    ///< lines of the current row
  };

  static constexpr int kCapacity = 12;
  Region queue_[kCapacity];
  int count_ = 0;
  int current_ = 0;
  Index lines_ = 0;
  Index pace_ = 0;
};

}  // namespace qdelta::detail::cpu
