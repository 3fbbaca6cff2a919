// A backward call as tasks for threads.
#pragma once

#include <numeric>

#include "qdelta/core/explain.hpp"
#include "qdelta/core/padding.hpp"
#include "qdelta/cpu/backward/shared_gate.hpp"
#include "qdelta/cpu/plan.hpp"
#include "qdelta/cpu/queues.hpp"

namespace qdelta::detail::cpu {

template <class Kernels>
class BackwardJob {
 public:
  Needs needs;

  BackwardJob(const Kernels& kernels, const BackwardProblem& problem, int available_threads)
      : kernels_(kernels),
        original_(problem),
        problem_(problem),
        groups_(std::gcd(shape().query_heads, shape().key_heads)),
        beta_(problem.wanted.beta, shape()),
        lambda_(problem.wanted.lambda, shape()) {
    problem_.wanted.beta = beta_.by_head();
    problem_.wanted.lambda = lambda_.by_head();
    const int useful = useful_threads(shape(), shape().batch * shape().tokens, available_threads);
    needs.threads = static_cast<int>(min_of(useful, max_of(count(), 1)));
    needs.shared_bytes = beta_.bytes() + lambda_.bytes();
    for (Index n = 0; n < shape().sequences; ++n) {
      needs.scratch_bytes =
          max_of(needs.scratch_bytes, kernels.backward(problem_, {n, 0, groups_}, nullptr));
    }
  }

  /// Always chunked: `Method::recurrent` means chunks of one token.
  [[nodiscard]] KernelChoice report() const {
    if (problem_.forward.options.method != Method::recurrent) {
      return {"chunked-backward", Method::chunked, needs.bytes(),
              "the backward pass has one kernel, which rounds no operand to bf16", ""};
    }
    const char* reason = "the options ask for the token loop, which is chunks of one token here";
    return {"chunked-backward", Method::recurrent, needs.bytes(), reason, reason};
  }

  void prepare_shared_memory(std::byte* memory) {
    beta_.set_memory(memory);
    lambda_.set_memory(memory + beta_.bytes());
    problem_.wanted.beta = beta_.by_head();
    problem_.wanted.lambda = lambda_.by_head();
  }

  /// For threads that cannot wait for each other: `finish` then needs only one thread's tasks.
  void use_unprepared_memory(std::byte* memory) {
    prepare_shared_memory(memory);
    whole_sequences_ = needs.shared_bytes > 0;
  }

  /// Comes after these tasks have run.
  void finish(TaskRange tasks) const {
    for (Index n = tasks.begin / groups_; n < tasks.end / groups_; ++n) {
      beta_.sum_heads(problem_.forward.sequence(n));
      lambda_.sum_heads(problem_.forward.sequence(n));
    }
  }

  [[nodiscard]] Index count() const { return shape().sequences * groups_; }

  template <class Visit>
  void split(const Visit& visit) const {
    const auto cost = [&](Index n) {
      return double(problem_.forward.sequence(n).length() + kStateCostInTokens);
    };
    const Index unit = whole_sequences_ ? groups_ : 1;
    split_by_cost(shape().sequences, groups_ / unit, needs.threads, cost,
                  [&](int thread, TaskRange units) {
                    visit(thread, TaskRange{units.begin * unit, units.end * unit});
                  });
  }

  void run(Index index, int /*thread*/, std::byte* scratch, bool /*is_last*/) const {
    kernels_.backward(problem_, {index / groups_, index % groups_, groups_}, scratch);
  }

  void assist(int /*thread*/, std::byte* /*scratch*/) const {}

  void zero_trailing_padding(int part, int parts) const {
    if (part + 1 == parts) write_trailing_padding(original_);
  }

 private:
  [[nodiscard]] const Shape& shape() const { return problem_.forward.shape; }

  const Kernels& kernels_;
  const BackwardProblem& original_;
  BackwardProblem problem_;  ///< with the gradients of shared gates by head
  Index groups_;
  SharedGateGradient beta_;
  SharedGateGradient lambda_;
  bool whole_sequences_ = false;
};

}  // namespace qdelta::detail::cpu
