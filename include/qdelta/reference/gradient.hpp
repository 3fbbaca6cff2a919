// The gradients of the recurrence for one head, token by token from last to first.
#pragma once

#include <cstddef>
#include <vector>

#include "qdelta/reference/recurrence.hpp"

namespace qdelta::reference {

/// Shaped like the members of `Head`, with x taken as an input of its own.
template <class Scalar>
struct HeadGradients {
  Matrix<Scalar> q, k, v, x;
  Matrix<Scalar> log_decay;  ///< T × K, with respect to g = log α
  Vector<Scalar> beta;
};

/// `g` enters as the gradient of the final state, and leaves as that of the initial state.
/// It keeps every state, which is the plainest way and suits short sequences only.
template <class Scalar>
HeadGradients<Scalar> gradients(const Head<Scalar>& head, const Matrix<Scalar>& initial,
                                const Matrix<Scalar>& d_out, Matrix<Scalar>& g) {
  std::vector<Matrix<Scalar>> states{initial};
  for (Index t = 0; t < head.length(); ++t) {
    states.push_back(states.back());
    step(head, t, states.back());
  }

  HeadGradients<Scalar> d{head.q, head.k, head.v, head.x, head.alpha, head.beta};
  for (Index t = head.length() - 1; t >= 0; --t) {
    const Matrix<Scalar> state = states.back();
    states.pop_back();
    const Matrix<Scalar> decayed = head.alpha.row(t).asDiagonal() * states.back();  // S'
    const Vector<Scalar> error = (head.v.row(t) - head.x.row(t) * decayed).transpose();

    // o = scale · Sᵀq
    const Vector<Scalar> d_o = head.scale * d_out.row(t).transpose();
    g.noalias() += head.q.row(t).transpose() * d_o.transpose();
    d.q.row(t) = state * d_o;
    // S = S' + k zᵀ
    const Vector<Scalar> d_z = (head.k.row(t) * g).transpose();
    d.k.row(t) = head.beta(t) * (g * error);
    // z = β (v − S'ᵀx)
    const Vector<Scalar> d_v = head.beta(t) * d_z;
    d.v.row(t) = d_v;
    d.beta(t) = d_z.dot(error);
    d.x.row(t) = -(decayed * d_v);
    g.noalias() -= head.x.row(t).transpose() * d_v.transpose();
    // S' = Diag(exp(g)) S
    d.log_decay.row(t) = g.cwiseProduct(decayed).rowwise().sum();
    g = head.alpha.row(t).asDiagonal() * g;
  }
  return d;
}

}  // namespace qdelta::reference
