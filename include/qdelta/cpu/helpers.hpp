// The threads that fill each head's `PreparedChunks`.
#pragma once

#include <atomic>
#include <new>
#include <thread>

#include "qdelta/cpu/prepared_chunks.hpp"

namespace qdelta::detail::cpu {

/// For a call whose tasks have one head each. `heads` counts those of all its sequences.
class Helpers {
 public:
  Helpers() = default;
  Helpers(Index heads, Index slices, Index for_each_head, Index chunk_bytes)
      : heads_(heads), slices_(slices), for_each_head_(for_each_head), chunk_bytes_(chunk_bytes) {}

  [[nodiscard]] int threads() const { return static_cast<int>(heads_ * for_each_head_); }
  [[nodiscard]] Index bytes() const { return heads_ > 0 ? offset_of(heads_) : 0; }

  /// Comes before any task starts. Without it there are no helpers.
  void start(std::byte* memory) {
    if (heads_ == 0) return;
    memory_ = memory;
    arrivals_ = new (memory) std::atomic<Index>(0);
    for (Index head = 0; head < heads_; ++head) chunks_of(head).clear();
  }
  [[nodiscard]] bool started() const { return memory_ != nullptr; }

  [[nodiscard]] PreparedChunks chunks_of(Index head) const {
    return chunks_at(memory_ + offset_of(head));
  }

  /// Makes this thread a helper, if one is still wanted. `first_slice(head)` gives a task, whose
  /// chunks it passes to `run(task, memory)` if that is one of `Kernel::chunked`.
  template <class FirstSlice, class Run>
  void join(const Problem& problem, const FirstSlice& first_slice, const Run& run) const {
    const Index arrival = arrivals_->fetch_add(1, std::memory_order_relaxed);
    const Index head = arrival % heads_;
    const Index helper = arrival / heads_;
    Task task = first_slice(head);
    const Sequence sequence = problem.sequence(task.sequence);
    if (helper >= for_each_head_ || sequence.slot < 0 || task.kernel != Kernel::chunked) return;
    task.kernel = Kernel::prepare;
    const PreparedChunks chunks = chunks_of(head);
    for (Index chunk = 0; task.tokens_done < sequence.length(); ++chunk) {
      if (chunk % for_each_head_ == helper && wait_for_room(chunks, chunk)) {
        run(task, chunks.memory_of(chunk));
        chunks.publish(chunk);
      }
      task.tokens_done += chunk_after(problem, task.sequence, task.tokens_done).count;
    }
  }

 private:
  /// Returns whether the chunk would still be ready in time for any slice.
  static bool wait_for_room(const PreparedChunks& chunks, Index chunk) {
    while (chunks.first_needed() <= chunk - chunks.capacity()) std::this_thread::yield();
    return chunks.first_needed() < chunk - kChunksPerReport;
  }

  [[nodiscard]] PreparedChunks chunks_at(std::byte* memory) const {
    return {memory, slices_, for_each_head_, chunk_bytes_};
  }
  [[nodiscard]] Index offset_of(Index head) const {
    return kApartBytes + head * chunks_at(nullptr).bytes();
  }

  Index heads_ = 0;
  Index slices_ = 0;
  Index for_each_head_ = 0;
  Index chunk_bytes_ = 0;
  std::byte* memory_ = nullptr;
  std::atomic<Index>* arrivals_ = nullptr;
};

}  // namespace qdelta::detail::cpu
