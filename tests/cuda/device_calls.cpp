// Calls on device memory: graphs, the workspace, far offsets and indices that nobody has checked.
#include <cuda_runtime_api.h>

#include <cstdint>
#include <vector>

#include "cuda/gpu.hpp"
#include "properties/cases.hpp"
#include "qdelta/cuda/gpu.hpp"

namespace qdelta::test {
namespace {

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

TEST_CASE("a captured call replays bit for bit, even after the workspace has grown") {
  DeviceCall call({.lengths = {1, 3000, 0, 70, 1}, .key_dim = 64, .dtype = DType::bf16});
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  runtime::CudaExecutor cuda(stream);
  const bool reserved = GENERATE(true, false);
  if (reserved) cuda.reserve(detail::validate(call.in, call.states, call.out, {}, Device::cuda));
  const std::size_t before = cuda.workspace_bytes();

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "begin a capture");
  forward(cuda, call.in, call.states, call.out);
  check(cudaStreamEndCapture(stream, &graph), "end the capture");
  check(cudaGraphInstantiate(&replay, graph), "instantiate the graph");
  CHECK((cuda.workspace_bytes() == before) == reserved);

  const std::size_t captured = cuda.workspace_bytes();
  DeviceCall larger({.batch = 9, .tokens = 3000, .dtype = DType::bf16});
  forward(cuda, larger.in, larger.states, larger.out);
  CHECK(cuda.workspace_bytes() > captured);
  check(cudaGraphLaunch(replay, stream), "replay the graph");
  const Results replayed = call.results();
  call.trial.check_close(replayed, expected(call.c));

  forward(cuda, call.in, call.states, call.out);
  const Results direct = call.results();
  CHECK(same_bits(direct.out, replayed.out));
  CHECK(same_bits(direct.final_state, replayed.final_state));
  cudaGraphExecDestroy(replay);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(stream);
}

TEST_CASE("calls that follow each other without a pause see each other's states") {
  DeviceCall call({.tokens = 300, .key_dim = 128, .value_dim = 128, .dtype = DType::bf16});
  runtime::CudaExecutor cuda;
  States states = call.states;
  for (Index begin = 0, end = 0; begin < 300; begin = end) {
    end = begin + (begin % 100 == 0 ? 70 : 1);
    forward(cuda, call.in.tokens(begin, end), states, call.out.slice(1, begin, end));
    states.initial = states.final;
  }
  call.trial.check_close(call.results(), expected(call.c));
}

TEST_CASE("offsets past 2^31 elements", "[large]") {
  gpu();
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "query memory");
  if (free < std::size_t{36} << 30) {
    WARN("Left out: this test needs 36 GiB of GPU memory");
    return;
  }
  const auto [tokens, key_dim] = GENERATE(table<Index, Index>({{1, 64}, {70, 64}, {3, 7}}));
  DeviceCall call({.decay = tokens == 70 ? Decay::per_key : Decay::per_head,
                   .batch = 2,
                   .tokens = tokens,
                   .key_dim = key_dim,
                   .dtype = DType::bf16},
                  (Index{1} << 31) + 64);
  forward(runtime::CudaExecutor(), call.in, call.states, call.out);
  call.trial.check_close(call.results(), expected(call.c));
}

TEST_CASE("nothing has to be mapped around a tensor") {
  Recipe recipe{.tokens = 8191, .query_heads = 1, .key_heads = 1, .key_dim = 128, .value_dim = 64};
  if (GENERATE(false, true)) recipe.lengths = {17, 8174};
  recipe.dtype = DType::bf16;
  DeviceCall call(recipe);
  std::vector<detail::gpu::DeviceMemory> neighbours;
  for (View* tensor : {&call.in.q, &call.in.k, &call.in.v}) {
    neighbours.push_back(detail::gpu::allocate(Index{6} << 20));
    *tensor = call.pool.upload(DevicePool::download(*tensor));
    neighbours.push_back(detail::gpu::allocate(Index{6} << 20));
  }
  runtime::CudaExecutor cuda;
  cuda.reserve(detail::validate(call.in, call.states, call.out, {}, Device::cuda));
  neighbours.clear();
  forward(cuda, call.in, call.states, call.out);
  call.trial.check_close(call.results(), expected(call.c));
}

TEST_CASE("a slot past the end of the pool is padding") {
  const auto [tokens, key_dim] = GENERATE(table<Index, Index>({{1, 64}, {70, 64}, {3, 7}}));
  DeviceCall call({.batch = 3, .tokens = tokens, .key_dim = key_dim, .dtype = DType::bf16});
  const std::vector<Index> slots{3, 1, Index{1} << 40};
  call.states.slots = call.pool.upload(Tensor(view(slots)));
  forward(runtime::CudaExecutor(), call.in, call.states, call.out);
  Results want = expected(call.c);
  for (const Index n : {0, 2}) {
    fill(want.out.view().select(0, n), 0);
    fill(want.final_state.view().select(0, n), 0);
  }
  call.trial.check_close(call.results(), want);
}

TEST_CASE("bounds outside the tokens are clamped") {
  DeviceCall call({.lengths = {70, 1, 2000, 0}, .key_dim = GENERATE(64, 7), .dtype = DType::bf16});
  runtime::CudaExecutor cuda;
  // Results mean nothing if bounds go backwards, but the call has to stay within its memory.
  for (const std::vector<std::int32_t>& bounds :
       {std::vector{0, 2071, 0, 2071, 5}, std::vector{-9, 70, 71, 1 << 30, 2075}}) {
    call.in.cu_seqlens = call.pool.upload(Tensor(view(bounds)));
    forward(cuda, call.in, call.states, call.out);
  }
  call.trial.check_close(call.results(), expected(call.c));
}

TEST_CASE("host memory is refused") {
  DeviceCall call({});
  call.in.v = call.c.v;
  CHECK_THROWS_WITH(forward(runtime::CudaExecutor(), call.in, call.states, call.out),
                    "v: expected CUDA memory, got host memory");
}

}  // namespace
}  // namespace qdelta::test
