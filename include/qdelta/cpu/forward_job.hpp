// A forward call as tasks for threads.
#pragma once

#include "qdelta/core/explain.hpp"
#include "qdelta/core/padding.hpp"
#include "qdelta/cpu/choice.hpp"
#include "qdelta/cpu/plan.hpp"
#include "qdelta/cpu/queues.hpp"

namespace qdelta::detail::cpu {

template <class Kernels>
class ForwardJob {
 public:
  Needs needs;

  ForwardJob(const Kernels& kernels, const Problem& problem, int available_threads)
      : kernels_(kernels), problem_(problem), plan_(problem, available_threads) {
    if (problem.shape.sequences == 0) return;
    // Between them, the longest and the shortest sequence take every kernel that the call uses,
    // and the first slice of a head is its widest.
    const auto bytes_for = [&](Index sequence) {
      return kernels.forward(problem, plan_.task(sequence * plan_.per_sequence()), nullptr);
    };
    needs.threads = static_cast<int>(min_of(plan_.threads, plan_.count()));
    needs.scratch_bytes =
        max_of(bytes_for(plan_.longest_sequence), bytes_for(plan_.shortest_sequence));
  }

  [[nodiscard]] KernelChoice report() const {
    const SequenceChoice longest = choice_for(plan_.longest);
    const bool chunked = longest.kernel == Kernel::chunked;
    KernelChoice report{name_of(longest.kernel), chunked ? Method::chunked : Method::recurrent,
                        needs.bytes(), longest.reason, longest.obstacle};
    if (chunked && choice_for(plan_.shortest).kernel != Kernel::chunked) {
      report.kernel = "chunked-and-recurrent";
      report.method = Method::automatic;
      report.reason = "only some of the sequences are long enough to repay packing their states";
    }
    return report;
  }

  /// Tasks share no memory, so there is nothing to set up or to finish.
  void set_shared_memory(std::byte*) {}
  void keep_sequences_whole() {}
  void finish(TaskRange) const {}

  [[nodiscard]] Index count() const { return plan_.count(); }

  template <class Visit>
  void split(const Visit& visit) const {
    const auto cost = [&](Index n) {
      const Sequence sequence = problem_.sequence(n);
      return sequence.slot < 0 ? 0.0 : double(sequence.length() + kStateCostInTokens);
    };
    split_by_cost(problem_.shape.sequences, plan_.per_sequence(), needs.threads, cost, visit);
  }

  void run(Index index, std::byte* scratch, bool is_last) const {
    Task task = plan_.task(index);
    task.is_last = is_last;
    const Sequence sequence = problem_.sequence(task.sequence);
    if (sequence.slot >= 0) {
      kernels_.forward(problem_, task, scratch);
    } else if (index % plan_.per_sequence() == 0) {
      write_padding(problem_, sequence);
    }
  }

 private:
  [[nodiscard]] SequenceChoice choice_for(Index length) const {
    return choose_kernel(problem_, length, kernels_.vector_bytes());
  }

  const Kernels& kernels_;
  const Problem& problem_;
  Plan plan_;
};

}  // namespace qdelta::detail::cpu
