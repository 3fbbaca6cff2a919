// Runs tasks on threads. Only this file knows OpenMP.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <vector>

#include "qdelta/core/tensor.hpp"
#include "qdelta/cpu/tuning.hpp"
#include "qdelta/simd/float_mode.hpp"

#ifdef _OPENMP
#include <omp.h>
#endif

// Units built with and without OpenMP can meet in one program.
#ifdef _OPENMP
#define QDELTA_THREADING threaded
#else
#define QDELTA_THREADING serial
#endif

namespace qdelta::detail::cpu {

struct Load {
  Index tasks;
  Index grain;  ///< neighbouring tasks that a free thread takes at once
  int threads;
  Index scratch_bytes;  ///< for each thread
};

inline namespace QDELTA_THREADING {

class Scheduler {
 public:
  /// `requested` is 0 for as many as OpenMP would use.
  static int usable_threads([[maybe_unused]] int requested) {
#ifdef _OPENMP
    return requested > 0 ? requested : omp_get_max_threads();
#else
    return 1;
#endif
  }

  [[nodiscard]] Index scratch_bytes() const {
    return static_cast<Index>(scratch_.size() * sizeof(CacheLine));
  }

  /// Calls `work(task, scratch)` for each task.
  /// Memory is allocated first, so a failure to get it leaves everything as it was.
  template <class Work>
  void run(const Load& load, Work work) {
    const Index count = load.tasks;
    const Index grain = load.grain;
    const auto threads = static_cast<int>(min_of(load.threads, count));
    const Index lines = max_of(ceil_div(load.scratch_bytes, sizeof(CacheLine)), 1);
    if (const auto needed = static_cast<std::size_t>(lines * threads); needed > scratch_.size()) {
      scratch_ = std::vector<CacheLine>(needed);
    }
    std::atomic<Index> next{0};
    // Takes tasks until none is left, or until a deadline has passed.
    const auto serve = [&](Index thread, Clock::time_point deadline) {
      const KernelFloatMode mode;
      auto* scratch = reinterpret_cast<std::byte*>(scratch_.data() + thread * lines);
      while (deadline == kNever || Clock::now() < deadline) {
        const Index first = next.fetch_add(grain, std::memory_order_relaxed);
        if (first >= count) return;
        for (Index task = first; task < min_of(first + grain, count); ++task) work(task, scratch);
      }
    };
    serve(0, threads > 1 ? alone_until_ : kNever);
    if (next < count) run_team(threads, [&](Index thread) { serve(thread, kNever); });
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr Clock::time_point kNever = Clock::time_point::max();

  /// A team ends only when all its threads have had a core, which takes milliseconds on a busy
  /// machine. After one that was slower than a single thread, the caller works alone for a while.
  template <class Serve>
  void run_team([[maybe_unused]] int threads, const Serve& serve) {
#ifdef _OPENMP
    const Clock::time_point start = Clock::now();
    std::atomic<Clock::rep> worked{0};
#pragma omp parallel num_threads(threads)
    {
      const Clock::time_point joined = Clock::now();
      serve(omp_get_thread_num());
      worked += (Clock::now() - joined).count();
    }
    const Clock::time_point end = Clock::now();
    const Clock::duration lost = end - start - Clock::duration(worked);
    alone_until_ =
        end + std::min<Clock::duration>(kAlonePerTimeLost * lost,
                                        std::chrono::milliseconds(kMostMillisecondsAlone));
#else
    serve(0);
#endif
  }

  /// Enough for a decode step on the usual heads, so that even the first one allocates nothing.
  static constexpr std::size_t kInitialLines = 2048;

  std::vector<CacheLine> scratch_{kInitialLines};
  Clock::time_point alone_until_;
};

}  // namespace QDELTA_THREADING
}  // namespace qdelta::detail::cpu
