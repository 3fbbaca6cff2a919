// One thread's share of a call, for engines whose threads each enter an operator.
#pragma once

#include <string>

#include "qdelta/core/workspace.hpp"
#include "qdelta/cpu/backward/job.hpp"
#include "qdelta/cpu/forward_job.hpp"

namespace qdelta {
namespace detail::cpu {

template <class Kernels>
ForwardJob<Kernels> job_for(const Kernels& kernels, const Problem& problem, int threads) {
  return {kernels, problem, threads};
}
template <class Kernels>
BackwardJob<Kernels> job_for(const Kernels& kernels, const BackwardProblem& problem, int threads) {
  return {kernels, problem, threads};
}

}  // namespace detail::cpu

/// Made by `Cpu::as_thread`. The call is complete when each of the `count` threads has made it,
/// with the same arguments and the same workspace. None waits for another, and none allocates.
template <class Kernels>
class CpuThread {
 public:
  static constexpr Device device = Device::cpu;

  CpuThread(const Kernels& kernels, int index, int count, const Workspace& workspace)
      : kernels_(kernels), index_(index), count_(count), workspace_(workspace) {
    if (count < 1) QDELTA_FAIL("threads", "1 or more", std::to_string(count));
    if (index < 0 || index >= count) {
      QDELTA_FAIL("thread", "0 to " + std::to_string(count - 1), std::to_string(index));
    }
  }

  /// The workspace that it reports is the one for all the threads.
  template <class Call>
  [[nodiscard]] KernelChoice explain(const Call& call) const {
    return detail::cpu::job_for(kernels_, call, count_).report();
  }

  template <class Call>
  void run(const Call& call) const {
    auto job = detail::cpu::job_for(kernels_, call, count_);
    detail::require_workspace(workspace_, job.needs.bytes());
    auto* memory = static_cast<std::byte*>(workspace_.data);
    job.use_unprepared_memory(memory);
    detail::cpu::TaskRange own;
    job.split([&](int thread, detail::cpu::TaskRange tasks) {
      if (thread == index_) own = tasks;
    });
    const detail::KernelFloatMode mode;
    for (Index task = own.begin; task < own.end; ++task) {
      job.run(task, index_, memory + job.needs.scratch_offset(index_), task + 1 == own.end);
    }
    job.finish(own);
    job.zero_trailing_padding(index_, count_);
  }

 private:
  Kernels kernels_;
  int index_;
  int count_;
  Workspace workspace_;
};

}  // namespace qdelta
