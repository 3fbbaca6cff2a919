// A thread that has run out of tasks takes over half of one that is still running.
//
// That happens between two chunks, and heads and columns are independent, so it changes no bit.
#pragma once

#include <atomic>
#include <cstddef>
#include <new>
#include <thread>

#include "qdelta/cpu/task.hpp"

namespace qdelta::detail::cpu {

/// Each thread has one, followed by room for the states that it is given.
class alignas(kApartBytes) Handover {
 public:
  /// The running task says how much work it would give away, and 0 at its end.
  QDELTA_CPU_INLINE void offer(Index work) { offered_.store(work, std::memory_order_relaxed); }
  [[nodiscard]] QDELTA_CPU_INLINE Index offered() const {
    return offered_.load(std::memory_order_relaxed);
  }

  /// The thread that has asked, or null. It now waits for the running task to `give` it a part.
  [[nodiscard]] QDELTA_CPU_INLINE Handover* accept_request() {
    if (asker_.load(std::memory_order_relaxed) == nullptr) return nullptr;
    return asker_.exchange(nullptr, std::memory_order_acquire);
  }

  /// Comes after the part's states have been written.
  QDELTA_CPU_INLINE void give(const Task& part) {
    part_ = part;
    part_.handover = this;
    given_.store(true, std::memory_order_release);
  }

  [[nodiscard]] QDELTA_CPU_INLINE void* states() { return this + 1; }

  [[nodiscard]] bool is_asked() const { return asker_.load(std::memory_order_relaxed) != nullptr; }

  /// Asks for a part of the other thread's task. Returns false if another thread asked first.
  [[nodiscard]] bool ask(Handover& other) {
    given_.store(false, std::memory_order_relaxed);
    Handover* nobody = nullptr;
    return other.asker_.compare_exchange_strong(nobody, this);
  }

  /// Waits for that part. Returns null if the task gets too short to divide first.
  [[nodiscard]] const Task* receive(Handover& other) {
    while (!given_.load(std::memory_order_acquire)) {
      Handover* asker = this;
      if (other.offered() == 0 && other.asker_.compare_exchange_strong(asker, nullptr)) {
        return nullptr;
      }
      std::this_thread::yield();
    }
    return &part_;
  }

 private:
  std::atomic<Index> offered_{0};
  std::atomic<Handover*> asker_{nullptr};
  std::atomic<bool> given_{false};
  Task part_;
};

/// Those of a call's threads.
class Handovers {
 public:
  Handovers() = default;
  Handovers(const Problem& problem, const Task& largest, int threads)
      : threads_(threads),
        bytes_each_(round_up(Index{sizeof(Handover)} + max_of(largest.heads / 2, 1) *
                                                           state_bytes(problem, largest.columns),
                             kApartBytes)) {}

  [[nodiscard]] Index bytes() const { return threads_ * bytes_each_; }

  /// Comes before any task starts. Without it no task is divided.
  void start(std::byte* memory) {
    if (threads_ == 0) return;
    memory_ = memory;
    for (int thread = 0; thread < threads_; ++thread) new (memory + thread * bytes_each_) Handover;
  }
  [[nodiscard]] bool started() const { return memory_ != nullptr; }

  [[nodiscard]] Handover& of(int thread) const {
    return *std::launder(reinterpret_cast<Handover*>(memory_ + thread * bytes_each_));
  }

  /// Calls `run(part)` for as long as any task offers one, always asking for the largest.
  template <class Run>
  void take_parts(int thread, const Run& run) const {
    for (bool any_offer = true; any_offer;) {
      any_offer = false;
      Handover* slowest = nullptr;
      Index most = 0;
      for (int other = 0; other < threads_; ++other) {
        const Index work = of(other).offered();
        any_offer = any_offer || work > 0;
        if (work <= most || of(other).is_asked()) continue;
        most = work;
        slowest = &of(other);
      }
      if (slowest != nullptr && of(thread).ask(*slowest)) {
        if (const Task* part = of(thread).receive(*slowest)) run(*part);
      } else if (any_offer) {
        std::this_thread::yield();
      }
    }
  }

 private:
  int threads_ = 0;
  Index bytes_each_ = 0;
  std::byte* memory_ = nullptr;
};

}  // namespace qdelta::detail::cpu
