// The CUDA executor as C functions, for contenders.py.
#include <map>
#include <span>
#include <string>

#include "cuda/backend.hpp"
#include "qdelta/core/backward.hpp"

namespace qd = qdelta;

/// A strided array in device memory, or none if the rank is 0.
struct BenchTensor {
  void* data;
  std::int32_t dtype;
  std::int32_t rank;
  qd::Index shape[4];
  qd::Index strides[4];

  [[nodiscard]] qd::MutableView view() const {
    const auto axes = static_cast<std::size_t>(rank);
    return {data, static_cast<qd::DType>(dtype), qd::Dims(std::span(shape, axes)),
            qd::Dims(std::span(strides, axes)), qd::Device::cuda};
  }
};

struct BenchCall {
  BenchTensor q, k, v, log_decay, beta, lambda, cu_seqlens, initial, final, out;
  /// A backward pass if `d_out` is there, and then `final` and `out` are not.
  BenchTensor d_out, d_q, d_k, d_v, d_log_decay, d_beta, d_lambda;
  std::int32_t l2norm;
  std::int32_t value_first;
  void* stream;
};

static std::map<void*, qd::runtime::CudaExecutor> executors;

/// Frees all workspaces, and returns how large they were.
extern "C" std::size_t bench_free_workspaces() {
  std::size_t bytes = 0;
  for (const auto& [stream, executor] : executors) bytes += executor.workspace_bytes();
  executors.clear();
  return bytes;
}

/// Null, or what went wrong.
extern "C" const char* bench_run(const BenchCall* call) {
  static std::string message;
  try {
    const qd::Inputs in{.q = call->q.view(),
                        .k = call->k.view(),
                        .v = call->v.view(),
                        .log_decay = call->log_decay.view(),
                        .beta = call->beta.view(),
                        .lambda = call->lambda.view(),
                        .cu_seqlens = call->cu_seqlens.view(),
                        .l2norm = call->l2norm != 0};
    const qd::States states{call->initial.view(), call->final.view(),
                            call->value_first != 0 ? qd::StateLayout::vk : qd::StateLayout::kv};
    auto& cuda = executors.try_emplace(call->stream, call->stream).first->second;
    if (call->d_out.rank == 0) {
      qd::forward(cuda, in, states, call->out.view());
    } else {
      qd::backward(cuda, in, states, {.out = call->d_out.view()},
                   {call->d_q.view(), call->d_k.view(), call->d_v.view(), call->d_log_decay.view(),
                    call->d_beta.view(), call->d_lambda.view()});
    }
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}
