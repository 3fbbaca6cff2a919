// Calls on device memory: graphs, the workspace, far offsets and indices that nobody has checked.
#include <cuda_runtime_api.h>

#include <cstdint>
#include <vector>

#include "cuda/gpu.hpp"
#include "properties/loss.hpp"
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

  void capture(const std::function<void()>& calls) {
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "begin a capture");
    calls();
    check(cudaStreamEndCapture(stream_, &graph_), "end the capture");
    check(cudaGraphInstantiate(&replay_, graph_), "instantiate the graph");
  }
  void replay() const { check(cudaGraphLaunch(replay_, stream_), "replay the graph"); }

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
  first.loss.check(replayed, 5);
  for (const auto& [name, field] : detail::kGradientFields) {
    CHECK(same_bits(replayed.*field, direct.*field));
  }
}

TEST_CASE("tokens outside all sequences get no gradient", "[backward]") {
  DeviceCall call({.lengths = {70, 1, 200, 9}, .key_dim = GENERATE(64, 7), .dtype = DType::bf16});
  const DeviceLoss device(call);
  runtime::CudaExecutor cuda;
  for (const std::vector<std::int32_t>& bounds :
       {std::vector{0, 280, 0, 280, 5}, std::vector{70, 70, 71, 271, 271}}) {
    call.in.cu_seqlens = call.pool.upload(Tensor(view(bounds)));
    device.run(cuda);
  }
  const Gradients got = device.gradients();
  const Gradients want = expected_gradients(call.c, {device.loss.d_out, device.loss.d_final});
  for (const auto field : {&Gradients::q, &Gradients::v, &Gradients::beta}) {
    const View all = got.*field;
    call.trial.check_close(all.slice(1, 70, 271), (want.*field).view().slice(1, 70, 271), 5);
    for (const View& outside : {all.slice(1, 0, 70), all.slice(1, 271, 280)}) {
      CHECK(relative_error(outside, Tensor(outside.shape)) == 0);
    }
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

bool has_room(std::size_t gibibytes) {
  gpu();
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "query memory");
  if (free >= gibibytes << 30) return true;
  WARN("Left out: this test needs " << gibibytes << " GiB of GPU memory");
  return false;
}

TEST_CASE("offsets past 2^31 elements", "[large]") {
  if (!has_room(36)) return;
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

TEST_CASE("gradients at offsets past 2^31 elements", "[large][backward]") {
  if (!has_room(52)) return;
  DeviceCall call({.decay = GENERATE(Decay::per_head, Decay::per_key),
                   .batch = 2,
                   .tokens = 70,
                   .key_dim = GENERATE(64, 7),
                   .dtype = DType::bf16});
  const DeviceLoss device(call, (Index{1} << 31) + 64);
  runtime::CudaExecutor cuda;
  device.run(cuda);
  device.loss.check(device.gradients(), 5);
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
