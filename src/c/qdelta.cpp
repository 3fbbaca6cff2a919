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
qdelta_status create(qdelta_executor** executor, const Make& make) {
  return guarded([&] {
    if (executor == nullptr) throw qd::Error("executor", "where to put the executor", "NULL");
    *executor = nullptr;
    *executor = new qdelta_executor{make()};
  });
}

template <class Call>
qdelta_status call_on(qdelta_executor* executor, const Call& call) {
  return guarded([&] {
    if (executor == nullptr) throw qd::Error("executor", "one from qdelta_create_cpu", "NULL");
    std::visit(call, executor->where);
  });
}

}  // namespace

qdelta_status qdelta_create_cpu(int32_t threads, qdelta_executor** executor) {
  return create(executor, [&] { return qd::runtime::cpu({.threads = threads}); });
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
  return call_on(executor, [&]<class Where>(Where& where) {
    qd::forward(where, qd::c::to_inputs(inputs, Where::device),
                qd::c::to_states(states, Where::device), qd::c::to_output(out, Where::device),
                qd::c::to_options(options));
  });
}

qdelta_status qdelta_backward(qdelta_executor* executor, const qdelta_inputs* inputs,
                              const qdelta_states* states, const qdelta_gradients* gradients,
                              const qdelta_options* options) {
  return call_on(executor, [&]<class Where>(Where& where) {
    const auto [given, wanted] = qd::c::to_gradients(gradients, Where::device);
    qd::backward(where, qd::c::to_inputs(inputs, Where::device),
                 qd::c::to_states(states, Where::device), given, wanted,
                 qd::c::to_options(options));
  });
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
