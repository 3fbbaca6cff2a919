#include "executors.hpp"

#include <map>
#include <string_view>
#include <type_traits>
#include <utility>

#include "gil.hpp"
#include "reference.hpp"
#include "results.hpp"
#include "runtime/runtime.hpp"

#ifdef QDELTA_WITH_CUDA
#include "cuda/backend.hpp"
#endif

namespace qdelta::python {
namespace {

/// Each calling thread keeps an executor, and so its scratch, from call to call.
runtime::Cpu& cpu_executor(int threads) {
  thread_local runtime::Cpu cpu = runtime::cpu();
  cpu.set_threads(threads);
  return cpu;
}

#ifdef QDELTA_WITH_CUDA
constexpr bool kHasCuda = true;

/// These own no memory on the GPU, so nothing of one call is left for the next.
runtime::CudaExecutor& cuda_executor(int ordinal, std::uintptr_t stream) {
  thread_local std::map<std::pair<int, std::uintptr_t>, runtime::CudaExecutor> executors;
  return executors.try_emplace({ordinal, stream}, reinterpret_cast<void*>(stream), ordinal)
      .first->second;
}
#else
constexpr bool kHasCuda = false;
#endif

template <class Work>
auto on_executor(const Call& call, const Context& context, const Work& work) {
  if (call.reference || call.transposed_gram) return work(CompiledReference{call.transposed_gram});
  if (device_of(call) == Device::cpu) {
    return work(cpu_executor(call.threads != 0 ? call.threads : context.threads));
  }
#ifdef QDELTA_WITH_CUDA
  return work(cuda_executor(call.arrays.cuda_device(), context.stream));
#else
  throw Error("q", "host memory, because this qdelta was built without QDELTA_CUDA=ON",
              "CUDA memory");
#endif
}

nb::handle slow_kernel_warning;
nb::handle obstacles_reported;  ///< a set

/// Large enough for the choice of kernel to matter, and the caller has not asked for a token loop.
bool deserves_warning(const Call& call) {
  constexpr double kLarge = 0x1p27;  // 256 tokens of 32 heads of 128 × 128
  const double updates =
      static_cast<double>(call.inputs.v.size()) * static_cast<double>(call.inputs.k.shape[3]);
  return updates >= kLarge && call.options.method != Method::recurrent;
}

void warn_once(const KernelChoice& report) {
  // A chunked or a decode kernel may be second best, but it is not slow.
  const bool fast =
      report.method != Method::recurrent || std::string_view(report.kernel).starts_with("decode");
  if (fast || *report.obstacle == '\0') return;
  auto reported = nb::borrow<nb::set>(obstacles_reported);
  if (reported.contains(report.obstacle)) return;
  const int status = sleeping_at_exit([&] {
    return PyErr_WarnFormat(slow_kernel_warning.ptr(), 1,
                            "a large call runs on qdelta's kernel '%s', and not on a faster one: "
                            "%s. qdelta.explain reports this for any call.",
                            report.kernel, report.obstacle);
  });
  if (status != 0) throw nb::python_error();
  reported.add(report.obstacle);
}

const Binding kExecutors([](nb::module_& module) {
  slow_kernel_warning = PyErr_NewExceptionWithDoc(
      "qdelta.SlowKernelWarning", "A large call cannot use the fastest kernel, for a stated cause.",
      PyExc_UserWarning, nullptr);
  if (!slow_kernel_warning.is_valid()) throw nb::python_error();
  obstacles_reported = nb::set().release();
  module.attr("SlowKernelWarning") = slow_kernel_warning;
  module.attr("obstacles_reported") = obstacles_reported;
  module.attr("has_cuda") = kHasCuda;
  module.def("instruction_set", [] { return runtime::cpu().instruction_set(); });
});

}  // namespace

Device device_of(const Call& call) {
  return call.reference || call.transposed_gram ? Device::cpu : call.inputs.q.device;
}

template <class Problem>
KernelChoice explain(const Call& call, const Context& context, const Problem& problem) {
  return on_executor(call, context, [&](auto&& executor) { return executor.explain(problem); });
}

template <class Problem>
void run(Call& call, const Context& context, const Problem& problem) {
  on_executor(call, context, [&]<class Executor>(Executor&& executor) {
    if constexpr (std::remove_cvref_t<Executor>::device == Device::cuda) {
      // torch's allocator reuses the workspace only for later work on this stream, and during a
      // capture it takes it from the graph's own pool.
      const KernelChoice report = executor.explain(problem);
      if (deserves_warning(call)) warn_once(report);
      const Index bytes = report.workspace_bytes;
      executor.set_workspace({bytes > 0 ? new_bytes(call, bytes) : nullptr, bytes});
    } else if (deserves_warning(call)) {
      warn_once(executor.explain(problem));
    }
    const WithoutGil released;
    executor.run(problem);
  });
}

template KernelChoice explain(const Call&, const Context&, const detail::Problem&);
template KernelChoice explain(const Call&, const Context&, const detail::BackwardProblem&);
template void run(Call&, const Context&, const detail::Problem&);
template void run(Call&, const Context&, const detail::BackwardProblem&);

}  // namespace qdelta::python
