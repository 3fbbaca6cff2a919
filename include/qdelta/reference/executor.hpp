// The textbook equations behind the common interface.
#pragma once

#include "qdelta/core/backward.hpp"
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
  const Index run = problem.snapshots ? problem.snapshot_every : whole.length();
  const auto initial = gather_state<Real>(problem, problem.initial, whole.slot, head);
  reference::Matrix<Real> state;
  for (Index reader = 0; reader < problem.query_group_size(); ++reader) {
    state = initial;
    for (Index done = 0; done < whole.length(); done += run) {
      const Index begin = whole.begin + done;
      const Sequence part{whole.row, begin, begin + min_of(run, whole.end - begin), whole.slot};
      const auto inputs = gather_head<Real>(problem, part, head, reader);
      scatter<Real>(problem.options.method == Method::chunked
                        ? reference::chunked(inputs, state, chunk)
                        : reference::recurrent(inputs, state),
                    head_rows(problem.out, part, problem.output_head(head, reader)));
      if (part.length() == run) {
        scatter(state, problem.snapshots.select(0, n).select(0, done / run).select(0, head));
      }
    }
  }
  scatter(state, problem.final.select(0, whole.slot).select(0, head));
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
};

}  // namespace qdelta
