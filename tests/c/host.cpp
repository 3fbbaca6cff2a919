// Through the C library: the choice of kernel, and calls on the caller's memory and threads.
#include <cstdlib>
#include <thread>

#include "c/describe.hpp"
#include "qdelta/check/distance.hpp"
#include "qdelta/check/generate.hpp"
#include "runtime/runtime.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

/// Calls `body(i)` on a thread of its own for each i below `count`.
template <class Body>
void on_threads(int count, const Body& body) {
  std::vector<std::thread> threads;
  threads.reserve(static_cast<std::size_t>(count));
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
  for (std::thread& thread : threads) thread.join();
}

/// A qdelta_parallel_for whose pool is a count of its uses.
void counting_pool(void* pool, int count, void (*body)(void*, int), void* argument) {
  ++*static_cast<int*>(pool);
  on_threads(count, [&](int i) { body(argument, i); });
}

/// A forward or backward call that is large enough for several threads.
struct HostCall {
  bool is_backward = GENERATE(false, true);
  Case c = generate({.tokens = 70, .value_heads = 6, .key_dim = 32, .value_dim = 32});
  Results results = c.blank_results(DType::f32, DType::f32);
  Gradients gradients = c.blank_gradients(DType::f32);
  qdelta_inputs inputs = describe(c.inputs());
  qdelta_states states = describe(is_backward ? c.states() : c.states(results.final_state));
  qdelta_tensor out = describe(results.out);
  qdelta_gradients wanted = describe({c.v}, gradients.views());
  qdelta_options options = describe(Options{});
  CExecutor cpu = c_cpu();
  std::unique_ptr<void, void (*)(void*)> memory{nullptr, std::free};

  qdelta_status run(const qdelta_options& with) {
    return is_backward ? qdelta_backward(cpu.get(), &inputs, &states, &wanted, &with)
                       : qdelta_forward(cpu.get(), &inputs, &states, &out, &with);
  }

  qdelta_kernel_choice choice() {
    qdelta_kernel_choice told{};
    told.struct_size = sizeof told;
    REQUIRE((is_backward
                 ? qdelta_explain_backward(cpu.get(), &inputs, &states, &wanted, &options, &told)
                 : qdelta_explain(cpu.get(), &inputs, &states, &out, &options, &told)) ==
            QDELTA_OK);
    return told;
  }

  void lend_workspace() {
    const Index bytes = choice().workspace_bytes;
    const Index whole = detail::round_up(bytes, QDELTA_WORKSPACE_ALIGNMENT);
    memory.reset(std::aligned_alloc(QDELTA_WORKSPACE_ALIGNMENT, static_cast<std::size_t>(whole)));
    options.workspace = memory.get();
    options.workspace_bytes = bytes;
  }

  /// The results so far have the bits of a plain call, which the executor still takes.
  void check_results() {
    std::vector<Tensor*> written{&results.out, &results.final_state};
    if (is_backward) written = {&gradients.q, &gradients.v, &gradients.beta};
    std::vector<Tensor> got;
    got.reserve(written.size());
    for (Tensor* tensor : written) {
      got.push_back(*tensor);
      fill(*tensor, 1);
    }
    REQUIRE(run(describe(Options{})) == QDELTA_OK);
    for (std::size_t i = 0; i < got.size(); ++i) CHECK(relative_error(got[i], *written[i]) == 0);
    CHECK(qdelta_threads(cpu.get()) == 1);
  }
};

TEST_CASE_METHOD(HostCall, "the choice of kernel is that of C++, and nothing else is written") {
  options.method = QDELTA_METHOD_RECURRENT;
  const Options same{.method = Method::recurrent};
  runtime::Cpu theirs = runtime::cpu({1});
  const KernelChoice want =
      is_backward ? explain_backward(theirs, c.inputs(), c.states(), {c.v}, gradients.views(), same)
                  : explain(theirs, c.inputs(), c.states(results.final_state), results.out, same);
  const qdelta_kernel_choice got = choice();
  CHECK(std::string(got.kernel) == want.kernel);
  CHECK(std::string(got.reason) == want.reason);
  CHECK(std::string(got.obstacle) == want.obstacle);
  CHECK(got.workspace_bytes == want.workspace_bytes);
  CHECK(got.method == static_cast<int>(want.method));
  CHECK(relative_error(results.out, Tensor(results.out.shape())) == 0);
  CHECK(qdelta_explain(cpu.get(), &inputs, &states, &out, nullptr, nullptr) ==
        QDELTA_INVALID_ARGUMENT);
  CHECK_THAT(qdelta_last_error(), contains("choice: expected"));
}

TEST_CASE_METHOD(HostCall, "a workspace serves one call, if it is large enough") {
  lend_workspace();
  REQUIRE(run(options) == QDELTA_OK);
  --options.workspace_bytes;
  CHECK(run(options) == QDELTA_INVALID_ARGUMENT);
  CHECK_THAT(qdelta_last_error(), contains("workspace: expected at least"));
  memory.reset();
  check_results();
}

TEST_CASE_METHOD(HostCall, "a call runs on the caller's pool") {
  int uses = 0;
  options.parallel_for = counting_pool;
  options.pool = &uses;
  options.thread_count = 3;
  if (GENERATE(false, true)) lend_workspace();
  REQUIRE(run(options) == QDELTA_OK);
  check_results();
  CHECK(uses == 1);
}

TEST_CASE_METHOD(HostCall, "threads that share an executor each do their part of a call") {
  constexpr int kThreads = 3;
  options.thread_count = kThreads;
  lend_workspace();
  qdelta_status statuses[kThreads] = {};
  on_threads(kThreads, [&](int i) {
    qdelta_options own = options;
    own.thread_index = i;
    statuses[i] = run(own);
  });
  for (const qdelta_status status : statuses) CHECK(status == QDELTA_OK);
  check_results();
}

TEST_CASE_METHOD(HostCall, "the reference needs no workspace, and takes no threads") {
  qdelta_executor* reference = nullptr;
  REQUIRE(qdelta_create_reference(&reference) == QDELTA_OK);
  cpu.reset(reference);
  CHECK(choice().workspace_bytes == 0);
  CHECK_THAT(choice().kernel, contains("reference"));
  options.thread_count = 2;
  CHECK(run(options) == QDELTA_INVALID_ARGUMENT);
  CHECK_THAT(qdelta_last_error(), contains("thread_count: expected 0"));
}

}  // namespace
}  // namespace qdelta::test
