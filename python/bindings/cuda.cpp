#include "cuda.hpp"

#ifdef QDELTA_WITH_CUDA
#include <map>
#include <mutex>
#include <utility>

#include "cuda/backend.hpp"
#endif

#include "module.hpp"

namespace qdelta::python {

#ifdef QDELTA_WITH_CUDA

// A stream's executor is never freed: a captured graph may hold its workspace, and at exit the
// driver may be gone first. The lock keeps the launches of two calls from interleaving on it.
void OnCuda::run(const detail::Problem& problem) const {
  static auto& mutex = *new std::mutex;
  static auto& executors = *new std::map<std::pair<int, void*>, runtime::CudaExecutor>;
  const std::lock_guard lock(mutex);
  executors.try_emplace({ordinal, stream}, stream, ordinal).first->second.run(problem);
}

#else

void OnCuda::run(const detail::Problem& /*problem*/) const {
  throw Error("q", "host memory, because this qdelta was built without QDELTA_CUDA=ON",
              "CUDA memory");
}

#endif

void OnCuda::run(const detail::BackwardProblem& /*problem*/) const {
  const nb::gil_scoped_acquire acquired;
  PyErr_SetString(PyExc_NotImplementedError,
                  "qdelta has no backward pass on CUDA: gradients need tensors on the CPU");
  throw nb::python_error();
}

}  // namespace qdelta::python
