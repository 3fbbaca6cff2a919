// The public interface of the CUDA backend. The rest is pinned in tests/surface.
#include "cuda/instances.cuh"
#include "qdelta/cuda/executor.cuh"
#include "surface/pin.hpp"

namespace qdelta::test {
namespace {

[[maybe_unused]] void pin_cuda(Cuda& cuda, cudaStream_t stream, const Inputs& in,
                               const States& states, const MutableView& out,
                               const OutputGradients& given, const InputGradients& wanted,
                               const __nv_bfloat16* bf16s, __half* halves) {
  static_assert(Executor<Cuda> && std::movable<Cuda> && std::default_initializable<Cuda>);
  static_assert(Cuda::device == Device::cuda);
  static_assert(std::derived_from<CudaError, std::runtime_error>);
  PIN_CALL(Cuda, Cuda{stream});
  PIN_CALL(Cuda, Cuda{stream, 1});
  PIN_CALL(std::size_t, std::as_const(cuda).workspace_bytes());
  PIN_CALL(void, cuda.reserve(in, states, out));
  PIN_CALL(void, cuda.reserve(in, states, out, Options{}));
  PIN_CALL(void, cuda.reserve(in, states, given, wanted));
  PIN_CALL(void, cuda.reserve(in, states, given, wanted, Options{}));
  PIN_CALL(void, cuda.set_workspace(Workspace{}));
  PIN_CALL(KernelChoice, explain(cuda, in, states, out));
  PIN_CALL(KernelChoice, explain_backward(cuda, in, states, given, wanted));
  PIN_CALL(void, forward(cuda, in, states, out));
  PIN_CALL(void, backward(cuda, in, states, given, wanted));
  PIN_CALL(View, view(bf16s, {1, 2}).on(Device::cuda));
  PIN_CALL(MutableView, view(halves, {1, 2}).on(Device::cuda));
}

}  // namespace
}  // namespace qdelta::test
