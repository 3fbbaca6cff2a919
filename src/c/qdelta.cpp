// The functions of qdelta.h. No exception leaves them.
#include "qdelta.h"

#include <cstdio>
#include <new>
#include <variant>

#include "c/convert.hpp"
#include "reference/compiled.hpp"
#include "runtime/runtime.hpp"

#ifdef QDELTA_WITH_CUDA
#include "cuda/backend.hpp"
#endif

namespace qd = qdelta;

struct qdelta_executor {
#ifdef QDELTA_WITH_CUDA
  std::variant<qd::runtime::Cpu, qd::runtime::Reference, qd::runtime::CudaExecutor> where;
#else
  std::variant<qd::runtime::Cpu, qd::runtime::Reference> where;
#endif
  int threads = 0;  ///< as the caller asked for them
};

namespace {

// Of fixed size, so that reporting a lack of memory needs none.
thread_local char last_error[512];

qdelta_status fail(qdelta_status status, const char* cause) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", cause);
  return status;
}

template <class Work>
qdelta_status guarded(const Work& work) noexcept {
  try {
    work();
    return QDELTA_OK;
  } catch (const qd::Error& error) {
    return fail(QDELTA_INVALID_ARGUMENT, error.what());
  } catch (const qd::c::Unsupported& error) {
    return fail(QDELTA_UNSUPPORTED, error.what());
  } catch (const std::bad_alloc&) {
    return fail(QDELTA_OUT_OF_MEMORY, "out of memory");
  } catch (const std::length_error&) {
    return fail(QDELTA_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return fail(QDELTA_FAILED, error.what());
  } catch (...) {
    return fail(QDELTA_FAILED, "an unknown error");
  }
}

template <class Make>
qdelta_status create(qdelta_executor** executor, const Make& make, int threads = 0) {
  return guarded([&] {
    if (executor == nullptr) throw qd::Error("executor", "where to put the executor", "NULL");
    *executor = nullptr;
    *executor = new qdelta_executor{make(), threads};
  });
}

/// Runs an action when its scope ends.
template <class Action>
struct Finally {
  Action action;
  ~Finally() { action(); }
};
template <class Action>
Finally(Action) -> Finally<Action>;

/// Calls `work(executor)`, with the caller's workspace in place for that long.
template <class Where, class Work>
void with_workspace(Where& where, const qd::Workspace& workspace, const Work& work) {
  // The reference needs none, so any will do.
  if constexpr (requires { where.set_workspace(workspace); }) {
    if (workspace.data != nullptr || workspace.bytes != 0) {
      where.set_workspace(workspace);
      const Finally restore{[&] { where.set_workspace({}); }};
      return work(where);
    }
  }
  work(where);
}

/// The same with the caller's threads too.
template <class Where, class Work>
void with_resources(Where& where, int own_threads, const qd::c::HostResources& host,
                    const Work& work) {
  if (host.thread_count == 0) return with_workspace(where, host.workspace, work);
  if constexpr (std::is_same_v<Where, qd::runtime::Cpu>) {
    if (!host.parallel_for) {
      // This leaves the executor as it is, so the threads may share one.
      return work(where.as_thread(host.thread_index, host.thread_count, host.workspace));
    }
    where.set_parallel_for(host.parallel_for, host.thread_count);
    const Finally restore{[&] { where.set_parallel_for({}, own_threads); }};
    with_workspace(where, host.workspace, work);
  } else {
    throw qd::Error("thread_count", "0, because the executor is not from qdelta_create_cpu",
                    std::to_string(host.thread_count));
  }
}

/// Calls `work(executor, call, device)` on the library's forms of these arguments.
template <class Work>
qdelta_status call_on(qdelta_executor* executor, const qdelta_inputs* inputs,
                      const qdelta_states* states, const qdelta_options* options,
                      const Work& work) {
  return guarded([&] {
    if (executor == nullptr) throw qd::Error("executor", "one from qdelta_create_cpu", "NULL");
    const auto on = [&]<class Where>(Where& where) {
      const qd::c::Call call = qd::c::to_call(inputs, states, options, Where::device);
      with_resources(where, executor->threads, call.host,
                     [&](auto&& lent) { work(lent, call, Where::device); });
    };
    std::visit(on, executor->where);
  });
}

}  // namespace

