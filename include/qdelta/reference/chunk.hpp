// The chunk equations for one head, as a textbook prints them, for any scalar.
// D_ij = Diag(α_{j+1} ⋯ α_i) is the decay between two tokens, and Γ_i that since the chunk began.
#pragma once

#include "qdelta/reference/by_chunks.hpp"
#include "qdelta/reference/recurrence.hpp"

namespace qdelta::reference {

/// The matrices of a chunk of C tokens that do not depend on the state.
template <class Scalar>
struct Chunk {
  Matrix<Scalar> a;      ///< C × C: A_ij = β_i x_iᵀ D_ij k_j for j < i
  Matrix<Scalar> p;      ///< C × C: P_ij = q_iᵀ D_ij k_j for j ≤ i
  Matrix<Scalar> x_bar;  ///< C × K: Γ_i x_i
  Matrix<Scalar> q_bar;  ///< C × K: Γ_i q_i
  Matrix<Scalar> k_hat;  ///< C × K: D_Cj k_j
  Vector<Scalar> gamma;  ///< K: the diagonal of Γ_C
};

/// Decays are built up as products, never as ratios γ_i / γ_j, so α = 0 does no harm.
template <class Scalar>
Chunk<Scalar> chunk_matrices(const Head<Scalar>& head) {
  const Index count = head.length();
  Chunk<Scalar> c{Matrix<Scalar>::Zero(count, count),
                  Matrix<Scalar>::Zero(count, count),
                  head.x,
                  head.q,
                  head.k,
                  Vector<Scalar>::Ones(head.k.cols())};
  for (Index i = 0; i < count; ++i) {
    c.gamma = c.gamma.cwiseProduct(head.alpha.row(i).transpose());
    c.x_bar.row(i) = head.x.row(i).cwiseProduct(c.gamma.transpose());
    c.q_bar.row(i) = head.q.row(i).cwiseProduct(c.gamma.transpose());
    for (Index j = 0; j < i; ++j) {
      c.k_hat.row(j) = c.k_hat.row(j).cwiseProduct(head.alpha.row(i));  // now D_ij k_j
      c.a(i, j) = head.beta(i) * head.x.row(i).dot(c.k_hat.row(j));
    }
    for (Index j = 0; j <= i; ++j) c.p(i, j) = head.q.row(i).dot(c.k_hat.row(j));
  }
  return c;
}

/// Z in (I + A) Z = Diag(β) (V − X̄ S), by forward substitution.
template <class Scalar>
Matrix<Scalar> chunk_writes(const Head<Scalar>& head, const Chunk<Scalar>& c,
                            const Matrix<Scalar>& state) {
  Matrix<Scalar> z = head.beta.asDiagonal() * (head.v - c.x_bar * state);
  for (Index i = 0; i < head.length(); ++i) {
    for (Index j = 0; j < i; ++j) z.row(i) -= c.a(i, j) * z.row(j);
  }
  return z;
}

/// Takes the state over all of `head` as one chunk, and returns the outputs.
template <class Scalar>
Matrix<Scalar> chunk_step(const Head<Scalar>& head, const Chunk<Scalar>& c, Matrix<Scalar>& state) {
  const Matrix<Scalar> z = chunk_writes(head, c, state);
  // O = scale · (Q̄ S + P Z). The sum stops at j = i, so that a later NaN is not multiplied by 0.
  Matrix<Scalar> out = c.q_bar * state;
  for (Index i = 0; i < head.length(); ++i) {
    for (Index j = 0; j <= i; ++j) out.row(i) += c.p(i, j) * z.row(j);
  }
  state = c.gamma.asDiagonal() * state + c.k_hat.transpose() * z;  // S = Γ_C S + K̂ᵀ Z
  return head.scale * out;
}

/// What `recurrent` computes, `size` tokens at a time.
template <class Scalar>
Matrix<Scalar> chunked(const Head<Scalar>& head, Matrix<Scalar>& state, Index size) {
  return detail::by_chunks(head, size, [&](const Head<Scalar>& part) {
    return chunk_step(part, chunk_matrices(part), state);
  });
}

}  // namespace qdelta::reference
