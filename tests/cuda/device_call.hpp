// A random call in device memory.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "cuda/gpu.hpp"
#include "properties/loss.hpp"
#include "qdelta/cuda/arch/memory.hpp"

namespace qdelta::test {

using detail::gpu::check;

/// Device memory for a test, in which the first axis of a tensor may have any stride.
class DevicePool {
 public:
  MutableView upload(const Tensor& host, Index first_stride = 0) {
    if (!host) return {};
    const View from = host;
    MutableView to{nullptr, from.dtype, from.shape, from.strides, Device::cuda};
    if (first_stride > 0) to.strides[0] = first_stride;
    memory_.push_back(detail::gpu::allocate(detail::byte_range(to).length));
    to.data = memory_.back().get();
    copy_entries(from, to);
    return to;
  }

  static Tensor download(const View& device) {
    Tensor host(device.shape, device.dtype);
    copy_entries(device, host);
    return host;
  }

  Inputs upload(const Case& c, Index first_stride = 0) {
    Inputs in = c.inputs();
    in.q = upload(c.q, first_stride), in.k = upload(c.k, first_stride);
    in.v = upload(c.v, first_stride), in.log_decay = upload(c.log_decay, first_stride);
    in.beta = upload(c.beta), in.lambda = upload(c.lambda), in.cu_seqlens = upload(c.cu_seqlens);
    return in;
  }

 private:
  static void copy_entries(const View& from, const MutableView& to) {
    const auto bytes = static_cast<std::size_t>(from.size() / from.shape[0] * size_of(from.dtype));
    for (Index i = 0; i < from.shape[0]; ++i) {
      check(cudaMemcpy(to.slice(0, i, i + 1).data, from.slice(0, i, i + 1).data, bytes,
                       cudaMemcpyDefault),
            "copy");
    }
    check(cudaDeviceSynchronize(), "copy");
  }

  std::vector<detail::gpu::DeviceMemory> memory_;
};

struct DeviceCall {
  Trial trial;
  Case c = generate(trial.recipe);
  DevicePool pool{};
  Inputs in{};
  States states{};
  MutableView out{};

  explicit DeviceCall(const Recipe& recipe, Index first_stride = 0)
      : trial{backends().back(), Random(seed()), recipe, {}} {
    const Results blank = c.blank_results(recipe.dtype, trial.result_type());
    in = pool.upload(c, first_stride);
    states = {pool.upload(c.initial_state), pool.upload(blank.final_state, first_stride)};
    out = pool.upload(blank.out, first_stride);
  }

  [[nodiscard]] Results results() const {
    check(cudaDeviceSynchronize(), "run the kernels");
    return {DevicePool::download(out), DevicePool::download(states.final)};
  }
};

/// The backward pass of a call, with gradients in the types of their inputs.
struct DeviceLoss {
  DeviceCall& call;
  Loss loss{call.trial, call.c};
  OutputGradients given{};
  InputGradients wanted{};

  explicit DeviceLoss(DeviceCall& of, Index first_stride = 0) : call(of) {
    const auto poison = [&](const Tensor& like) {
      return like ? call.pool.upload(poisoned(like.shape(), like.dtype()), first_stride)
                  : MutableView{};
    };
    const Case& c = call.c;
    loss.d_out = Tensor(loss.d_out, c.v.dtype());
    given = {call.pool.upload(loss.d_out, first_stride), call.pool.upload(loss.d_final)};
    wanted = {poison(c.q),    poison(c.k),      poison(c.v), poison(c.log_decay),
              poison(c.beta), poison(c.lambda), {},          poison(c.initial_state)};
  }

  void run(runtime::CudaExecutor& cuda) const {
    backward(cuda, call.in, {.initial = call.states.initial}, given, wanted);
  }

  [[nodiscard]] Gradients gradients() const {
    check(cudaDeviceSynchronize(), "run the kernels");
    const auto get = [](const View& device) {
      return device ? DevicePool::download(device) : Tensor{};
    };
    return {get(wanted.q),
            get(wanted.k),
            get(wanted.v),
            get(wanted.log_decay),
            get(wanted.beta),
            get(wanted.lambda),
            {},
            get(wanted.initial_state)};
  }
};

}  // namespace qdelta::test
