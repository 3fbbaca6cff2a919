// Between the tensors of a call and the matrices of one head.
#pragma once

#include <cmath>

#include "qdelta/core/padding.hpp"
#include "qdelta/core/problem.hpp"
#include "qdelta/core/tensor.hpp"
#include "qdelta/reference/recurrence.hpp"

namespace qdelta::detail {

/// A two-axis view, as a matrix.
template <class Real = double>
reference::Matrix<Real> to_matrix(const View& from) {
  return reference::Matrix<Real>::NullaryExpr(
      from.shape[0], from.shape[1], [&](Index i, Index j) { return from.get<Real>(i, j); });
}

/// Writes a matrix to a two-axis view, unless that is absent.
template <class Real>
void scatter(const reference::Matrix<Real>& from, const MutableView& to) {
  for (Index i = 0; i < to.shape[0]; ++i) {
    for (Index j = 0; j < to.shape[1]; ++j) to.set(from(i, j), i, j);
  }
}

/// The tokens × D part of a [B, T, H, D] tensor that belongs to one head of a sequence.
template <class Void>
BasicView<Void> head_rows(const BasicView<Void>& tensor, const Sequence& sequence, Index head) {
  return tensor.select(0, sequence.row).slice(0, sequence.begin, sequence.end).select(1, head);
}

/// The rows of q or k, normalised if the call asks for that.
template <class Real = double>
reference::Matrix<Real> gather_normalised(const Problem& problem, const View& rows) {
  reference::Matrix<Real> matrix = to_matrix<Real>(rows);
  for (Index t = 0; problem.l2norm && t < matrix.rows(); ++t) {
    matrix.row(t) /= std::sqrt(matrix.row(t).squaredNorm() + Real(kL2Epsilon));
  }
  return matrix;
}

template <class Real = double>
reference::Vector<Real> gather_gate(const Gate& gate, const Sequence& sequence, Index head,
                                    Real if_absent, Index key = 0) {
  return reference::Vector<Real>::NullaryExpr(sequence.length(), [&](Index t) {
    return gate ? gate.at<Real>(sequence.row, sequence.begin + t, head, key) : if_absent;
  });
}

/// One value head of a sequence (or of any run of its tokens), with one query head of its group.
template <class Real = double>
reference::Head<Real> gather_head(const Problem& problem, const Sequence& sequence, Index head,
                                  Index member = 0) {
  const Index query_head = problem.query_head(problem.output_head(head, member));
  reference::Head<Real> h;
  h.q = gather_normalised<Real>(problem, head_rows(problem.q, sequence, query_head));
  h.k = gather_normalised<Real>(problem, head_rows(problem.k, sequence, problem.key_head(head)));
  h.v = to_matrix<Real>(head_rows(problem.v, sequence, head));
  h.beta = gather_gate<Real>(problem.beta, sequence, head, 1);
  h.scale = static_cast<Real>(problem.scale);
  // std::exp, because Eigen's vectorised one does not take −∞ to 0 in every version.
  h.alpha.resizeLike(h.k);
  for (Index key = 0; key < h.k.cols(); ++key) {
    if (key > 0 && problem.decay != Decay::per_key) {
      h.alpha.col(key) = h.alpha.col(0);
      continue;
    }
    const auto g = gather_gate<Real>(problem.log_decay, sequence, head, 0, key);
    h.alpha.col(key) = g.unaryExpr([](Real value) { return std::exp(value); });
  }
  switch (problem.x_kind) {
    case XKind::none: h.x.setZero(h.k.rows(), h.k.cols()); break;
    case XKind::key: h.x = h.k; break;
    case XKind::key_and_query:
      h.x = h.k + gather_gate<Real>(problem.lambda, sequence, head, 0).asDiagonal() * h.q;
      break;
    case XKind::given: h.x = to_matrix<Real>(head_rows(problem.x, sequence, problem.x_head(head)));
  }
  return h;
}

/// The K × V state at [slot, head] of `states`, or zeros if that is absent or the slot negative.
template <class Real = double>
reference::Matrix<Real> gather_state(const Problem& problem, const View& states, Index slot,
                                     Index head) {
  if (!states || slot < 0) {
    return reference::Matrix<Real>::Zero(problem.shape.key_dim, problem.shape.value_dim);
  }
  return to_matrix<Real>(states.select(0, slot).select(0, head));
}

/// Calls `visit(n, head)` for each value head of each sequence n. Padding gets a zero output.
template <class Visit>
void for_each_head(const Problem& problem, const Visit& visit) {
  write_padding(problem, problem.trailing_padding());
  for (Index n = 0; n < problem.shape.sequences; ++n) {
    const Sequence sequence = problem.sequence(n);
    if (sequence.slot < 0) {
      write_padding(problem, sequence);
      continue;
    }
    for (Index head = 0; head < problem.shape.value_heads; ++head) visit(n, head);
  }
}

}  // namespace qdelta::detail
