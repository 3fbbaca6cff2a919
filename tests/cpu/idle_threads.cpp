// Threads without a task prepare chunks for the others or take over their work, and change no bit.
#include <algorithm>
#include <thread>

#include "cpu/executors.hpp"
#include "properties/cases.hpp"

namespace qdelta::test {
namespace {

using detail::Problem;
using detail::cpu::Handover;
using detail::cpu::Kernel;
using detail::cpu::PreparedChunks;
using detail::cpu::Task;

void on_new_threads(void*, int count, ParallelFor::Body body, void* argument) {
  std::vector<std::thread> threads;
  threads.reserve(std::size_t(count));
  for (int index = 0; index < count; ++index) threads.emplace_back(body, argument, index);
  for (std::thread& thread : threads) thread.join();
}

void last_to_first(void*, int count, ParallelFor::Body body, void* argument) {
  while (count > 0) body(argument, --count);
}

runtime::KernelTable real_kernels;

/// An executor whose tasks go through `forward`, which may pass them on to `real_kernels`.
runtime::Cpu intercepted(const std::string& name, const CpuOptions& options,
                         decltype(runtime::KernelTable::forward) forward) {
  runtime::KernelTable kernels = real_kernels = kernels_named(name);
  kernels.forward = forward;
  return {options, kernels};
}

Case long_head(Rule rule, Decay decay) {
  // It has more chunks than the buffer, so entries are used again.
  return generate({.rule = rule,
                   .decay = decay,
                   .tokens = 16 * 3 * detail::cpu::kPreparedChunks + 5,
                   .query_heads = 1,
                   .key_heads = 1,
                   .value_heads = 1,
                   .key_dim = 24,
                   .value_dim = 50,
                   .seed = seed()});
}

/// Holds a task back until its first chunks are there, and then hides the inputs of those from it.
Index start_after_helpers(const Problem& problem, const Task& task, std::byte* scratch) {
  if (task.prepared == nullptr) return real_kernels.forward(problem, task, scratch);
  constexpr Index kFirst = 2 * detail::cpu::kChunksPerReport;
  constexpr Index kEnd = detail::cpu::kPreparedChunks;
  for (Index chunk = kFirst; chunk < kEnd; ++chunk) {
    while (!task.prepared->has(chunk)) std::this_thread::yield();
  }
  Tensor keys(problem.k);
  fill(keys.view().slice(1, 16 * kFirst, 16 * kEnd), NAN);
  Problem hidden = problem;
  hidden.k = keys;
  return real_kernels.forward(hidden, task, scratch);
}

TEST_CASE("chunks that other threads have prepared are used, and change no bit") {
  for (const auto& [rule, decay] : {std::pair{Rule::linear, Decay::per_head},
                                    {Rule::qdelta, Decay::per_head},
                                    {Rule::gdn, Decay::per_key}}) {
    const Case c = long_head(rule, decay);
    for (const DType type : {DType::f32, DType::f64}) {
      const Results alone = evaluate(runtime::cpu({.threads = 1}), c, type);
      for (runtime::Cpu cpu :
           {runtime::cpu({3}), runtime::cpu({16}), runtime::cpu({7, {last_to_first, nullptr}}),
            intercepted("", {7, {on_new_threads, nullptr}}, start_after_helpers)}) {
        const Results shared = evaluate(cpu, c, type);
        CAPTURE(rule, type, cpu.threads());
        CHECK(same_bits(alone.out, shared.out));
        CHECK(same_bits(alone.final_state, shared.final_state));
      }
    }
  }
}

TEST_CASE("a prepared chunk is needed until every slice has passed it") {
  constexpr Index kKept = detail::cpu::kPreparedChunks;
  alignas(detail::cpu::kApartBytes) std::byte memory[(kKept + 2) * detail::cpu::kApartBytes];
  const PreparedChunks chunks(memory, 2, 1, 64);
  REQUIRE(chunks.bytes() == sizeof memory);
  chunks.clear();
  CHECK(!chunks.has(0));
  chunks.publish(0);
  CHECK(chunks.has(0));
  CHECK(!chunks.has(kKept));
  chunks.reach(0, 500);
  CHECK(chunks.first_needed() == 0);
  chunks.reach(1, 6);
  CHECK(chunks.first_needed() == 6);
}

std::string fastest_matrix_unit() {
  const std::vector<std::string> names = matrix_units();
  return std::count(names.begin(), names.end(), "amx") > 0 ? "amx" : names.back();
}

int heads_taken_midway;
int columns_taken_midway;

/// Runs a task that has already been asked for a part, and then that part in the same way.
Index take_parts(const Problem& problem, const Task& task, std::byte* scratch) {
  if (scratch == nullptr) return real_kernels.forward(problem, task, scratch);
  const Index states = task.heads * detail::cpu::state_bytes(problem, task.columns);
  std::vector<Handover> taker(2 + std::size_t(states) / sizeof(Handover));
  Handover giver;
  Task asked = task;
  asked.handover = &giver;
  REQUIRE(taker[0].ask(giver));
  real_kernels.forward(problem, asked, scratch);
  const Task* part = taker[0].receive(giver);
  CHECK(!giver.is_asked());
  if (part == nullptr) return 0;
  CHECK(part->tokens_done > task.tokens_done);
  ++(part->first_column > task.first_column ? columns_taken_midway : heads_taken_midway);
  return take_parts(problem, *part, scratch);
}

TEST_CASE("taking over heads or columns in the middle of a sequence changes no bit") {
  for (const Decay decay : {Decay::per_head, Decay::per_key}) {
    for (const Index query_heads : {3, 12}) {
      const Case c = generate({.rule = Rule::gdn,
                               .decay = decay,
                               .tokens = 330,
                               .query_heads = query_heads,
                               .key_heads = 3,
                               .value_heads = 6,
                               .key_dim = 20,
                               .value_dim = 120,
                               .seed = seed()});
      for (const std::string& name : {std::string(), fastest_matrix_unit()}) {
        const Options options{.precision = name.empty() ? Precision::f32 : Precision::bf16};
        const Results whole = evaluate(executor_named(name, 1), c, DType::f32, options);
        heads_taken_midway = columns_taken_midway = 0;
        const Results parts = evaluate(intercepted(name, {1}, take_parts), c, DType::f32, options);
        CAPTURE(name, decay, query_heads);
        CHECK(same_bits(whole.out, parts.out));
        CHECK(same_bits(whole.final_state, parts.final_state));
        CHECK(heads_taken_midway > 0);
        CHECK(columns_taken_midway > 0);
      }
    }
  }
}

TEST_CASE("a team that shares out uneven sequences changes no bit") {
  const Case c = generate({.lengths = {1300, 3, 0, 400, 900},
                           .value_heads = 4,
                           .key_dim = 40,
                           .value_dim = 128,
                           .seed = seed()});
  for (const Precision precision : {Precision::f32, Precision::bf16}) {
    const Options options{.precision = precision};
    const Results alone = evaluate(runtime::cpu({.threads = 1}), c, DType::f32, options);
    for (const int threads : {2, 3, 5, 16}) {
      const Results shared =
          evaluate(runtime::cpu({threads, {on_new_threads, nullptr}}), c, DType::f32, options);
      CAPTURE(precision, threads);
      CHECK(same_bits(alone.out, shared.out));
      CHECK(same_bits(alone.final_state, shared.final_state));
    }
  }
}

}  // namespace
}  // namespace qdelta::test
