// The CPU executor, over any source of kernels.
#pragma once

#include <numeric>
#include <string>

#include "qdelta/core/backward.hpp"
#include "qdelta/core/padding.hpp"
#include "qdelta/cpu/backward/shared_gate.hpp"
#include "qdelta/cpu/plan.hpp"
#include "qdelta/cpu/schedule.hpp"

namespace qdelta {

struct CpuOptions {
  int threads = 0;  ///< the most to use; 0 for OpenMP's default. Small calls use fewer
};

inline namespace QDELTA_THREADING {

/// Use it as `Cpu`. It owns its scratch memory, so use one executor for each calling thread.
template <class Kernels>
class BasicCpu {
 public:
  static constexpr Device device = Device::cpu;

  BasicCpu() = default;
  explicit BasicCpu(const CpuOptions& options, const Kernels& kernels = {}) : kernels_(kernels) {
    set_threads(options.threads);
  }

  /// "sse2", "avx2", "avx512" or "neon".
  [[nodiscard]] const char* instruction_set() const { return kernels_.name(); }

  /// 1 in a build without OpenMP.
  [[nodiscard]] int threads() const { return detail::cpu::Scheduler::usable_threads(threads_); }

  void set_threads(int threads) {
    if (threads < 0) throw Error("threads", "0 or more", std::to_string(threads));
    threads_ = threads;
  }

  /// The memory that the executor holds. It grows to the largest call so far.
  [[nodiscard]] Index scratch_bytes() const { return scheduler_.scratch_bytes(); }

  void run(const detail::Problem& problem) {
    if (problem.shape.sequences == 0) return;
    const detail::cpu::Plan plan(problem, threads());
    // Between them, the longest and the shortest sequence take every method that the call uses,
    // and the first slice of a head is its widest.
    const auto bytes_for = [&](Index sequence) {
      return kernels_.forward(problem, plan.task(sequence * plan.per_sequence()), nullptr);
    };
    const Index bytes =
        detail::max_of(bytes_for(plan.longest_sequence), bytes_for(plan.shortest_sequence));
    const detail::cpu::Load load{plan.count(), plan.grain, plan.threads, bytes};
    scheduler_.run(load, [&](Index index, std::byte* scratch) {
      const detail::cpu::Task task = plan.task(index);
      const detail::Sequence sequence = problem.sequence(task.sequence);
      if (sequence.slot >= 0) {
        kernels_.forward(problem, task, scratch);
      } else if (index % plan.per_sequence() == 0) {
        detail::write_padding(problem, sequence);
      }
    });
  }

  /// Always chunked: `Method::recurrent` means chunks of one token.
  void run(detail::BackwardProblem problem) {
    const Shape& shape = problem.forward.shape;
    const detail::cpu::SharedGateGradient beta(problem.wanted.beta, shape);
    const detail::cpu::SharedGateGradient lambda(problem.wanted.lambda, shape);
    const Index groups = std::gcd(shape.query_heads, shape.key_heads);
    Index bytes = 0;
    for (Index n = 0; n < shape.sequences; ++n) {
      bytes = detail::max_of(bytes, kernels_.backward(problem, {n, 0, groups}, nullptr));
    }
    const Index count = shape.sequences * groups;
    const int team = detail::cpu::useful_threads(shape, shape.batch * shape.tokens, threads());
    scheduler_.run({count, 1, team, bytes}, [&](Index index, std::byte* scratch) {
      kernels_.backward(problem, {index / groups, index % groups, groups}, scratch);
    });
    beta.finish();
    lambda.finish();
  }

 private:
  Kernels kernels_{};
  int threads_ = 0;
  detail::cpu::Scheduler scheduler_;
};

}  // namespace QDELTA_THREADING
}  // namespace qdelta
