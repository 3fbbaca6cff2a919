// The hook through which a call runs on the threads of its host.
#pragma once

namespace qdelta {

/// A thread pool of the host's. `run` has to call `body(argument, i)` once for each i below
/// `count`, on any threads and in any order, and to return when all have. A body waits only for
/// others that have started, so one thread can run them all. None throws. `count` is at least 2,
/// and at most the executor's threads.
struct ParallelFor {
  using Body = void (*)(void* argument, int index);

  void (*run)(void* pool, int count, Body body, void* argument) = nullptr;
  void* pool = nullptr;

  explicit operator bool() const { return run != nullptr; }
};

}  // namespace qdelta
