// The workspace, the caller's or the executor's, in a stream and in graphs.
#include <cuda_runtime_api.h>

#include <functional>

#include "cuda/device_call.hpp"

namespace qdelta::test {
namespace {

/// Calls on a stream of their own, as a graph.
class Captured {
 public:
  Captured() {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a stream");
  }
  Captured(const Captured&) = delete;
  Captured& operator=(const Captured&) = delete;
  ~Captured() {
    cudaGraphExecDestroy(replay_);
    cudaGraphDestroy(graph_);
    cudaStreamDestroy(stream_);
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_; }

  void capture(const std::function<void()>& calls) { capture_on(stream_, calls); }
  void capture_on(cudaStream_t stream, const std::function<void()>& calls) {
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "begin a capture");
    calls();
    check(cudaStreamEndCapture(stream, &graph_), "end the capture");
    check(cudaGraphInstantiate(&replay_, graph_), "instantiate the graph");
  }
  void replay() const { replay_on(stream_); }
  void replay_on(cudaStream_t stream) const {
    check(cudaGraphLaunch(replay_, stream), "replay the graph");
  }

 private:
  cudaStream_t stream_ = nullptr;
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t replay_ = nullptr;
};

TEST_CASE("a captured backward pass repeats bit for bit", "[backward]") {
  DeviceCall call({.decay = GENERATE(Decay::per_head, Decay::per_key),
                   .lengths = {1, 3000, 0, 70, 1},
                   .key_dim = GENERATE(64, 7),
                   .dtype = DType::bf16});
  const DeviceLoss first(call);
  DeviceLoss second(call);
  second.given = first.given;
  Captured graph;
  runtime::CudaExecutor cuda(graph.stream());
  graph.capture([&] { first.run(cuda); });
  graph.replay();
  second.run(cuda);
  const Gradients replayed = first.gradients();
  const Gradients direct = second.gradients();
  first.loss.check(replayed);
  for (const auto& [name, field] : detail::kGradientFields) {
    CHECK(same_bits(replayed.*field, direct.*field));
  }
}

TEST_CASE("a captured call replays bit for bit, even after the workspace has grown") {
  DeviceCall call({.lengths = {1, 3000, 0, 70, 1}, .key_dim = 64, .dtype = DType::bf16});
  Captured graph;
  runtime::CudaExecutor cuda(graph.stream());
  const bool reserved = GENERATE(true, false);
  if (reserved) cuda.reserve(detail::validate(call.in, call.states, call.out, {}, Device::cuda));
  const std::size_t before = cuda.workspace_bytes();

  graph.capture([&] { forward(cuda, call.in, call.states, call.out); });
  CHECK((cuda.workspace_bytes() == before) == reserved);

  const std::size_t captured = cuda.workspace_bytes();
  DeviceCall larger({.batch = 9, .tokens = 3000, .dtype = DType::bf16});
  forward(cuda, larger.in, larger.states, larger.out);
  CHECK(cuda.workspace_bytes() > captured);
  graph.replay();
  const Results replayed = call.results();
  call.trial.check_close(replayed, expected(call.c));

  forward(cuda, call.in, call.states, call.out);
  const Results direct = call.results();
  CHECK(same_bits(direct.out, replayed.out));
  CHECK(same_bits(direct.final_state, replayed.final_state));
}

Recipe long_prompt(Index tokens) {
  return {.tokens = tokens,
          .key_dim = 64,
          .value_dim = 64,
          .dtype = DType::bf16,
          .seed = static_cast<std::uint64_t>(tokens)};
}

TEST_CASE("graphs that were captured on one stream can be replayed at once") {
  DeviceCall first(long_prompt(4000));
  DeviceCall second(long_prompt(3900));
  Captured one;
  Captured other;
  runtime::CudaExecutor cuda(one.stream());
  one.capture([&] { forward(cuda, first.in, first.states, first.out); });
  const std::size_t for_one = cuda.workspace_bytes();
  other.capture_on(one.stream(), [&] { forward(cuda, second.in, second.states, second.out); });
  CHECK(cuda.workspace_bytes() > for_one);
  for (int round = 0; round < 20; ++round) {
    one.replay();
    other.replay();
  }
  first.trial.check_close(first.results(), expected(first.c));
  second.trial.check_close(second.results(), expected(second.c));
}

TEST_CASE("the workspace of a destroyed graph serves a later one") {
  DeviceCall call(long_prompt(500));
  const Captured owner;
  runtime::CudaExecutor cuda(owner.stream());
  constexpr std::size_t kGraphs = 40;
  for (std::size_t round = 0; round < kGraphs; ++round) {
    Captured graph;
    graph.capture_on(owner.stream(), [&] { forward(cuda, call.in, call.states, call.out); });
    graph.replay();
    call.trial.check_close(call.results(), expected(call.c));
  }
  // CUDA tells of a graph's end from a thread of its own, so a few may be late.
  const auto needed =
      static_cast<std::size_t>(explain(cuda, call.in, call.states, call.out).workspace_bytes);
  CHECK(cuda.workspace_bytes() < kGraphs / 2 * needed);
}

TEST_CASE("a caller's workspace of the size that was asked for is all that a call uses",
          "[backward]") {
  DeviceCall call({.decay = GENERATE(Decay::per_head, Decay::per_key),
                   .lengths = {1, 3000, 0, 70},
                   .key_dim = GENERATE(64, 7),
                   .dtype = DType::bf16});
  const DeviceLoss device(call);
  runtime::CudaExecutor cuda;
  const auto supply = [&](Index bytes) {
    const Workspace workspace{call.pool.upload(poisoned({1, bytes / 4}, DType::f32)).data, bytes};
    cuda.set_workspace(workspace);
    return workspace;
  };
  const Workspace exact = supply(explain(cuda, call.in, call.states, call.out).workspace_bytes);
  forward(cuda, call.in, call.states, call.out);
  call.trial.check_close(call.results(), expected(call.c));
  supply(
      explain_backward(cuda, call.in, {.initial = call.states.initial}, device.given, device.wanted)
          .workspace_bytes);
  device.run(cuda);
  device.loss.check(device.gradients());
  CHECK(cuda.workspace_bytes() == 0);

  cuda.set_workspace({exact.data, exact.bytes - 1});
  CHECK_THROWS_WITH(forward(cuda, call.in, call.states, call.out),
                    contains("workspace: expected at least " + std::to_string(exact.bytes)));
  cuda.set_workspace({});
  forward(cuda, call.in, call.states, call.out);
  CHECK(cuda.workspace_bytes() == static_cast<std::size_t>(exact.bytes));
}

}  // namespace
}  // namespace qdelta::test
