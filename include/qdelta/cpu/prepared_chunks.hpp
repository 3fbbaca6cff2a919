// Threads that have no columns of a head prepare its chunks for those that have.
//
// A task never waits for them. It prepares a chunk that is missing itself, to the same bits.
#pragma once

#include <atomic>
#include <cstddef>
#include <limits>
#include <new>

#include "qdelta/cpu/task.hpp"

namespace qdelta::detail::cpu {

/// A circular buffer for one head. Of n helpers, helper h writes chunks h, h + n, …, and so has its
/// entries to itself. It may replace a chunk when every slice of columns has passed that.
class PreparedChunks {
 public:
  static constexpr Index kFinished = (std::numeric_limits<Index>::max)();

  QDELTA_CPU_INLINE PreparedChunks(std::byte* memory, Index slices, Index helpers,
                                   Index chunk_bytes)
      : memory_(memory),
        slices_(slices),
        capacity_(round_up(kPreparedChunks, helpers)),
        entry_bytes_(round_up(Arena::kLine + chunk_bytes, kApartBytes)) {}

  [[nodiscard]] QDELTA_CPU_INLINE Index capacity() const { return capacity_; }
  [[nodiscard]] QDELTA_CPU_INLINE Index bytes() const {
    return slices_ * kApartBytes + capacity_ * entry_bytes_;
  }

  /// Comes before any task starts.
  QDELTA_CPU_INLINE void clear() const {
    for (Index slice = 0; slice < slices_; ++slice) new (progress(slice)) Counter(0);
    for (Index chunk = 0; chunk < capacity_; ++chunk) new (entry(chunk)) Counter(-1);
  }

  /// A slice says that it needs no chunk before this one.
  QDELTA_CPU_INLINE void reach(Index slice, Index chunk) const {
    counter(progress(slice)).store(chunk, std::memory_order_release);
  }
  [[nodiscard]] QDELTA_CPU_INLINE Index first_needed() const {
    Index chunk = kFinished;
    for (Index slice = 0; slice < slices_; ++slice) {
      chunk = min_of(chunk, counter(progress(slice)).load(std::memory_order_acquire));
    }
    return chunk;
  }

  [[nodiscard]] QDELTA_CPU_INLINE bool has(Index chunk) const {
    return counter(entry(chunk)).load(std::memory_order_acquire) == chunk;
  }
  QDELTA_CPU_INLINE void publish(Index chunk) const {
    counter(entry(chunk)).store(chunk, std::memory_order_release);
  }

  /// An entry has a line with the number of its chunk, and then the chunk's memory.
  [[nodiscard]] QDELTA_CPU_INLINE std::byte* entry(Index chunk) const {
    return memory_ + slices_ * kApartBytes + chunk % capacity_ * entry_bytes_;
  }
  [[nodiscard]] QDELTA_CPU_INLINE std::byte* memory_of(Index chunk) const {
    return entry(chunk) + Arena::kLine;
  }

 private:
  using Counter = std::atomic<Index>;

  static QDELTA_CPU_INLINE Counter& counter(std::byte* memory) {
    return *std::launder(reinterpret_cast<Counter*>(memory));
  }
  [[nodiscard]] QDELTA_CPU_INLINE std::byte* progress(Index slice) const {
    return memory_ + slice * kApartBytes;
  }

  std::byte* memory_;
  Index slices_;
  Index capacity_;
  Index entry_bytes_;
};

}  // namespace qdelta::detail::cpu
