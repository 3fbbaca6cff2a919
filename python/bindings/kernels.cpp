// forward and backward, on the executor that suits the arrays.
#include <pthread.h>

#include <atomic>

#include "call.hpp"
#include "cuda.hpp"
#include "qdelta/core/backward.hpp"
#include "reference.hpp"
#include "results.hpp"
#include "runtime/runtime.hpp"

namespace qdelta::python {
namespace {

// GNU OpenMP's workers do not survive a fork, and a child that waits for them hangs.
std::atomic<bool> workers_started = false;
std::atomic<bool> workers_lost = false;

/// Each calling thread keeps an executor, and so its scratch, from call to call.
runtime::Cpu& cpu_executor(int threads) {
  thread_local runtime::Cpu cpu = runtime::cpu();
  cpu.set_threads(threads);
  if (workers_lost) cpu.set_threads(1);
  if (!workers_started && cpu.threads() > 1) workers_started = true;
  return cpu;
}

/// Calls `work(executor)` without the GIL.
template <class Work>
void on_executor(const Call& call, nb::handle threads, std::uintptr_t stream, const Work& work) {
  const int count = scalar<int>("threads", threads, "an integer");
  const nb::gil_scoped_release released;
  if (call.reference || call.transposed_gram) {
    work(CompiledReference{call.transposed_gram});
  } else if (call.inputs.q.device == Device::cuda) {
    work(OnCuda{call.arrays.cuda_device(), reinterpret_cast<void*>(stream)});
  } else {
    work(cpu_executor(count));
  }
}

/// Returns the output and the final state. They are made here if `out` is None, and if
/// `final_state` is True.
nb::tuple run_forward(const nb::tuple& fields, nb::handle out, nb::handle final_state,
                      nb::handle slots, nb::handle snapshots, nb::handle snapshot_every,
                      nb::handle threads, std::uintptr_t stream) {
  Call call(fields);
  const auto given = [&](const char* name, nb::handle array) {
    return Result{nb::borrow(array), call.arrays.write(name, array)};
  };
  const Result output = out.is_none() ? new_output(call) : given("out", out);
  const Result state =
      final_state.is(Py_True) ? new_state(call) : given("final_state", final_state);
  call.states.final = state.view;
  call.states.slots = call.arrays.read("slots", slots);
  call.states.snapshots = call.arrays.write("snapshots", snapshots);
  call.states.snapshot_every = scalar<Index>("snapshot_every", snapshot_every, "an integer");
  on_executor(call, threads, stream, [&](auto&& executor) {
    qdelta::forward(executor, call.inputs, call.states, output.view, call.options);
  });
  return nb::make_tuple(output.array, state.array);
}

/// `gradients` has an array or None for each field of `InputGradients`.
void run_backward(const nb::tuple& fields, nb::handle grad_out, nb::handle grad_final_state,
                  const nb::tuple& gradients, nb::handle threads, std::uintptr_t stream) {
  Call call(fields);
  const OutputGradients given{call.arrays.read("grad_out", grad_out),
                              call.arrays.read("grad_final_state", grad_final_state)};
  const auto target = [&](int at) { return call.arrays.write("gradients", gradients[at]); };
  const InputGradients wanted{target(0), target(1), target(2), target(3),
                              target(4), target(5), target(6), target(7)};
  on_executor(call, threads, stream, [&](auto&& executor) {
    qdelta::backward(executor, call.inputs, call.states, given, wanted, call.options);
  });
}

const Binding kKernels([](nb::module_& module) {
  pthread_atfork(nullptr, nullptr, [] { workers_lost = workers_started.load(); });
  const auto any = nb::arg().none();
  module.def("forward", run_forward, any, any, any, any, any, any, any, any);
  module.def("backward", run_backward, any, any, any, any, any, any);
  module.def("instruction_set", [] { return runtime::cpu().instruction_set(); });
  module.attr("has_cuda") = OnCuda::kBuilt;
});

}  // namespace
}  // namespace qdelta::python
