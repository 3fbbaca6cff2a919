// Calls on an engine's own threads and memory.
#include <thread>

#include "cpu/executors.hpp"
#include "cpu/host_memory.hpp"
#include "properties/cases.hpp"
#include "runtime/runtime.hpp"

namespace qdelta::test {
namespace {

void on_new_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::thread> threads;
  threads.reserve(std::size_t(count));
  for (int index = 0; index < count; ++index) threads.emplace_back(body, index);
  for (std::thread& thread : threads) thread.join();
}

/// Its pool is a count of the calls.
void parallel_for(void* calls, int count, ParallelFor::Body body, void* argument) {
  ++*static_cast<int*>(calls);
  on_new_threads(count, [&](int index) { body(argument, index); });
}

/// The results of a training step, written over NaN.
struct TrainingStep {
  const Case& c;
  Options options;
  DType type;
  Results results{poisoned(c.shape().output(), type),
                  poisoned(state_shape(c.shape(), c.state_layout), type)};
  Gradients gradients = c.blank_gradients(type);

  /// `launch(bytes, call)` has `call(executor)` done with a workspace of that size.
  void run(runtime::Cpu& cpu, const auto& launch) {
    const States states = c.states(results.final_state);
    launch(explain(cpu, c.inputs(), states, results.out, options).workspace_bytes,
           [&](auto&& executor) { forward(executor, c.inputs(), states, results.out, options); });
    const OutputGradients given{results.out, results.final_state};
    const InputGradients wanted = gradients.views();
    launch(explain_backward(cpu, c.inputs(), c.states(), given, wanted, options).workspace_bytes,
           [&](auto&& executor) {
             backward(executor, c.inputs(), c.states(), given, wanted, options);
           });
  }

  void check_same_bits(const TrainingStep& other) const {
    CHECK(same_bits(results.out, other.results.out));
    CHECK(same_bits(results.final_state, other.results.final_state));
    for (const auto& [name, member] : detail::kGradientFields) {
      INFO(name);
      CHECK(same_bits(gradients.*member, other.gradients.*member));
    }
  }
};

TEST_CASE("the host's threads and workspace give the bits of our own") {
  int hook_calls = 0;
  for_each_trial(
      [&](Trial& trial) {
        trial.recipe.key_dim += 32;
        trial.recipe.value_dim += 48;
        trial.recipe.tokens += 30;
        if (trial.backend.rounds_operands) trial.options.precision = Precision::bf16;
        if (trial.random.chance(0.4)) trial.pack_sequences();
        Case c = generate(trial.recipe);
        if (c.beta && trial.random.chance(0.5)) c.beta = Tensor(c.beta.view().slice(2, 0, 1));
        const int threads = trial.random.pick({2, 3, 7});
        INFO(trial.describe() << " on " << threads << " threads");
        runtime::Cpu cpu = executor_named(trial.backend.name, 1);
        TrainingStep own{c, trial.options, trial.result_type()};
        TrainingStep hooked = own;
        TrainingStep entered = own;
        own.run(cpu, [&](Index, const auto& call) { call(cpu); });

        cpu.set_parallel_for({parallel_for, &hook_calls}, threads);
        hooked.run(cpu, [&](Index bytes, const auto& call) {
          const HostMemory memory(bytes);
          cpu.set_workspace(memory);
          call(cpu);
        });
        hooked.check_same_bits(own);

        entered.run(cpu, [&](Index bytes, const auto& call) {
          const HostMemory memory(bytes);
          on_new_threads(threads, [&](int index) { call(cpu.as_thread(index, threads, memory)); });
        });
        entered.check_same_bits(own);
      },
      0.15);
  CHECK(hook_calls > 0);
}

TEST_CASE("each of the host's threads does an equal share") {
  const Case c = generate({.value_heads = 8, .key_dim = 64, .value_dim = 64});
  const runtime::Cpu cpu = runtime::cpu();
  Tensor out(c.shape().output());
  const HostMemory memory(explain(cpu.as_thread(0, 4), c.inputs(), {}, out).workspace_bytes);
  for (int thread = 0; thread < 4; ++thread) {
    forward(cpu.as_thread(thread, 4, memory), c.inputs(), {}, out);
    const std::span<float> values = out.elements<float>();
    CHECK(std::count(values.begin(), values.end(), 0.0F) == out.size() * (3 - thread) / 4);
  }
}

TEST_CASE("a workspace or a pool that cannot serve is refused, and nothing is written") {
  const Case c = generate({});
  runtime::Cpu cpu = runtime::cpu({.threads = 1});
  Tensor out(c.shape().output());
  const Index bytes = explain(cpu, c.inputs(), {}, out).workspace_bytes;
  const HostMemory memory(bytes + 64);
  auto* start = static_cast<std::byte*>(Workspace(memory).data);
  cpu.set_workspace({start, bytes - 1});
  CHECK_THROWS_WITH(forward(cpu, c.inputs(), {}, out), contains("workspace: expected at least"));
  cpu.set_workspace({start + 64, bytes});
  CHECK_THROWS_WITH(forward(cpu, c.inputs(), {}, out), contains("aligned to 256 bytes"));
  CHECK_THROWS_WITH(forward(cpu.as_thread(1, 2), c.inputs(), {}, out), contains("a null pointer"));
  CHECK_THROWS_WITH(cpu.as_thread(2, 2), "thread: expected 0 to 1, got 2");
  CHECK_THROWS_WITH(cpu.set_parallel_for({parallel_for}, 0), contains("the size of the pool"));
  CHECK(same_bits(out, Tensor(out.shape())));

  cpu.set_workspace({});
  forward(cpu, c.inputs(), c.states(), out);
  CHECK(relative_error(out, expected(c).out) < 2e-6);
}

}  // namespace
}  // namespace qdelta::test
