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

/// Into L1: one line that is in L2 and will soon be used.
QDELTA_CPU_INLINE void fetch_to_l1(Address line) {
  QDELTA_PREFETCH_TO_L1(reinterpret_cast<const void*>(line));  // NOLINT(*-int-to-ptr)
}

/// A queue of cache lines, fetched a few at a time. A token's row of one head is too short, and the
/// next too far away, for the hardware to guess; and a burst would stall the core.
class Prefetcher {
 public:
  QDELTA_CPU_INLINE void clear() { blocks_ = groups_ = fetched_ = due_ = current_ = at_ = 0; }

  /// Ignores a block that is absent, or has no contiguous side.
  template <class Void>
  QDELTA_CPU_INLINE void add(const BasicBlock<Void>& given) {
    const bool by_rows = given.column_stride == 1;
    if (!given || (!by_rows && given.row_stride != 1 && given.rows != 1)) return;
    const BasicBlock<Void> block = by_rows ? given : given.transposed();
    const Index element = size_of(block.dtype);
    add(block.data, block.columns * element, block.rows, block.row_stride * element);
  }

  /// `rows` runs of `bytes`, `stride` bytes apart. Each may lie in a page of its own, so a group
  /// takes a line of several rows, whose page walks then overlap.
  QDELTA_CPU_INLINE void add(const void* memory, Index bytes, Index rows = 1, Index stride = 0) {
    const Address first = address_of(memory);
    const Index length = (first & (Arena::kLine - 1)) + bytes;
    if (blocks_ == kMostBlocks || rows <= 0 || bytes <= 0) return;
    const Index across = rows == 1 ? kGroupLines * Arena::kLine : Arena::kLine;
    queue_[blocks_++] = {first, rows, length, across, rows == 1 ? Arena::kLine : stride};
    const Index lines = ceil_div(length, Arena::kLine);
    groups_ += rows == 1 ? ceil_div(lines, kGroupLines) : lines * ceil_div(rows, kGroupLines);
  }

  /// Sets the pace so that the queue empties evenly over this many calls of `step`.
  QDELTA_CPU_INLINE void spread_over(Index steps) {
    groups_ = min_of(groups_, kMostGroups);
    pace_ = ceil_div(groups_ << kFractionBits, max_of(steps, 1));
  }

  QDELTA_CPU_INLINE void step() {
    due_ += pace_;
    for (const Index end = min_of(due_ >> kFractionBits, groups_); fetched_ < end; ++fetched_) {
      Lines& block = queue_[current_];
      QDELTA_UNROLL
      for (int line = 0; line < kGroupLines; ++line) fetch(block.first + at_ + line * block.within);
      at_ += block.across;
      if (at_ < block.length) continue;
      at_ = 0;
      block.first += kGroupLines * block.within;
      block.rows -= kGroupLines;
      if (block.rows <= 0) ++current_;
    }
  }

 private:
  /// What is left of a block.
  struct Lines {
    Address first;
    Index rows;
    Index length;  ///< of a row, in bytes
    Index across;  ///< from a group to the next in its rows
    Index within;  ///< from a line of a group to the next
  };

  static constexpr int kGroupLines = 4;
  static constexpr int kFractionBits = 10;
  static constexpr Index kMostBlocks = 32;
  /// 384 KiB. Blocks beyond that have rows long enough for the hardware to follow.
  static constexpr Index kMostGroups = 1536;

  Index blocks_ = 0;
  Index groups_ = 0;
  Index fetched_ = 0;
  Index pace_ = 0;  ///< groups for each step, in fixed point
  Index due_ = 0;   ///< its sum over the steps so far
  Index current_ = 0;
  Index at_ = 0;  ///< bytes into its first row
  Lines queue_[kMostBlocks];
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
