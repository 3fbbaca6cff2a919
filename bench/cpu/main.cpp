// Times the CPU kernels against the hardware's floors. Names read kind/BxT/Hk:Hv/KxV/threads.
//
//   best_ms      the fastest call
//   pct_peak     its flops a second, as a share of the FMA peak on as many threads
//   x_scaling    for decode, its time over that of scaling the same states in place
//   x_forward    for forward and backward together, its time over that of the forward pass
//
// For busy/…, read the mean time: the fastest call is one that met no delay.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <thread>

#include "floors.hpp"
#include "runtime/runtime.hpp"
#include "workloads.hpp"

namespace qdelta::bench {
namespace {

class Fastest {
 public:
  template <class Call>
  void time(const Call& call) {
    const auto start = std::chrono::steady_clock::now();
    call();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    seconds_ = std::min(seconds_, took.count());
  }
  [[nodiscard]] double seconds() const { return seconds_; }

 private:
  double seconds_ = std::numeric_limits<double>::infinity();
};

/// Keeps one core busy while it lives.
class Rival {
 public:
  Rival() = default;
  Rival(const Rival&) = delete;
  Rival& operator=(const Rival&) = delete;
  ~Rival() {
    done_ = true;
    thread_.join();
  }

 private:
  std::atomic<bool> done_{false};
  std::thread thread_{[this] {
    while (!done_) {
    }
  }};
};

/// Each benchmark is entered several times in a row, and drawing its inputs takes a second.
Prepared& prepared(const Workload& workload) {
  static std::optional<Prepared> last;
  static std::string last_name;
  if (last_name != workload.name) last.emplace(workload);
  last_name = workload.name;
  return *last;
}

/// Measured anew beside each benchmark. The highest so far counts, so that noise cannot flatter us.
double peak_so_far(const runtime::Cpu& cpu) {
  static std::map<int, double> peaks;
  double& peak = peaks[cpu.threads()];
  return peak = std::max(peak, fma_peak(cpu.instruction_set(), cpu.threads()));
}

double scaling_seconds(const runtime::Cpu& cpu, std::span<float> states) {
  Fastest fastest;
  const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(100);
  for (int run = 0; run < 10 || std::chrono::steady_clock::now() < end; ++run) {
    fastest.time([&] { scale_in_place(cpu.instruction_set(), cpu.threads(), states, -1.0F); });
  }
  return fastest.seconds();
}

/// Stands for an engine's pool of threads.
void host_parallel_for(void* /*pool*/, int count, ParallelFor::Body body, void* argument) {
#pragma omp parallel for num_threads(count) schedule(static, 1)
  for (int index = 0; index < count; ++index) body(argument, index);
}

/// One call of the workload, on the threads that it names.
std::function<void()> make_call(Prepared& work, runtime::Cpu& cpu, Threads whose) {
  const int count = cpu.threads();
  if (whose == Threads::host_hook) cpu.set_parallel_for({host_parallel_for, nullptr}, count);
  if (whose != Threads::host_share) return [&] { work.run(cpu); };
  struct alignas(256) Block {
    std::byte bytes[256];
  };
  const Index bytes = work.choice(cpu.as_thread(0, count)).workspace_bytes;
  std::vector<Block> memory(static_cast<std::size_t>(bytes) / sizeof(Block) + 1);
  return [&, count, bytes, memory]() mutable {
#pragma omp parallel for num_threads(count) schedule(static, 1)
    for (int index = 0; index < count; ++index) {
      auto share = cpu.as_thread(index, count, {memory.data(), bytes});
      work.run(share);
    }
  };
}

void measure(benchmark::State& state, const Workload& workload, int threads) {
  runtime::Cpu cpu = runtime::cpu({.threads = threads});
  Prepared& work = prepared(workload);
  const std::function<void()> call = make_call(work, cpu, workload.threads);
  call();  // so that the scratch memory is there
  std::optional<Rival> rival;
  if (workload.busy_core) rival.emplace();
  Fastest fastest;
  Fastest forward;
  for ([[maybe_unused]] const auto iteration : state) {
    fastest.time(call);
    if (!workload.backward) continue;
    state.PauseTiming();
    forward.time([&] { work.run_forward_only(cpu); });
    state.ResumeTiming();
  }

  state.SetLabel(work.choice(cpu).kernel);
  state.counters["best_ms"] = 1e3 * fastest.seconds();
  if (workload.busy_core) return;
  if (workload.backward) state.counters["x_forward"] = fastest.seconds() / forward.seconds();
  if (workload.recipe.tokens == 1) {
    const double floor = scaling_seconds(cpu, work.states());
    state.counters["scaling_ms"] = 1e3 * floor;
    state.counters["x_scaling"] = fastest.seconds() / floor;
    return;
  }
  const double peak = peak_so_far(cpu);
  state.counters["pct_peak"] = 100 * work.flops() / fastest.seconds() / peak;
  state.counters["peak_gflops"] = peak / 1e9;
  state.counters["scratch_kib"] = static_cast<double>(cpu.scratch_bytes()) / 1024;
}

void register_all() {
  const runtime::Cpu cpu = runtime::cpu();
  benchmark::AddCustomContext("instruction set", cpu.instruction_set());
  std::vector<int> counts;
  for (int count = 1; count < cpu.threads(); count *= 2) counts.push_back(count);
  counts.push_back(cpu.threads());
  for (const Workload& workload : workloads()) {
    for (const int threads : counts) {
      const std::string name = workload.name + "/threads:" + std::to_string(threads);
      benchmark::RegisterBenchmark(name.c_str(), measure, workload, threads)
          ->Unit(benchmark::kMillisecond)
          ->UseRealTime();
    }
  }
}

}  // namespace
}  // namespace qdelta::bench

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  qdelta::bench::register_all();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
