// NOT Q-DELTA: the function that the Q-Delta authors' chunk kernel computes.
// That kernel (psmiz/Q-Delta, 4afe5b5) follows Appendix D.2 of the paper, which prints K Xᵀ for
// X Kᵀ. Use this only to reproduce a model that was trained with it.
#pragma once

#include <string>
#include <utility>

#include "qdelta/core/explain.hpp"
#include "qdelta/reference/by_chunks.hpp"
#include "qdelta/reference/chunk.hpp"
#include "qdelta/reference/gather.hpp"

namespace qdelta {
namespace detail {

inline constexpr Index kAuthorsChunk = 64;

/// β_i k_iᵀ D_ij x_j, where A has β_i x_iᵀ D_ij k_j.
template <class Real>
reference::Matrix<Real> transposed_gram(reference::Head<Real> head) {
  std::swap(head.x, head.k);
  return reference::chunk_matrices(head).a;
}

template <class Real>
reference::Matrix<Real> transposed_gram_chunked(const reference::Head<Real>& head,
                                                reference::Matrix<Real>& state, Index size) {
  return by_chunks(head, size, [&](const reference::Head<Real>& part) {
    reference::Chunk<Real> matrices = reference::chunk_matrices(part);
    matrices.a = transposed_gram(part);
    return reference::chunk_step(part, matrices, state);
  });
}

}  // namespace detail

/// An executor for `forward` that makes the authors' mistake on purpose, in double, on one thread.
/// The result depends on where chunks begin: every `Options::chunk` tokens (64 by default, as in
/// their kernel) from the start of each sequence of a call. For x = k, and for a single token,
/// it is the recurrence.
struct TransposedGram {
  static constexpr Device device = Device::cpu;

  // A template, so that only code that calls it pays for compiling Eigen.
  template <class Real = double>
  void run(const detail::Problem& problem) const {
    require_chunks(problem);
    detail::for_each_head(problem, [&](Index n, Index head) { run_head<Real>(problem, n, head); });
  }

  [[nodiscard]] static KernelChoice explain(const detail::Problem& problem) {
    require_chunks(problem);
    return {"transposed-gram", Method::chunked, 0, "this variant has one kernel"};
  }

 private:
  static void require_chunks(const detail::Problem& problem) {
    if (problem.options.method == Method::recurrent) {
      QDELTA_FAIL("method", "auto or chunked, because K Xᵀ is a chunk formula", "recurrent");
    }
    constexpr const char* kReason = "K Xᵀ has no state inside a chunk";
    detail::require_absent({"snapshot_slots", problem.snapshot_slots}, kReason);
    detail::require_absent({"snapshots", problem.snapshots}, kReason);
    detail::require_absent({"commit", problem.commit}, kReason);
  }

  template <class Real>
  static void run_head(const detail::Problem& problem, Index n, Index head) {
    const detail::Sequence sequence = problem.sequence(n);
    const Index size = problem.options.chunk > 0 ? problem.options.chunk : detail::kAuthorsChunk;
    reference::Matrix<Real> state;
    for (Index member = 0; member < problem.query_group_size(); ++member) {
      state = detail::gather_state<Real>(problem, problem.initial, problem.initial_slot(n), head);
      const auto inputs = detail::gather_head<Real>(problem, sequence, head, member);
      detail::scatter(detail::transposed_gram_chunked(inputs, state, size),
                      detail::head_rows(problem.out, sequence, problem.output_head(head, member)));
    }
    detail::scatter(state, problem.final.select(0, sequence.slot).select(0, head));
  }
};

}  // namespace qdelta
