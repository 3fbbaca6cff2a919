// The textbook equations behind the common interface.
#pragma once

#include "qdelta/core/explain.hpp"
#include "qdelta/reference/backward.hpp"
#include "qdelta/reference/chunk.hpp"
#include "qdelta/reference/gather.hpp"

namespace qdelta {
namespace detail {

template <class Real>
void reference_head(const Problem& problem, Index n, Index head) {
  constexpr Index kDefaultChunk = 64;
  const Index chunk = problem.options.chunk > 0 ? problem.options.chunk : kDefaultChunk;
  const Sequence whole = problem.sequence(n);
  const Index every = problem.snapshots ? problem.snapshot_every : max_of(whole.length(), 1);
  const Index committed = problem.committed(n);
  const auto initial = gather_state<Real>(problem, problem.initial, problem.initial_slot(n), head);
  const auto keep = [&](const auto& state, const MutableView& pool, Index entry) {
    if (entry >= 0) scatter(state, pool.select(0, entry).select(0, head));
  };
  if (committed == 0) keep(initial, problem.final, problem.final_slot(n));
  for (Index member = 0; member < problem.query_group_size(); ++member) {
    reference::Matrix<Real> state = initial;
    for (Index done = 0; done < whole.length();) {
      // As far as the next state that is kept.
      Index count = min_of(every - done % every, whole.length() - done);
      if (done < committed) count = min_of(count, committed - done);
      const Sequence part{whole.row, whole.begin + done, whole.begin + done + count, whole.slot};
      const auto inputs = gather_head<Real>(problem, part, head, member);
      scatter<Real>(problem.options.method == Method::chunked
                        ? reference::chunked(inputs, state, chunk)
                        : reference::recurrent(inputs, state),
                    head_rows(problem.out, part, problem.output_head(head, member)));
      done += count;
      if (done == committed) keep(state, problem.final, problem.final_slot(n));
      if (done % every == 0) {
        keep(state, problem.snapshots.select(0, n), problem.snapshot_entry(n, done / every - 1));
      }
    }
  }
}

}  // namespace detail

/// Runs the textbook equations in double, on one thread, whatever `Options::precision` says.
/// `Method::chunked` selects the chunk equations, and anything else the token loop.
/// It shares no arithmetic with the fast executors, so that it can judge them.
struct Reference {
  static constexpr Device device = Device::cpu;

  // A template, so that only code that calls it pays for compiling Eigen.
  template <class Real = double>
  void run(const detail::Problem& problem) const {
    detail::for_each_head(
        problem, [&](Index n, Index head) { detail::reference_head<Real>(problem, n, head); });
  }

  template <class Real = double>
  void run(const detail::BackwardProblem& problem) const {
    detail::ReferenceBackward<Real>(problem).run();
  }

  /// It takes its memory from the heap as it goes, and so has no workspace.
  [[nodiscard]] static KernelChoice explain(const detail::Problem& problem) {
    if (problem.options.method == Method::chunked) {
      return {"reference-chunked", Method::chunked, 0, "the method is chunked"};
    }
    return {"reference-recurrent", Method::recurrent, 0,
            "the reference goes token by token unless the method is chunked"};
  }

  [[nodiscard]] static KernelChoice explain(const detail::BackwardProblem& /*problem*/) {
    return {"reference-backward", Method::recurrent, 0,
            "the reference differentiates the token loop, whatever the method"};
  }
};

}  // namespace qdelta
