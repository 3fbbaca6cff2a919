// A forward call as tasks for threads.
#pragma once

#include <cstring>

#include "qdelta/core/explain.hpp"
#include "qdelta/core/padding.hpp"
#include "qdelta/cpu/choice.hpp"
#include "qdelta/cpu/handover.hpp"
#include "qdelta/cpu/helpers.hpp"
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
    needs.threads = static_cast<int>(min_of(plan_.threads, plan_.count()));
    // The first slice of a head is its widest, and all long sequences take one kernel.
    Task task = plan_.task(0);
    for (Index length = min_of(plan_.shortest, kShortestChunkedRun);
         length <= min_of(plan_.longest, kShortestChunkedRun); ++length) {
      task.kernel = choice_for(length).kernel;
      needs.scratch_bytes = max_of(needs.scratch_bytes, kernels.forward(problem, task, nullptr));
    }
    // A call has helpers or handovers, and never both.
    if (const Index for_each_head = helpers_for_each_head(); for_each_head > 0) {
      task.kernel = Kernel::prepare;
      helpers_ = {heads(), plan_.slices(), for_each_head, kernels.forward(problem, task, nullptr)};
    } else if (needs.threads > 1 && plan_.longest >= kFewestTokensToDivide) {
      handovers_ = {problem, task, needs.threads};
    }
    needs.threads += helpers_.threads();
    needs.shared_bytes = helpers_.bytes() + handovers_.bytes();
  }

  [[nodiscard]] KernelChoice report() const {
    const SequenceChoice longest = choice_for(plan_.longest);
    const bool chunked = is_chunked(longest.kernel);
    KernelChoice report{name_of(longest.kernel), chunked ? Method::chunked : Method::recurrent,
                        needs.bytes(), longest.reason, longest.obstacle};
    if (chunked && !is_chunked(choice_for(plan_.shortest).kernel)) {
      report.kernel = longest.kernel == Kernel::chunked ? "chunked-and-recurrent"
                                                        : "chunked-bf16-and-recurrent";
      report.method = Method::automatic;
      report.reason = "only some of the sequences are long enough to repay packing their states";
    }
    return report;
  }

  /// One thread does this before the tasks start. Without it they share nothing.
  void prepare_shared_memory(std::byte* memory) {
    helpers_.start(memory);
    handovers_.start(memory);
  }
  void use_unprepared_memory(std::byte*) {}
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

  void run(Index index, int thread, std::byte* scratch, bool is_last) const {
    Task task = task_at(index);
    const Sequence sequence = problem_.sequence(task.sequence);
    if (sequence.slot < 0) {
      if (index % plan_.per_sequence() == 0) zero_output(sequence);
      return;
    }
    task.is_last = is_last;
    if (handovers_.started()) task.handover = &handovers_.of(thread);
    if (helpers_.started()) {
      run_with(helpers_.chunks_of(index / plan_.slices()), task, scratch);
    } else {
      kernels_.forward(problem_, task, scratch);
    }
  }

  /// What a thread does for the running tasks when there is none left for it.
  void assist(int thread, std::byte* scratch) const {
    if (helpers_.started()) {
      helpers_.join(
          problem_, [&](Index head) { return task_at(head * plan_.slices()); },
          [&](const Task& task, std::byte* memory) { kernels_.forward(problem_, task, memory); });
    } else if (handovers_.started()) {
      handovers_.take_parts(thread, [&](Task part) { kernels_.forward(problem_, part, scratch); });
    }
  }

  /// One of `parts` equal shares of the tokens after the last sequence.
  void zero_trailing_padding(int part, int parts) const {
    const Sequence all = problem_.trailing_padding();
    zero_output({all.row, all.begin + all.length() * part / parts,
                 all.begin + all.length() * (part + 1) / parts, all.slot});
  }

 private:
  /// The value heads of all sequences, if each task has one.
  [[nodiscard]] Index heads() const { return count() / plan_.slices(); }

  [[nodiscard]] Index helpers_for_each_head() const {
    const Index chunk = chunk_size(problem_);
    const bool repays = plan_.task(0).heads == 1 && problem_.query_group_size() == 1 &&
                        chunk <= kLargestSharedChunk &&
                        plan_.longest >= kFewestChunksToShare * chunk &&
                        choice_for(plan_.longest).kernel == Kernel::chunked;
    return repays ? min_of((plan_.threads - needs.threads) / heads(), kMostHelpers) : 0;
  }

  void run_with(const PreparedChunks& chunks, Task task, std::byte* scratch) const {
    task.prepared = &chunks;
    kernels_.forward(problem_, task, scratch);
    chunks.reach(task.slice, PreparedChunks::kFinished);
  }

  [[nodiscard]] Task task_at(Index index) const {
    Task task = plan_.task(index);
    task.kernel = choice_for(problem_.sequence(task.sequence).length()).kernel;
    return task;
  }

  [[nodiscard]] SequenceChoice choice_for(Index length) const {
    return choose_kernel(problem_, length, {kernels_.vector_bytes(), kernels_.has_matrix_unit});
  }

  /// Half of a graph's bucket can be padding, which is too much to write element by element.
  void zero_output(const Sequence& padding) const {
    const Shape& shape = problem_.shape;
    if (problem_.out.strides[3] != 1) return write_padding(problem_, padding);
    for (Index token = padding.begin; token < padding.end; ++token) {
      for (Index head = 0; head < shape.output_heads(); ++head) {
        const MutableBlock row = token_block(problem_.out, {padding.row, token, 1}, head);
        std::memset(row.data, 0, static_cast<std::size_t>(row.columns * size_of(row.dtype)));
      }
    }
  }

  const Kernels& kernels_;
  const Problem& problem_;
  Plan plan_;
  Helpers helpers_;
  Handovers handovers_;
};

}  // namespace qdelta::detail::cpu
