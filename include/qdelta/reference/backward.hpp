// From the gradients of single heads to those of a call's tensors.
#pragma once

#include <cmath>

#include "qdelta/core/tensor.hpp"
#include "qdelta/reference/gather.hpp"
#include "qdelta/reference/gradient.hpp"

namespace qdelta::detail {

/// Sums over the heads that share an input, in double, and rounds once at the end.
template <class Real>
class ReferenceBackward {
  using Matrix = reference::Matrix<Real>;

 public:
  explicit ReferenceBackward(const BackwardProblem& problem)
      : problem_(problem.forward), given_(problem.given), wanted_(problem.wanted) {}

  void run() {
    for (Index n = 0; n < problem_.shape.sequences; ++n) {
      for (Index head = 0; head < problem_.shape.value_heads; ++head) {
        for (Index member = 0; member < problem_.query_group_size(); ++member)
          add_query_head(n, head, member);
      }
    }
    for (const Sum* sum : {&q_, &k_, &v_, &log_decay_, &beta_, &lambda_, &x_, &initial_}) {
      copy(sum->total, sum->target);
    }
  }

 private:
  struct Sum {
    MutableView target;
    Tensor total{target.shape, DType::f64};

    /// Adds to one head of a [B, T, H] or [B, T, H, D] tensor. The first sums over columns.
    void add(const Sequence& sequence, Index head, const Matrix& rows) {
      if (!target) return;
      const MutableView to = total.view();
      const Index own = to.shape[2] == 1 ? 0 : head;
      for (Index t = 0; t < rows.rows(); ++t) {
        for (Index j = 0; j < rows.cols(); ++j) {
          const Index token = sequence.begin + t;
          to.set(to.get(sequence.row, token, own, j) + rows(t, j), sequence.row, token, own, j);
        }
      }
    }
  };

  /// Gradients are linear in those of the results, so each query head of a group adds its own
  /// share.
  void add_query_head(Index n, Index head, Index member) {
    const Sequence sequence = problem_.sequence(n);
    const Index out_head = problem_.output_head(head, member);
    const auto inputs = gather_head<Real>(problem_, sequence, head, member);
    const Matrix d_out = given_.out ? to_matrix<Real>(head_rows(given_.out, sequence, out_head))
                                    : Matrix::Zero(sequence.length(), problem_.shape.value_dim);
    Matrix d_state =
        gather_state<Real>(problem_, member == 0 ? given_.final_state : View{}, n, head);
    auto d = reference::gradients(inputs, gather_state<Real>(problem_, problem_.initial, n, head),
                                  d_out, d_state);

    if (problem_.x) x_.add(sequence, problem_.x_head(head), d.x);
    if (problem_.x_kind == XKind::key || problem_.x_kind == XKind::key_and_query) d.k += d.x;
    if (problem_.lambda) {  // x = k + λq
      d.q += gather_gate<Real>(problem_.lambda, sequence, head, 0).asDiagonal() * d.x;
      lambda_.add(sequence, head, inputs.q.cwiseProduct(d.x));
    }
    add_normalised(q_, problem_.q, sequence, problem_.query_head(out_head), d.q);
    add_normalised(k_, problem_.k, sequence, problem_.key_head(head), d.k);
    v_.add(sequence, head, d.v);
    log_decay_.add(sequence, head, d.log_decay);
    beta_.add(sequence, head, d.beta);
    const Matrix so_far = gather_state<Real>(problem_, initial_.total, n, head);
    scatter<Real>(so_far + d_state, initial_.total.view().select(0, n).select(0, head));
  }

  /// For â = a / r with r = sqrt(Σa² + ε):  da = (dâ − â (â·dâ)) / r.
  void add_normalised(Sum& sum, const View& input, const Sequence& sequence, Index head, Matrix d) {
    const Matrix raw = to_matrix<Real>(head_rows(input, sequence, head));
    for (Index t = 0; problem_.l2norm && t < d.rows(); ++t) {
      const Real squared = raw.row(t).squaredNorm() + Real(kL2Epsilon);
      const Real along = raw.row(t).dot(d.row(t)) / squared;
      d.row(t) = (d.row(t) - along * raw.row(t)) / std::sqrt(squared);
    }
    sum.add(sequence, head, d);
  }

  const Problem& problem_;
  const OutputGradients& given_;
  const InputGradients& wanted_;
  Sum q_{wanted_.q}, k_{wanted_.k}, v_{wanted_.v}, log_decay_{wanted_.log_decay};
  Sum beta_{wanted_.beta}, lambda_{wanted_.lambda}, x_{wanted_.x}, initial_{wanted_.initial_state};
};

}  // namespace qdelta::detail
