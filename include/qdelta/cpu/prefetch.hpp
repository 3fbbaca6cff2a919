// Fetches the next inputs from memory while the current ones are being computed on.
#pragma once

#include <cstddef>

#include "qdelta/cpu/task.hpp"
#include "qdelta/simd/vector.hpp"

namespace qdelta::detail::cpu {

/// What is fetched goes by a number, because it may lie past the end of a tensor.
using Address = std::intptr_t;

QDELTA_CPU_INLINE Address address_of(const void* memory) {
  return reinterpret_cast<Address>(memory);
}

/// Into L2: one line, or as many as kBytes need.
template <Index kBytes = 1>
QDELTA_CPU_INLINE void fetch(Address first) {
  QDELTA_UNROLL
  for (Index at = 0; at < kBytes; at += Arena::kLine) {
    QDELTA_PREFETCH_TO_L2(reinterpret_cast<const void*>(first + at));  // NOLINT(*-int-to-ptr)
  }
}

/// A queue of blocks, fetched a few cache lines at a time. A token's row of one head is too short,
/// and the next too far away, for the hardware to guess; and a burst would stall the core.
class Prefetcher {
 public:
  QDELTA_CPU_INLINE void clear() {
    count_ = current_ = 0;
    lines_ = at_ = end_ = 0;
  }

  /// Ignores a block that is absent, or has no contiguous side.
  template <class Void>
  QDELTA_CPU_INLINE void add(const BasicBlock<Void>& given) {
    const bool by_rows = given.column_stride == 1;
    if (!given || (!by_rows && given.row_stride != 1 && given.rows != 1)) return;
    const BasicBlock<Void> block = by_rows ? given : given.transposed();
    const Index element = size_of(block.dtype);
    add(block.data, block.columns * element, block.rows, block.row_stride * element);
  }

  /// `rows` runs of `bytes`, `stride` bytes apart.
  QDELTA_CPU_INLINE void add(const void* memory, Index bytes, Index rows = 1, Index stride = 0) {
    if (rows == 0 || bytes == 0 || count_ == kCapacity) return;
    const Address first = address_of(memory);
    const Index length = ceil_div((first & (Arena::kLine - 1)) + bytes, Arena::kLine);
    queue_[count_++] = {first, stride, rows, length};
    lines_ += rows * length;
  }

  /// Each row may lie in a page of its own. Asked for together, their page walks overlap.
  QDELTA_CPU_INLINE void touch_pages() const {
    for (int i = 0; i < count_; ++i) {
      const Region& region = queue_[i];
      if (region.length <= kMostLinesOfShortRow) continue;
      for (Index row = 0; row < region.rows; ++row) fetch(region.row + row * region.stride);
    }
  }

  /// Sets the pace so that the queue empties over this many calls of `step`.
  QDELTA_CPU_INLINE void spread_over(Index steps) { pace_ = ceil_div(lines_, max_of(steps, 1)); }

  QDELTA_CPU_INLINE void step() {
    for (Index budget = pace_; budget > 0; --budget) {
      if (at_ == end_ && !start_row()) return;
      fetch(at_);
      at_ += Arena::kLine;
    }
  }

 private:
  struct Region {
    Address row;
    Index stride;
    Index rows;
    Index length;  ///< of a row, in lines
  };

  QDELTA_CPU_INLINE bool start_row() {
    if (current_ == count_) return false;
    Region& region = queue_[current_];
    at_ = region.row;
    end_ = at_ + region.length * Arena::kLine;
    region.row += region.stride;
    if (--region.rows == 0) ++current_;
    return true;
  }

  static constexpr int kCapacity = 20;
  /// The steps themselves ask for rows this short close together.
  static constexpr Index kMostLinesOfShortRow = 2;

  Region queue_[kCapacity];
  int count_ = 0;
  int current_ = 0;
  Index lines_ = 0;
  Index pace_ = 0;
  Address at_ = 0;  ///< what is left of the current row
  Address end_ = 0;
};

/// Fetches a contiguous state as four streams, which memory serves faster than one.
class StateFetcher {
 public:
  /// With no bytes, it stays at `first`.
  QDELTA_CPU_INLINE StateFetcher(Address first, Index bytes)
      : first_(first),
        part_(round_up(ceil_div(bytes, kStreams), Arena::kLine)),
        end_(max_of(kStreams * part_, 1)) {}

  template <Index kBytes>
  QDELTA_CPU_INLINE void step() {
    fetch<kBytes>(first_ + offset_);
    offset_ += part_;
    if (offset_ >= end_) offset_ += kBytes - end_;
  }

 private:
  static constexpr Index kStreams = 4;

  Address first_;
  Index part_;
  Index end_;
  Index offset_ = 0;
};

}  // namespace qdelta::detail::cpu
