// Threads and batches change no bit of a result, and calls do not disturb each other.
#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <limits>
#include <thread>

#include "cpu/executors.hpp"
#include "properties/cases.hpp"
#include "runtime/runtime.hpp"

namespace qdelta::test {
namespace {

runtime::Cpu executor_for(const Trial& trial, int threads) {
  return executor_named(trial.backend.name, threads);
}

/// Large enough that the library does use several threads.
void enlarge(Trial& trial) {
  trial.recipe.key_dim += 64;
  trial.recipe.value_dim += 96;
  trial.recipe.tokens += 100;
}

TEST_CASE("the number of threads changes no bit") {
  for_each_trial(
      [](Trial& trial) {
        enlarge(trial);
        if (trial.backend.rounds_operands) trial.options.precision = Precision::bf16;
        if (trial.random.chance(0.3)) trial.pack_sequences();
        const Case c = generate(trial.recipe);
        const DType type = trial.result_type();
        const Results alone = evaluate(executor_for(trial, 1), c, type, trial.options);
        const auto threads = trial.random.pick({2, 3, 7, 16});
        const Results shared = evaluate(executor_for(trial, threads), c, type, trial.options);
        INFO(trial.describe() << " on " << threads << " threads");
        CHECK(same_bits(alone.out, shared.out));
        CHECK(same_bits(alone.final_state, shared.final_state));

        Gradients one = c.blank_gradients(type);
        Gradients many = c.blank_gradients(type);
        const OutputGradients given{alone.out, alone.final_state};
        backward(executor_for(trial, 1), c.inputs(), c.states(), given, one.views());
        backward(executor_for(trial, threads), c.inputs(), c.states(), given, many.views());
        for (const auto member : {&Gradients::q, &Gradients::k, &Gradients::log_decay}) {
          CHECK(same_bits(one.*member, many.*member));
        }
      },
      0.25);
}

// On AVX-512 the slices of a head take wide tiles or narrow ones, as their columns allow.
TEST_CASE("the width of a head's slices changes no bit") {
  for (const Index value_dim : {100, 128, 160, 192}) {
    for (const Index query_heads : {1, 2}) {
      const Case c = generate({.rule = Rule::gdn,
                               .tokens = 301,
                               .query_heads = query_heads,
                               .key_heads = 1,
                               .value_heads = 1,
                               .key_dim = 70,
                               .value_dim = value_dim});
      const Results whole = evaluate(runtime::cpu({.threads = 1}), c, DType::f32);
      for (const int threads : {2, 3, 4, 16}) {
        const Results sliced = evaluate(runtime::cpu({.threads = threads}), c, DType::f32);
        CAPTURE(value_dim, query_heads, threads);
        CHECK(same_bits(whole.out, sliced.out));
        CHECK(same_bits(whole.final_state, sliced.final_state));
      }
    }
  }
}

TEST_CASE("the rest of the batch changes no bit") {
  for_each_trial([](Trial& trial) {
    trial.pack_sequences();
    const Case c = generate(trial.recipe);
    const Results together = trial.run(c);
    const Index n = trial.random.integer(0, c.shape().sequences - 1);
    const Results alone = trial.run(sequence_alone(c, n));
    INFO(trial.describe() << ", sequence " << n);
    CHECK(same_bits(alone.out, tokens_of(together.out, sequences_of(c)[std::size_t(n)])));
    CHECK(same_bits(alone.final_state, together.final_state.view().slice(0, n, n + 1)));
  });
}

TEST_CASE("a single head is shared among threads") {
  const Case c = generate({.tokens = 512,
                           .query_heads = 1,
                           .key_heads = 1,
                           .value_heads = 1,
                           .key_dim = 128,
                           .value_dim = 128});
  const detail::Problem problem = detail::validate_inputs(c.inputs());
  CHECK(detail::cpu::Plan(problem, 1).count() == 1);
  CHECK(detail::cpu::Plan(problem, 2).count() == 2);
  CHECK(detail::cpu::Plan(problem, 4).count() == 4);
}

/// Enough for a job to plan with.
constexpr struct {
  static Index vector_bytes() { return 16; }
  static bool has_matrix_unit() { return false; }
  static Index forward(const detail::Problem&, const detail::cpu::Task&, std::byte*) { return 0; }
} kNoKernels;

TEST_CASE("a prompt among many decode steps is still shared among threads") {
  Recipe recipe{
      .lengths = std::vector<Index>(256, 1), .value_heads = 8, .key_dim = 32, .value_dim = 32};
  recipe.lengths[100] = 4096;
  const Case c = generate(recipe);
  const detail::Problem problem = detail::validate_inputs(c.inputs());
  const detail::cpu::ForwardJob job(kNoKernels, problem, 2);
  const Index each = job.count() / 256;
  Index cut = 0;
  job.split([&](int thread, detail::cpu::TaskRange tasks) { cut = thread == 0 ? tasks.end : cut; });
  CHECK(cut > 100 * each);
  CHECK(cut < 101 * each);
}

/// Counts how often each task runs.
struct CountingJob {
  detail::cpu::Needs needs{.threads = 4};
  std::chrono::microseconds pause{};
  mutable std::vector<std::atomic<int>> runs = std::vector<std::atomic<int>>(50);

