// A prompt and then single tokens on the GPU, with the headers alone, checked against one long
// call.
//
//   nvcc -std=c++20 -O2 -Iinclude -gencode arch=compute_90a,code=sm_90a cuda_prefill.cu
#include <cstdio>
#include <memory>
#include <qdelta/check/distance.hpp>
#include <qdelta/check/generate.hpp>
#include <qdelta/cuda/executor.cuh>

namespace qd = qdelta;

namespace {

/// A tensor in device memory. An engine has its own, and needs only `qd::view(…).on(Device::cuda)`.
class DeviceTensor {
 public:
  explicit DeviceTensor(qd::Tensor values) : host_(std::move(values)), view_(host_.view()) {
    cudaMalloc(&view_.data, bytes());
    cudaMemcpy(view_.data, host_.view().data, bytes(), cudaMemcpyHostToDevice);
  }
  DeviceTensor(const DeviceTensor&) = delete;
  DeviceTensor& operator=(const DeviceTensor&) = delete;
  ~DeviceTensor() { cudaFree(view_.data); }

  [[nodiscard]] qd::MutableView view() const { return view_.on(qd::Device::cuda); }

  const qd::Tensor& download() {
    cudaMemcpy(host_.view().data, view_.data, bytes(), cudaMemcpyDeviceToHost);
    return host_;
  }

 private:
  [[nodiscard]] std::size_t bytes() const { return host_.size() * qd::size_of(host_.dtype()); }

  qd::Tensor host_;
  qd::MutableView view_;
};

double prompt_then_tokens(qd::Cuda& cuda) {
  constexpr qd::Index kPrompt = 500;
  constexpr qd::Index kTokens = 512;
  const qd::Case c =
      qd::generate({.tokens = kTokens, .key_dim = 128, .value_dim = 128, .dtype = qd::DType::bf16});
  const DeviceTensor q(c.q), k(c.k), v(c.v), g(c.log_decay), beta(c.beta), lambda(c.lambda);
  const qd::Inputs in{.q = q.view(),
                      .k = k.view(),
                      .v = v.view(),
                      .log_decay = g.view(),
                      .beta = beta.view(),
                      .lambda = lambda.view()};

  // With bf16 vectors and a bf16 output, a prompt runs on the tensor cores.
  DeviceTensor out(qd::Tensor(in.shape().output(), qd::DType::bf16));
  const DeviceTensor state(qd::Tensor(qd::state_shape(in.shape())));
  const qd::States in_place{.initial = state.view(), .final = state.view()};
  qd::q_delta(cuda, in.tokens(0, kPrompt), in_place, out.view().slice(1, 0, kPrompt));
  for (qd::Index t = kPrompt; t < kTokens; ++t) {
    qd::q_delta(cuda, in.tokens(t, t + 1), in_place, out.view().slice(1, t, t + 1));
  }

  // An f64 output makes it the token loop in f64.
  DeviceTensor exact(qd::Tensor(in.shape().output(), qd::DType::f64));
  qd::q_delta(cuda, in, {}, exact.view());
  return qd::relative_error(out.download(), exact.download());
}

}  // namespace

int main() {
  std::unique_ptr<qd::Cuda> cuda;
  try {
    cuda = std::make_unique<qd::Cuda>();  // on the default stream
  } catch (const qd::CudaError& error) {
    std::printf("Skipped: %s\n", error.what());
    return 77;
  }
  const double error = prompt_then_tokens(*cuda);
  std::printf("bf16 is %.1e from f64\n", error);
  return error < 1e-2 ? 0 : 1;
}
