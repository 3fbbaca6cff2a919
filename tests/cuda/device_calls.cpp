// Calls on device memory: their order, far offsets, and indices that nobody has checked.
#include <cuda_runtime_api.h>

#include <cstdint>
#include <future>
#include <vector>

#include "cuda/device_call.hpp"

namespace qdelta::test {
namespace {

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
  device.loss.check(device.gradients());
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

TEST_CASE("an engine's indices may hold anything") {
  const auto [tokens, key_dim] =
      GENERATE(table<Index, Index>({{1, 64}, {5, 64}, {70, 64}, {3, 7}}));
  DeviceCall call({.batch = 3, .tokens = tokens, .key_dim = key_dim, .dtype = DType::bf16});
  const auto upload = [&](const std::vector<Index>& entries) {
    return call.pool.upload(Tensor(view(entries)));
  };
  constexpr Index kFar = Index{1} << 40;
  call.states.slots = upload({0, 1, 2});
  call.states.initial_slots = upload({kFar, 1, -kFar});
  call.states.commit = upload({kFar, -kFar, tokens});
  if (GENERATE(false, true)) {
    call.states.snapshot_slots =
        upload({kFar, -kFar, 3, 4, kFar, -1, kFar, 3, 9, 3, 4, 5, 6, 7, -9}).reshaped({3, 5});
    call.states.snapshot_every = tokens == 70 ? 16 : 1;
  }
  forward(runtime::CudaExecutor(), call.in, call.states, call.out);
  for (const Index n : {0, 2}) fill(call.c.initial_state.view().select(0, n), 0);
  Results want = expected(call.c);
  fill(want.final_state.view().select(0, 1), 0);
  call.trial.check_close(call.results(), want);
}

TEST_CASE("a thread without a context has none after a call") {
  DeviceCall call({.tokens = 100, .key_dim = 64, .dtype = DType::bf16});
  const auto context = [] { return detail::gpu::ContextApi::get().current_context(); };
  REQUIRE(context() != nullptr);
  CUcontext left = context();
  std::async(std::launch::async, [&] {
    forward(runtime::CudaExecutor(), call.in, call.states, call.out);
    left = context();
  }).get();
  CHECK(left == nullptr);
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