qdelta_status qdelta_create_cpu(int32_t threads, qdelta_executor** executor) {
  return create(
      executor, [&] { return qd::runtime::cpu({.threads = threads}); }, threads);
}

qdelta_status qdelta_create_reference(qdelta_executor** executor) {
  return create(executor, [] { return qd::runtime::Reference{}; });
}

qdelta_status qdelta_create_cuda([[maybe_unused]] int32_t device, [[maybe_unused]] void* stream,
                                 qdelta_executor** executor) {
#ifdef QDELTA_WITH_CUDA
  return create(executor, [&] { return qd::runtime::CudaExecutor(stream, device); });
#else
  return create(executor, []() -> qd::runtime::Reference {
    throw qd::c::Unsupported("this library was built without CUDA (-DQDELTA_CUDA=ON)");
  });
#endif
}

void qdelta_destroy(qdelta_executor* executor) { delete executor; }

qdelta_status qdelta_forward(qdelta_executor* executor, const qdelta_inputs* inputs,
                             const qdelta_states* states, const qdelta_tensor* out,
                             const qdelta_options* options) {
  const auto work = [&](auto& where, const qd::c::Call& call, qd::Device device) {
    qd::forward(where, call.inputs, call.states, qd::c::to_output(out, device), call.options);
  };
  return call_on(executor, inputs, states, options, work);
}

qdelta_status qdelta_backward(qdelta_executor* executor, const qdelta_inputs* inputs,
                              const qdelta_states* states, const qdelta_gradients* gradients,
                              const qdelta_options* options) {
  const auto work = [&](auto& where, const qd::c::Call& call, qd::Device device) {
    const auto [given, wanted] = qd::c::to_gradients(gradients, device);
    qd::backward(where, call.inputs, call.states, given, wanted, call.options);
  };
  return call_on(executor, inputs, states, options, work);
}

qdelta_status qdelta_explain(qdelta_executor* executor, const qdelta_inputs* inputs,
                             const qdelta_states* states, const qdelta_tensor* out,
                             const qdelta_options* options, qdelta_kernel_choice* choice) {
  const auto work = [&](auto& where, const qd::c::Call& call, qd::Device device) {
    const qd::MutableView output = qd::c::to_output(out, device);
    qd::c::write_choice(qd::explain(where, call.inputs, call.states, output, call.options), choice);
  };
  return call_on(executor, inputs, states, options, work);
}

qdelta_status qdelta_explain_backward(qdelta_executor* executor, const qdelta_inputs* inputs,
                                      const qdelta_states* states,
                                      const qdelta_gradients* gradients,
                                      const qdelta_options* options, qdelta_kernel_choice* choice) {
  const auto work = [&](auto& where, const qd::c::Call& call, qd::Device device) {
    const auto [given, wanted] = qd::c::to_gradients(gradients, device);
    qd::c::write_choice(
        qd::explain_backward(where, call.inputs, call.states, given, wanted, call.options), choice);
  };
  return call_on(executor, inputs, states, options, work);
}

const char* qdelta_last_error() { return last_error; }

const char* qdelta_status_name(int32_t status) {
  constexpr const char* kNames[] = {"ok", "invalid argument", "out of memory", "unsupported",
                                    "failed"};
  return status >= 0 && status < std::ssize(kNames) ? kNames[status] : "unknown status";
}

const char* qdelta_instruction_set(const qdelta_executor* executor) {
  if (executor == nullptr) return "";
  if (const auto* cpu = std::get_if<qd::runtime::Cpu>(&executor->where)) {
    return cpu->instruction_set();
  }
  return std::holds_alternative<qd::runtime::Reference>(executor->where) ? "reference" : "cuda";
}

int32_t qdelta_threads(const qdelta_executor* executor) {
  if (executor == nullptr) return 0;
  const auto* cpu = std::get_if<qd::runtime::Cpu>(&executor->where);
  return cpu != nullptr ? cpu->threads() : 1;
}

const char* qdelta_version() { return QDELTA_VERSION_STRING; }
