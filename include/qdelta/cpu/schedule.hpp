// Runs a job's tasks on threads. Only this file knows OpenMP.
#pragma once

#include <exception>
#include <thread>
#include <vector>

#include "qdelta/cpu/backoff.hpp"
#include "qdelta/cpu/parallel_for.hpp"
#include "qdelta/cpu/queues.hpp"

#ifdef _OPENMP
#include <omp.h>

#include "qdelta/cpu/fork.hpp"
#endif

// Units built with and without OpenMP can meet in one program.
#ifdef _OPENMP
#define QDELTA_THREADING threaded
#else
#define QDELTA_THREADING serial
#endif

namespace qdelta::detail::cpu {

template <class Job>
void run_on_host_pool(const ParallelFor& host, TaskQueues<Job>& queues) {
  const ParallelFor::Body serve = [](void* argument, int thread) {
    static_cast<TaskQueues<Job>*>(argument)->join(thread);
  };
  host.run(host.pool, queues.threads(), serve, &queues);
}

/// For a thread that OpenMP cannot serve. The others take the tasks of any that cannot be started.
template <class Job>
void run_on_new_threads(const TaskQueues<Job>& queues) {
  std::vector<std::thread> workers;
  const auto start_workers = [&] {
    for (int thread = 1; thread < queues.threads(); ++thread) {
      workers.emplace_back([&queues, thread] { queues.join(thread); });
    }
  };
#ifdef __cpp_exceptions
  try {
    start_workers();
  } catch (const std::exception&) {
  }
#else
  start_workers();
#endif
  queues.join(0);
  for (std::thread& worker : workers) worker.join();
}

inline namespace QDELTA_THREADING {

/// The library's own threads.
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

  template <class Job>
  void run(const TaskQueues<Job>& queues, int team_size) {
    if (queues.serve(0, backoff_.alone_until())) return;
    const Clock::time_point start = Clock::now();
    run_team(queues, team_size);
    const Clock::time_point end = Clock::now();
    backoff_.record_team(end, end - start - queues.time_worked());
  }

 private:
  /// The team has its full size even if some have nothing to do: GNU OpenMP ends the threads that a
  /// smaller team leaves over, and the next large one has to start them again.
  template <class Job>
  static void run_team(const TaskQueues<Job>& queues, [[maybe_unused]] int team_size) {
#ifdef _OPENMP
    if (omp_in_parallel() == 0 && thread_was_forked()) return run_on_new_threads(queues);
#pragma omp parallel num_threads(team_size)
    if (const int thread = omp_get_thread_num(); thread < queues.threads()) {
      queues.join(thread);
    }
#else
    queues.join(0);
#endif
  }

  Backoff backoff_;
};

}  // namespace QDELTA_THREADING
}  // namespace qdelta::detail::cpu
