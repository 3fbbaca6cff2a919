// What a call allocates, and how far it can address.
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "cpu/host_memory.hpp"
#include "properties/cases.hpp"
#include "runtime/runtime.hpp"

namespace {

std::atomic<long> allocations{0};
std::atomic<bool> memory_is_full{false};

void* allocate(std::size_t size, std::size_t alignment) {
  ++allocations;
  void* memory = nullptr;
  if (memory_is_full || posix_memalign(&memory, alignment, size) != 0) throw std::bad_alloc();
  return memory;
}

}  // namespace

// NOLINTBEGIN(cppcoreguidelines-no-malloc)
void* operator new(std::size_t size) { return allocate(size, alignof(std::max_align_t)); }
void* operator new(std::size_t size, std::align_val_t to) {
  return allocate(size, std::size_t(to));
}
void* operator new(std::size_t size, const std::nothrow_t&) noexcept { return std::malloc(size); }
__attribute__((noinline)) void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { operator delete(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { operator delete(memory); }
void operator delete(void* memory, std::size_t, std::align_val_t) noexcept {
  operator delete(memory);
}
// NOLINTEND(cppcoreguidelines-no-malloc)

namespace qdelta::test {
namespace {

TEST_CASE("a decode step allocates nothing") {
  for (const StateLayout layout : {StateLayout::kv, StateLayout::vk}) {
    const Case c = generate({.batch = 3,
                             .tokens = 1,
                             .key_heads = 1,
                             .key_dim = 128,
                             .value_dim = 128,
                             .l2norm = true,
                             .dtype = DType::bf16});
    Tensor pool(state_shape(c.shape(), layout));
    Tensor out(c.shape().output(), DType::bf16);
    const std::vector<int> slots{2, -1, 0};
    runtime::Cpu cpu = runtime::cpu({.threads = 2});
    const long before = allocations;
    forward(cpu, c.inputs(), {pool, pool, layout, view(slots)}, out);
    CHECK(allocations - before == 0);
  }
}

TEST_CASE("a call on the host's threads and workspace allocates nothing") {
  Case c = generate({.batch = 2, .tokens = 40, .key_dim = 160, .value_dim = 160});
  c.beta = Tensor(c.beta.view().slice(2, 0, 1));
  Results got = c.blank_results(DType::f32, DType::f32);
  Gradients gradients = c.blank_gradients(DType::f32);
  const auto in_order = [](void*, int count, ParallelFor::Body body, void* argument) {
    for (int index = 0; index < count; ++index) body(argument, index);
  };
  runtime::Cpu cpu = runtime::cpu({.threads = 3, .parallel_for = {in_order}});
  const HostMemory memory(
      explain_backward(cpu, c.inputs(), c.states(), {got.out}, gradients.views()).workspace_bytes);
  cpu.set_workspace(memory);
  const auto train = [&](auto&& executor) {
    forward(executor, c.inputs(), c.states(got.final_state), got.out);
    backward(executor, c.inputs(), c.states(), {got.out}, gradients.views());
  };
  const long before = allocations;
  train(cpu);
  for (int thread = 0; thread < 3; ++thread) train(cpu.as_thread(thread, 3, memory));
  CHECK(allocations - before == 0);
}

/// A case whose every token is its first, at no cost in memory.
Inputs repeated(const Case& c, Index tokens) {
  Inputs in = c.inputs();
  for (View* tensor : {&in.q, &in.k, &in.v, &in.log_decay, &in.beta, &in.lambda}) {
    tensor->shape[1] = tokens;
    tensor->strides[1] = 0;
  }
  return in;
}

TEST_CASE("scratch memory does not grow up to a million tokens") {
  const Case c = generate({.tokens = 1,
                           .query_heads = 1,
                           .key_heads = 1,
                           .value_heads = 1,
                           .key_dim = 4,
                           .value_dim = 2});
  runtime::Cpu cpu = runtime::cpu({.threads = 1});
  Tensor out({1, Index{1} << 20, 1, 2});
  const Options options{.chunk = 128};
  forward(cpu, repeated(c, 256), {}, out.view().slice(1, 0, 256), options);
  const long before = allocations;
  forward(cpu, repeated(c, out.shape()[1]), {}, out, options);
  CHECK(allocations - before == 0);
  // A constant input settles.
  CHECK(relative_error(out.view().select(1, out.shape()[1] - 1), out.view().select(1, 5000)) <
        1e-5);
}

TEST_CASE("a backward pass that has to recompute segments gives the same gradients") {
  // 1 MiB a state, so that fewer than half of the 50 are kept at a time.
  const Case c = generate({.tokens = 99,
                           .query_heads = 1,
                           .key_heads = 1,
                           .value_heads = 1,
                           .key_dim = 512,
                           .value_dim = 512,
                           .seed = seed()});
  const Tensor d_out = Random(seed()).normal(c.shape().output(), DType::f32);
  Gradients kept = c.blank_gradients(DType::f32);
  Gradients recomputed = c.blank_gradients(DType::f32);
  backward(runtime::cpu(), c.inputs(), c.states(), {d_out}, kept.views());
  runtime::Cpu cpu = runtime::cpu({.threads = 1});
  backward(cpu, c.inputs(), c.states(), {d_out}, recomputed.views(), {.chunk = 2});
  CHECK(cpu.scratch_bytes() < 30 << 20);
  for (const auto member : {&Gradients::q, &Gradients::k, &Gradients::v, &Gradients::log_decay,
                            &Gradients::beta, &Gradients::initial_state}) {
    CHECK(relative_error(recomputed.*member, kept.*member) < 1e-5);
  }
}

TEST_CASE("running out of memory is an exception, and nothing is written") {
  const Case c = generate({.key_dim = 256, .value_dim = 256});
  Results got = c.blank_results(DType::f32, DType::f32);
  runtime::Cpu cpu = runtime::cpu();
  bool thrown = false;
  memory_is_full = true;
  try {
    forward(cpu, c.inputs(), c.states(got.final_state), got.out);
  } catch (const std::bad_alloc&) {
    thrown = true;
  }
  memory_is_full = false;
  CHECK(thrown);
  CHECK(same_bits(got.out, Tensor(got.out.shape())));
  forward(cpu, c.inputs(), c.states(got.final_state), got.out);
  CHECK(relative_error(got.out, expected(c).out) < 2e-6);
}

TEST_CASE("offsets reach past 2^32 elements") {
  const Case c = generate({.batch = 2, .tokens = 20, .seed = seed()});
  constexpr Index kTokenStride = Index{1} << 28;
  constexpr std::size_t kBytes = 20 * kTokenStride * sizeof(float);
  // Only the pages that are touched cost memory.
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(memory != MAP_FAILED);
  const MutableView both =
      view(static_cast<float*>(memory), {4, 20, 2, 24}, {48, kTokenStride, 24, 1});
  Inputs in = c.inputs();
  copy(c.v, both.slice(0, 0, 2));
  in.v = both.slice(0, 0, 2);
  for (const Method method : {Method::recurrent, Method::chunked}) {
    fill(both.slice(0, 2, 4), 0);
    forward(runtime::cpu(), in, c.states(), both.slice(0, 2, 4), {.method = method});
    CHECK(relative_error(both.slice(0, 2, 4), expected(c).out) < 2e-6);
  }
  munmap(memory, kBytes);
}

}  // namespace
}  // namespace qdelta::test
