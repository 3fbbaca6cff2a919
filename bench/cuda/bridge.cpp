// The CUDA executor as C functions, for contenders.py.
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "cuda/backend.hpp"
#include "qdelta/core/backward.hpp"

namespace qd = qdelta;

/// A strided array in device memory.
struct BenchTensor {
  void* data;
  std::int32_t dtype;
  std::int32_t rank;
  qd::Index shape[qd::kMaxRank];
  qd::Index strides[qd::kMaxRank];

  [[nodiscard]] qd::MutableView view() const {
    const auto axes = static_cast<std::size_t>(rank);
    return {data, static_cast<qd::DType>(dtype), qd::Dims(std::span(shape, axes)),
            qd::Dims(std::span(strides, axes)), qd::Device::cuda};
  }
};

/// A tensor or an option, under its name in Python.
struct BenchArgument {
  const char* name;
  BenchTensor tensor;
  qd::Index option;
};

static std::map<void*, qd::runtime::CudaExecutor> executors;

/// Frees all workspaces, and returns how large they were.
extern "C" std::size_t bench_free_workspaces() {
  std::size_t bytes = 0;
  for (const auto& [stream, executor] : executors) bytes += executor.workspace_bytes();
  executors.clear();
  return bytes;
}

/// A backward pass if `grad_out` is among the arguments. Returns null, or what went wrong.
extern "C" const char* bench_run(const BenchArgument* arguments, std::size_t count, void* stream) {
  struct {
    qd::Inputs inputs;
    qd::States states;
    qd::Options options;
    qd::MutableView out;
    qd::OutputGradients given;
    qd::InputGradients wanted;
  } call{};
  for (const BenchArgument& given : std::span(arguments, count)) {
    const auto named = [&](const qd::detail::Argument& row) {
      return row.python != nullptr && std::string_view(row.python) == given.name;
    };
    qd::detail::for_each_tensor(
        [&](const auto& row, auto& field) {
          if (named(row)) field = given.tensor.view();
        },
        call);
    qd::detail::for_each_option(
        [&]<class Field>(const auto& row, Field& field) {
          if (named(row)) field = static_cast<Field>(given.option);
        },
        call);
  }
  static std::string message;
  try {
    auto& cuda = executors.try_emplace(stream, stream).first->second;
    if (call.given.out) {
      qd::backward(cuda, call.inputs, call.states, call.given, call.wanted, call.options);
    } else {
      qd::forward(cuda, call.inputs, call.states, call.out, call.options);
    }
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}
