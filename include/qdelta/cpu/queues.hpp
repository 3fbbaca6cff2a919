// Shares a job's tasks among threads. Each has a queue of neighbouring tasks, the same in every
// call of one shape, so that a head stays with the core that has its state in cache. A thread that
// has finished its own takes from the others', so that a slow core holds no one up.
#pragma once

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <new>

#include "qdelta/cpu/tuning.hpp"
#include "qdelta/simd/float_mode.hpp"

namespace qdelta::detail::cpu {

using Clock = std::chrono::steady_clock;

/// A job's workspace has what its tasks share, and then a queue and scratch for each thread.
struct Needs {
  int threads = 1;
  Index shared_bytes = 0;
  Index scratch_bytes = 0;  ///< for each thread

  [[nodiscard]] Index queue_offset(int thread) const {
    return round_up(shared_bytes, kApartBytes) +
           thread * (kApartBytes + round_up(scratch_bytes, kApartBytes));
  }
  [[nodiscard]] Index scratch_offset(int thread) const {
    return queue_offset(thread) + kApartBytes;
  }
  [[nodiscard]] Index bytes() const { return queue_offset(threads); }
};

/// Tasks [begin, end).
struct TaskRange {
  Index begin = 0;
  Index end = 0;
};

/// A `Job` has `needs`, `split(visit)`, which calls `visit(thread, TaskRange)` for each thread, and
/// `run(task, thread, scratch, is_last)`, where `is_last` says that the next task is another
/// thread's. A thread calls its `assist(thread, scratch)` when every task has started, so that may
/// wait for them.
template <class Job>
class TaskQueues {
 public:
  TaskQueues(const Job& job, std::byte* workspace) : job_(job), workspace_(workspace) {
    job.split([&](int thread, TaskRange tasks) {
      new (workspace + job.needs.queue_offset(thread)) Queue{tasks.begin, tasks.end};
    });
  }

  [[nodiscard]] int threads() const { return job_.needs.threads; }

  /// Runs tasks until none is left, and returns true, or until the deadline.
  bool serve(int thread, Clock::time_point deadline = (Clock::time_point::max)()) const {
    const KernelFloatMode mode;
    std::byte* scratch = workspace_ + job_.needs.scratch_offset(thread);
    for (int step = 0; step < threads(); ++step) {
      Queue& from = queue((thread + step) % threads());
      while (from.next.load(std::memory_order_relaxed) < from.end) {
        if (deadline != (Clock::time_point::max)() && Clock::now() >= deadline) return false;
        const Index task = from.next.fetch_add(1, std::memory_order_relaxed);
        if (task < from.end) job_.run(task, thread, scratch, task + 1 == from.end);
      }
    }
    return true;
  }

  /// A thread's part in a team. Only `serve` counts towards `time_worked`.
  void join(int thread) const {
    const Clock::time_point start = Clock::now();
    serve(thread);
    queue(thread).worked = Clock::now() - start;
    const KernelFloatMode mode;
    job_.assist(thread, workspace_ + job_.needs.scratch_offset(thread));
  }

  [[nodiscard]] Clock::duration time_worked() const {
    Clock::duration total{};
    for (int thread = 0; thread < threads(); ++thread) total += queue(thread).worked;
    return total;
  }

 private:
  struct Queue {
    std::atomic<Index> next;
    Index end;
    alignas(64) Clock::duration worked{};
  };
  static_assert(sizeof(Queue) <= kApartBytes);

  [[nodiscard]] Queue& queue(int thread) const {
    return *std::launder(reinterpret_cast<Queue*>(workspace_ + job_.needs.queue_offset(thread)));
  }

  const Job& job_;
  std::byte* workspace_;
};

/// Cuts the `each` tasks of every sequence into runs of equal cost, one for each thread. `cost(n)`
/// is that of one task of sequence n.
template <class Cost, class Visit>
void split_by_cost(Index sequences, Index each, int threads, const Cost& cost, const Visit& visit) {
  double total = 0;
  for (Index n = 0; n < sequences; ++n) total += double(each) * cost(n);
  Index begin = 0;
  Index n = 0;
  double before = 0;  // the cost of the sequences before n
  for (int thread = 0; thread + 1 < threads; ++thread) {
    const double goal = total * (thread + 1) / threads;
    for (; n < sequences && before + double(each) * cost(n) <= goal; ++n) {
      before += double(each) * cost(n);
    }
    const Index end = n * each + (n < sequences ? std::llround((goal - before) / cost(n)) : 0);
    visit(thread, TaskRange{begin, end});
    begin = end;
  }
  visit(threads - 1, TaskRange{begin, sequences * each});
}

}  // namespace qdelta::detail::cpu
