// Runs the heads of a large case on all cores.
#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <thread>
#include <vector>

#include "qdelta/check/report.hpp"

namespace qdelta::detail::checker {

/// Calls `work(task)` for each task. The calling thread takes part, and alone reports progress.
/// After an exception no task is begun, and it is thrown once the running ones have ended.
inline void run_tasks(Index count, const Shape& shape, const CheckOptions& options,
                      const std::function<void(Index)>& work) {
  constexpr Index kFewestProducts = 1 << 22;  // below this, starting threads takes longer
  const Index products =
      shape.batch * shape.tokens * shape.output_heads() * shape.key_dim * shape.value_dim;
  const Index most =
      options.threads > 0 ? options.threads : Index{std::thread::hardware_concurrency()};
  std::atomic<Index> next = 0;
  std::atomic<Index> done = 0;
  const auto serve = [&](bool reports) {
    try {
      for (Index task = next++; task < count; task = next++) {
        work(task);
        const Index so_far = ++done;
        if (reports && so_far < count) options.progress(so_far, count);
      }
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> others;  // whose destructors wait
  for (Index thread = 1; products >= kFewestProducts && thread < min_of(most, count); ++thread) {
    others.push_back(std::async(std::launch::async, serve, false));
  }
  serve(bool(options.progress));
  for (std::future<void>& other : others) other.get();
  if (options.progress) options.progress(count, count);
}

}  // namespace qdelta::detail::checker
