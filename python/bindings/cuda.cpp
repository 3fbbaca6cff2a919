#include "cuda.hpp"

#ifdef QDELTA_WITH_CUDA
#include <functional>
#include <map>
#include <mutex>
#include <utility>

#include "cuda/backend.hpp"
#endif

namespace qdelta::python {

#ifdef QDELTA_WITH_CUDA

namespace {

// A stream's executor is never freed: a captured graph may hold its workspace, and at exit the
// driver may be gone first. The lock keeps the launches of two calls from interleaving on it.
void run_on(const OnCuda& where, const std::function<void(runtime::CudaExecutor&)>& work) {
  static auto& mutex = *new std::mutex;
  static auto& executors = *new std::map<std::pair<int, void*>, runtime::CudaExecutor>;
  const auto [ordinal, stream] = where;
  const std::lock_guard lock(mutex);
  work(executors.try_emplace({ordinal, stream}, stream, ordinal).first->second);
}

}  // namespace

void OnCuda::run(const detail::Problem& problem) const {
  run_on(*this, [&](auto& cuda) { cuda.run(problem); });
}

void OnCuda::run(const detail::BackwardProblem& problem) const {
  run_on(*this, [&](auto& cuda) { cuda.run(problem); });
}

#else

void OnCuda::run(const detail::Problem& /*problem*/) const {
  throw Error("q", "host memory, because this qdelta was built without QDELTA_CUDA=ON",
              "CUDA memory");
}

void OnCuda::run(const detail::BackwardProblem& problem) const { run(problem.forward); }

#endif

}  // namespace qdelta::python
