// The C library, on device memory and a stream.
#include "c/describe.hpp"
#include "cuda/device_call.hpp"

namespace qdelta::test {
namespace {

TEST_CASE("the C library runs both passes on a stream", "[backward]") {
  DeviceCall call(
      {.lengths = {1, 200, 0, 70}, .key_dim = 128, .dtype = GENERATE(DType::bf16, DType::f32)});
  const DeviceLoss device(call);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  qdelta_executor* made = nullptr;
  REQUIRE(qdelta_create_cuda(0, stream, &made) == QDELTA_OK);
  const CExecutor cuda(made, qdelta_destroy);
  CHECK(std::string(qdelta_instruction_set(made)) == "cuda");

  const qdelta_inputs inputs = describe(call.in);
  qdelta_states states = describe(call.states);
  const qdelta_tensor out = describe(call.out);
  REQUIRE(qdelta_forward(made, &inputs, &states, &out, nullptr) == QDELTA_OK);
  states.final = {};
  const qdelta_gradients gradients = describe(device.given, device.wanted);
  REQUIRE(qdelta_backward(made, &inputs, &states, &gradients, nullptr) == QDELTA_OK);
  call.trial.check_close(call.results(), expected(call.c));
  device.loss.check(device.gradients());
  cudaStreamDestroy(stream);
}

TEST_CASE("it names a GPU that is not there") {
  gpu();
  qdelta_executor* made = nullptr;
  CHECK(qdelta_create_cuda(999, nullptr, &made) == QDELTA_FAILED);
  CHECK_THAT(qdelta_last_error(), contains("GPU 999"));
}

}  // namespace
}  // namespace qdelta::test
