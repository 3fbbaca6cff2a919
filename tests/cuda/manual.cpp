// The CUDA code of the manual runs.
#include "cuda/manual.hpp"

#include "cuda/device_call.hpp"

namespace qdelta::test {
namespace {

TEST_CASE("cuda.md: a call, its report, and the caller's workspace") {
  DeviceCall call({.rule = Rule::deltanet, .tokens = 100, .dtype = DType::f16});
  const MutableView state = call.pool.upload(call.c.initial_state);
  const MutableView out = call.pool.upload(poisoned(call.out.shape, DType::f16));
  const auto memory = detail::gpu::allocate(Index{32} << 20);

  run_cuda_page(call.in, state, out, call.states, call.out, memory.get());

  const Results want = expected(call.c);
  call.trial.check_close({DevicePool::download(out), DevicePool::download(state)}, want);
  call.trial.check_close(call.results(), want);
}

}  // namespace
}  // namespace qdelta::test
