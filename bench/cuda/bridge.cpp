// The CUDA executor as one C function, for ours.py.
#include <map>
#include <span>
#include <string>

#include "cuda/backend.hpp"
#include "qdelta/core/forward.hpp"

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
  std::int32_t l2norm;
  std::int32_t value_first;
  void* stream;
};

/// Null, or what went wrong.
extern "C" const char* bench_forward(const BenchCall* call) {
  static std::map<void*, qd::runtime::CudaExecutor> executors;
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
    qd::forward(executors.try_emplace(call->stream, call->stream).first->second, in, states,
                call->out.view());
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}
