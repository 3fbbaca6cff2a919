// The chunk form of the Q-Delta paper, in its own symbols, with its misprints as switches.
// It is here to be read and tested. It divides by γ and solves an ungated system, so unlike
// chunk.hpp it fails on strong decay and on long keys.
#pragma once

#include <string>

#include "qdelta/core/error.hpp"
#include "qdelta/reference/by_chunks.hpp"

namespace qdelta::detail {

/// (I + sl(B M))⁻¹ B R, by forward substitution. B is Diag(β), and sl the strictly lower part.
template <class Scalar>
reference::Matrix<Scalar> solve_lower(const reference::Vector<Scalar>& beta,
                                      const reference::Matrix<Scalar>& m,
                                      reference::Matrix<Scalar> r) {
  for (Index i = 0; i < r.rows(); ++i) {
    for (Index j = 0; j < i; ++j) r.row(i) -= m(i, j) * r.row(j);
    r.row(i) *= beta(i);
  }
  return r;
}

}  // namespace qdelta::detail

namespace qdelta::reference {

/// Each takes one formula as arXiv 2606.08804v1 prints it. With none, the form is exact.
struct Misprints {
  bool transposed_gram = false;       ///< Appendix D.2: K Xᵀ for X Kᵀ
  bool missing_decay_ratios = false;  ///< Eq. 26: the causal mask alone for H
  bool untransposed_state = false;  ///< Eq. 26: the paper's V × K state as it stands; needs K = V
};

/// The matrices of a chunk of C tokens. B is Diag(β), and sl the strictly lower part.
template <class Scalar>
struct PaperChunk {
  Vector<Scalar> gamma;  ///< C: γ_i = α_1 ⋯ α_i
  Matrix<Scalar> h;      ///< C × C: H_ij = γ_i / γ_j for j ≤ i
  Matrix<Scalar> gram;   ///< C × C: X Kᵀ
  Matrix<Scalar> w;      ///< C × K: (I + sl(B X Kᵀ))⁻¹ B X
  Matrix<Scalar> u;      ///< C × V: Ũ = (I + sl(B (H ⊙ X Kᵀ)))⁻¹ B V
  Matrix<Scalar> z;      ///< C × V: Ũ − D_γ W S
  Matrix<Scalar> out;    ///< C × V: scale · (D_γ Q S + (H ⊙ Q Kᵀ) Z)
  Matrix<Scalar> state;  ///< K × V: γ_C S + (Diag(γ_C / γ) K)ᵀ Z
};

/// All of `head`, at least one token with one decay each, as one chunk from the K × V `state`.
template <class Scalar>
PaperChunk<Scalar> paper_chunk(const Head<Scalar>& head, const Matrix<Scalar>& state,
                               const Misprints& misprints = {}) {
  using M = Matrix<Scalar>;
  const Index count = head.length();
  if (count < 1) QDELTA_FAIL("head", "at least one token", "none");
  if (head.alpha != head.alpha.col(0).replicate(1, head.alpha.cols())) {
    QDELTA_FAIL("alpha", "one decay per head", "one per key");
  }
  if (misprints.untransposed_state && state.rows() != state.cols()) {
    QDELTA_FAIL("state", "K = V, or Eq. 26 as printed has no meaning",
                std::to_string(state.rows()) + " × " + std::to_string(state.cols()));
  }
  PaperChunk<Scalar> c;
  c.gamma = head.alpha.col(0);
  for (Index i = 1; i < count; ++i) c.gamma(i) *= c.gamma(i - 1);
  c.h = M::Zero(count, count);
  M mask = c.h;
  for (Index i = 0; i < count; ++i) {
    for (Index j = 0; j <= i; ++j) c.h(i, j) = c.gamma(i) / c.gamma(j);
    mask.row(i).head(i + 1).setOnes();
  }
  const M k_t = head.k.transpose();
  c.gram = head.x * k_t;
  if (misprints.transposed_gram) c.gram.transposeInPlace();
  c.w = detail::solve_lower<Scalar>(head.beta, c.gram, head.x);
  c.u = detail::solve_lower<Scalar>(head.beta, c.h.cwiseProduct(c.gram), head.v);
  c.z = c.u - c.gamma.asDiagonal() * M(c.w * state);

  const M entering = misprints.untransposed_state ? M(state.transpose()) : state;
  const M scores = M(head.q * k_t).cwiseProduct(misprints.missing_decay_ratios ? mask : c.h);
  c.out = head.scale * (c.gamma.asDiagonal() * M(head.q * entering) + M(scores * c.z));
  const M k_out = k_t * c.h.row(count - 1).asDiagonal();
  c.state = c.gamma(count - 1) * state + M(k_out * c.z);
  return c;
}

/// What `recurrent` computes, by the paper's form, `size` tokens at a time.
template <class Scalar>
Matrix<Scalar> paper_chunked(const Head<Scalar>& head, Matrix<Scalar>& state, Index size,
                             const Misprints& misprints = {}) {
  return detail::by_chunks(head, size, [&](const Head<Scalar>& part) {
    const PaperChunk<Scalar> c = paper_chunk(part, state, misprints);
    state = c.state;
    return c.out;
  });
}

}  // namespace qdelta::reference
