// Threads that have different columns of one head take turns to form its Gram matrices.
//
// No thread waits for another. One that misses a matrix forms it itself, to the same bits.
#pragma once

#include <atomic>
#include <cstddef>
#include <new>

#include "qdelta/cpu/task.hpp"

namespace qdelta::detail::cpu {

/// A circular buffer for one head. With n slices of columns, slice s writes the matrices of chunks
/// s, s + n, …, and may replace one when every slice has passed its chunk.
class SharedGrams {
 public:
  QDELTA_CPU_INLINE SharedGrams(std::byte* memory, Index slices, Index gram_bytes)
      : memory_(memory),
        slices_(slices),
        capacity_(round_up(kSharedGrams, slices)),
        entry_bytes_(round_up(Arena::kLine + gram_bytes, kApartBytes)) {}

  [[nodiscard]] QDELTA_CPU_INLINE Index bytes() const {
    return slices_ * kApartBytes + capacity_ * entry_bytes_;
  }

  /// Comes before any task starts.
  QDELTA_CPU_INLINE void clear() const {
    for (Index slice = 0; slice < slices_; ++slice) new (progress(slice)) Counter(0);
    for (Index chunk = 0; chunk < capacity_; ++chunk) new (entry(chunk)) Counter(-1);
  }

  /// A slice says that it needs no chunk before this one. Returns the first chunk that cannot be
  /// written yet.
  [[nodiscard]] QDELTA_CPU_INLINE Index reach(Index slice, Index chunk) const {
    counter(progress(slice)).store(chunk, std::memory_order_release);
    for (Index other = 0; other < slices_; ++other) {
      chunk = min_of(chunk, counter(progress(other)).load(std::memory_order_acquire));
    }
    return chunk + capacity_;
  }

  [[nodiscard]] QDELTA_CPU_INLINE bool has(Index chunk) const {
    return counter(entry(chunk)).load(std::memory_order_acquire) == chunk;
  }
  QDELTA_CPU_INLINE void publish(Index chunk) const {
    counter(entry(chunk)).store(chunk, std::memory_order_release);
  }

  /// An entry has a line with the number of its chunk, and then the matrix.
  [[nodiscard]] QDELTA_CPU_INLINE std::byte* entry(Index chunk) const {
    return memory_ + slices_ * kApartBytes + chunk % capacity_ * entry_bytes_;
  }
  [[nodiscard]] QDELTA_CPU_INLINE Index entry_bytes() const { return entry_bytes_; }
  [[nodiscard]] QDELTA_CPU_INLINE void* gram(Index chunk) const {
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

/// Of `Packing::gram`.
QDELTA_CPU_INLINE Index gram_bytes(const Problem& problem) {
  const Index size = round_up(chunk_size(problem), kGramKeys);
  Arena arena;
  if (problem.options.precision == Precision::f64) {
    arena.take_rows<double>(2 * size, size);
  } else {
    arena.take_rows<float>(2 * size, size);
  }
  return arena.used();
}

}  // namespace qdelta::detail::cpu