  void split(const auto& visit) const {
    detail::cpu::split_by_cost(
        10, 5, needs.threads, [](Index n) { return double(n % 3); }, visit);
  }
  void assist(int, std::byte*) const {}
  void run(Index task, int, std::byte*, bool) const {
    std::this_thread::sleep_for(pause);
    ++runs[std::size_t(task)];
  }
};

TEST_CASE("each task runs once, also when the caller starts alone and a team joins later") {
  detail::cpu::Scheduler scheduler;
  alignas(detail::cpu::kApartBytes) std::byte workspace[4 * detail::cpu::kApartBytes];
  for (int round = 0; round < 40; ++round) {
    // A team with nothing to do loses time, so the next call starts alone.
    const CountingJob job{.pause = std::chrono::microseconds(round % 2 * 100)};
    scheduler.run(detail::cpu::TaskQueues(job, workspace), 4);
    CHECK(std::count(job.runs.begin(), job.runs.end(), 1) == 50);
  }
}

TEST_CASE("the caller works alone after teams lose time, but not for waking one") {
  using std::chrono::milliseconds;
  const detail::cpu::Clock::time_point now = detail::cpu::Clock::now();
  detail::cpu::Backoff backoff;
  const auto alone_after = [&](int lost) {
    backoff.record_team(now, milliseconds(lost));
    return std::max((backoff.alone_until() - now) / milliseconds(1), Index{0});
  };
  CHECK(alone_after(3) == 0);  // the team was asleep
  CHECK(alone_after(-100) == 0);
  CHECK(alone_after(8) == 0);  // within what was gained
  CHECK(alone_after(4) == 2 + 3);

  for (const int multiple : {2, 4, 8, 16, 16}) {
    alone_after(0);
    CHECK(alone_after(1) == multiple);
  }
  alone_after(0);
  alone_after(-10);  // the cores are free again
  CHECK(alone_after(11) == 1);
}

TEST_CASE("calls run side by side, each on its own executor") {
  const Case c = generate({.tokens = 200, .key_dim = 64, .value_dim = 64, .seed = seed()});
  const Results want = evaluate(runtime::cpu({.threads = 1}), c, DType::f32);
  std::vector<Results> got(4);
  const auto call = [&](std::size_t index) {
    got[index] = evaluate(runtime::cpu({.threads = 2}), c, DType::f32);
  };
  SECTION("from threads") {
    std::vector<std::thread> threads;
    for (std::size_t index = 0; index < got.size(); ++index) threads.emplace_back(call, index);
    for (std::thread& thread : threads) thread.join();
  }
#ifdef _OPENMP
  SECTION("from the caller's parallel region") {
#pragma omp parallel for num_threads(4)
    for (std::size_t index = 0; index < got.size(); ++index) call(index);
  }
#endif
  for (const Results& results : got) CHECK(same_bits(results.out, want.out));
}

TEST_CASE("the caller's floating-point mode neither matters nor changes") {
  const Case c = generate({.seed = seed()});
  const Results want = evaluate(runtime::cpu(), c, DType::f32);
  std::fesetround(FE_UPWARD);
  const Results got = evaluate(runtime::cpu(), c, DType::f32);
  const volatile float smallest = std::numeric_limits<float>::denorm_min();
  const volatile float one = 1;
  const volatile float above_one = one + smallest;
  std::fesetround(FE_TONEAREST);
  CHECK(above_one > 1);  // so denormals still count, and rounding is still upward
  CHECK(same_bits(got.out, want.out));
}

}  // namespace
}  // namespace qdelta::test
