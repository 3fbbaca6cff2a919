// The CPU executor, over any source of kernels.
#pragma once

#include <string>
#include <vector>

#include "qdelta/core/tensor.hpp"
#include "qdelta/cpu/host_thread.hpp"
#include "qdelta/cpu/schedule.hpp"

namespace qdelta {

struct CpuOptions {
  int threads = 0;             ///< the most to use; 0 for OpenMP's default. Small calls use fewer
  ParallelFor parallel_for{};  ///< the host's pool of `threads` threads, in place of OpenMP's
};

inline namespace QDELTA_THREADING {

/// Use it as `Cpu`. It owns its scratch memory, so use one executor for each calling thread.
template <class Kernels>
class BasicCpu {
 public:
  static constexpr Device device = Device::cpu;

  BasicCpu() = default;
  explicit BasicCpu(const CpuOptions& options, const Kernels& kernels = {}) : kernels_(kernels) {
    set_parallel_for(options.parallel_for, options.threads);
  }

  /// "sse2", "avx2", "avx512", "neon" or "portable".
  [[nodiscard]] const char* instruction_set() const { return kernels_.name(); }

  /// 1 in a build without OpenMP, unless the threads are the host's.
  [[nodiscard]] int threads() const {
    return host_pool_ ? threads_ : detail::cpu::Scheduler::usable_threads(threads_);
  }

  void set_threads(int threads) { set_parallel_for(host_pool_, threads); }

  /// Later calls run on the host's pool, which has `threads` threads. `{}` goes back to OpenMP.
  void set_parallel_for(const ParallelFor& parallel_for, int threads) {
    if (parallel_for && threads < 1) {
      QDELTA_FAIL("threads", "the size of the pool behind parallel_for", std::to_string(threads));
    }
    if (threads < 0) QDELTA_FAIL("threads", "0 or more", std::to_string(threads));
    host_pool_ = parallel_for;
    threads_ = threads;
  }

  /// Later calls use this memory, and allocate none. `{}` goes back to the executor's own.
  void set_workspace(const Workspace& workspace) { workspace_ = workspace; }

  /// An executor that does the share of thread `index` of `count`. Any number of threads may ask
  /// for theirs at once.
  [[nodiscard]] CpuThread<Kernels> as_thread(int index, int count,
                                             const Workspace& workspace = {}) const {
    return {kernels_, index, count, workspace};
  }

  /// The memory that the executor holds. It grows to the largest call so far.
  [[nodiscard]] Index scratch_bytes() const {
    return static_cast<Index>(own_memory_.size() * sizeof(Lines));
  }

  [[nodiscard]] KernelChoice explain(const detail::Problem& problem) const {
    return detail::cpu::job_for(kernels_, problem, threads()).report();
  }
  [[nodiscard]] KernelChoice explain(const detail::BackwardProblem& problem) const {
    return detail::cpu::job_for(kernels_, problem, threads()).report();
  }

  void run(const detail::Problem& problem) {
    run_job(detail::cpu::job_for(kernels_, problem, threads()));
  }
  void run(const detail::BackwardProblem& problem) {
    run_job(detail::cpu::job_for(kernels_, problem, threads()));
  }

 private:
  struct alignas(detail::cpu::kApartBytes) Lines {
    std::byte bytes[detail::cpu::kApartBytes];
  };

  /// Memory comes first, so a failure to get it leaves everything as it was.
  template <class Job>
  void run_job(Job job) {
    std::byte* memory = memory_for(job.needs.bytes());
    job.prepare_shared_memory(memory);
    detail::cpu::TaskQueues queues(job, memory);
    if (queues.threads() == 1) {
      queues.serve(0);
    } else if (host_pool_) {
      detail::cpu::run_on_host_pool(host_pool_, queues);
    } else {
      scheduler_.run(queues, threads());
    }
    const detail::KernelFloatMode mode;
    job.finish({0, job.count()});
    job.zero_trailing_padding(0, 1);
  }

  std::byte* memory_for(Index bytes) {
    if (workspace_.data != nullptr || workspace_.bytes != 0) {
      detail::require_workspace(workspace_, bytes);
      return static_cast<std::byte*>(workspace_.data);
    }
    if (bytes > scratch_bytes()) {
      own_memory_ = std::vector<Lines>(static_cast<std::size_t>(bytes) / sizeof(Lines));
    }
    return reinterpret_cast<std::byte*>(own_memory_.data());
  }

  /// Enough for a decode step on the usual heads, so that even the first one allocates nothing.
  static constexpr std::size_t kInitialBytes = std::size_t{128} << 10;

  Kernels kernels_{};
  int threads_ = 0;
  ParallelFor host_pool_;
  Workspace workspace_;
  std::vector<Lines> own_memory_{kInitialBytes / sizeof(Lines)};
  detail::cpu::Scheduler scheduler_;
};

}  // namespace QDELTA_THREADING
}  // namespace qdelta
