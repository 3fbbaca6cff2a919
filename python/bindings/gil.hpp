// Giving up and taking the GIL, in threads that may outlive the interpreter.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <exception>

namespace qdelta::python {

/// Returns `function()`, which may have to wait for the GIL. Before 3.14, Python ends a daemon
/// thread that does so at exit by unwinding its stack, which aborts the process at the first
/// noexcept frame. Such a thread sleeps here until the process ends, as later versions have it.
template <class Function>
auto sleeping_at_exit(const Function& function) {
  try {
    return function();
  } catch (...) {
    if (std::current_exception()) throw;  // null for that unwinding, which is no C++ exception
    for (;;) pause();
  }
}

/// Releases the GIL for a scope.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    sleeping_at_exit([&] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* thread_;
};

/// Holds the GIL for a scope.
class WithGil {
 public:
  WithGil() : before_(sleeping_at_exit(PyGILState_Ensure)) {}
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(before_); }

 private:
  PyGILState_STATE before_;
};

}  // namespace qdelta::python
