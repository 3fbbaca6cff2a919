// The recurrence for one head, as a textbook prints it. It uses only +, − and ×, so it runs on
// any scalar that Eigen takes, exact rationals included.
#pragma once

#include <Eigen/Core>

#include "qdelta/core/config.hpp"

namespace qdelta::reference {

template <class Scalar>
using Matrix = Eigen::Matrix<Scalar, Eigen::Dynamic, Eigen::Dynamic>;
template <class Scalar>
using Vector = Eigen::Matrix<Scalar, Eigen::Dynamic, 1>;

/// The inputs of one head, a token to a row. The rule is in x: 0, k, or k + λq.
template <class Scalar>
struct Head {
  Matrix<Scalar> q;      ///< T × K
  Matrix<Scalar> k;      ///< T × K
  Matrix<Scalar> v;      ///< T × V
  Matrix<Scalar> x;      ///< T × K
  Matrix<Scalar> alpha;  ///< T × K; one decay per head fills a row with one number
  Vector<Scalar> beta;   ///< T
  Scalar scale = Scalar(1);

  [[nodiscard]] Index length() const { return q.rows(); }

  /// Tokens [begin, end).
  [[nodiscard]] Head tokens(Index begin, Index end) const {
    const Index count = end - begin;
    return {q.middleRows(begin, count),
            k.middleRows(begin, count),
            v.middleRows(begin, count),
            x.middleRows(begin, count),
            alpha.middleRows(begin, count),
            beta.segment(begin, count),
            scale};
  }
};

/// Takes the K × V state over token t, and returns z: the row that was written along k.
template <class Scalar>
Matrix<Scalar> step(const Head<Scalar>& head, Index t, Matrix<Scalar>& state) {
  state = head.alpha.row(t).asDiagonal() * state;                             // S' = Diag(α) S
  Matrix<Scalar> z = head.beta(t) * (head.v.row(t) - head.x.row(t) * state);  // β (v − S'ᵀx)
  state.noalias() += head.k.row(t).transpose() * z.row(0);                    // S = S' + k zᵀ
  return z;
}

/// Takes the state over every token, one at a time, and returns the T × V outputs.
template <class Scalar>
Matrix<Scalar> recurrent(const Head<Scalar>& head, Matrix<Scalar>& state) {
  Matrix<Scalar> out(head.length(), state.cols());
  for (Index t = 0; t < head.length(); ++t) {
    step(head, t, state);
    out.row(t) = head.scale * (head.q.row(t) * state);  // o = scale · Sᵀq
  }
  return out;
}

}  // namespace qdelta::reference
