// The geometry of edits of a state. An edit is a K × V matrix.
#pragma once

#include <algorithm>
#include <random>
#include <span>

#include "qdelta/memory/terms.hpp"
#include "qdelta/reference/principal.hpp"

namespace qdelta::memory {

/// Two parts that sum to an edit.
struct Parts {
  Matrix parallel;
  Matrix orthogonal;
};

/// The parts of `edit` along `other` and at right angles to it, in the Frobenius inner product.
inline Parts split(const Matrix& edit, const Matrix& other) {
  detail::require_size("other", other, {edit.rows(), edit.cols()});
  const Matrix unit = detail::direction_of("other", other);
  const Matrix parallel = edit.cwiseProduct(unit).sum() * unit;
  return {parallel, edit - parallel};
}

/// An edit of the same norm, in a direction drawn uniformly with a standard random engine.
template <std::uniform_random_bit_generator Engine>
Matrix random_control(const Matrix& edit, Engine& engine) {
  std::normal_distribution<double> normal;
  Matrix control(edit.rows(), edit.cols());
  for (double& entry : control.reshaped()) entry = normal(engine);
  return control.normalized() * edit.norm();
}

/// The space in which edits are compared.
enum class Side : std::uint8_t {
  keys,    ///< K: where they write
  values,  ///< V: what they write
  whole,   ///< K · V: each edit as one vector
};

/// The `rank` directions that hold the most of some edits, or as many as those span.
class Subspace {
 public:
  Subspace(std::span<const Matrix> edits, Index rank, Side side = Side::values) : side_(side) {
    if (edits.empty()) QDELTA_FAIL("edits", "at least one", "none");
    size_ = {edits[0].rows(), edits[0].cols()};
    const Matrix first = as_columns(edits[0]);
    detail::require_index("rank", rank, first.rows() + 1);
    Matrix columns(first.rows(), first.cols() * std::ssize(edits));
    for (Index at = 0; const Matrix& edit : edits) {
      detail::require_size("edits", edit, size_);
      columns.middleCols(first.cols() * at++, first.cols()) = as_columns(edit);
    }
    if (!columns.allFinite()) QDELTA_FAIL("edits", "finite numbers", "NaN or infinity");
    basis_ = strongest(columns, rank);
  }

  /// Orthonormal columns, the strongest first.
  [[nodiscard]] const Matrix& basis() const { return basis_; }

  /// The parts of an edit inside the subspace and outside it.
  [[nodiscard]] Parts split(const Matrix& edit) const {
    detail::require_size("edit", edit, size_);
    Matrix inside = basis_ * (basis_.transpose() * as_columns(edit));
    if (side_ == Side::values) inside.transposeInPlace();
    inside.resize(size_[0], size_[1]);  // keeps the entries, as their number is the same
    return {inside, edit - inside};
  }

 private:
  [[nodiscard]] Matrix as_columns(Matrix edit) const {
    if (side_ == Side::values) edit.transposeInPlace();
    if (side_ == Side::whole) edit.resize(edit.size(), 1);
    return edit;
  }

  /// From the smaller of the two Gram matrices, whose eigenvalues are good to about ε · largest.
  static Matrix strongest(Matrix columns, Index rank) {
    if (columns.size() == 0 || columns.isZero(0)) return Matrix(columns.rows(), 0);
    columns /= columns.cwiseAbs().maxCoeff();
    const bool tall = columns.rows() > columns.cols();
    const Matrix shorter = tall ? Matrix(columns.transpose()) : columns;
    const Matrix gram = shorter * shorter.transpose();
    const Matrix directions = detail::principal_directions(gram);
    const Vector energy = Matrix(gram * directions).colwise().norm();
    const Index spanned = (energy.array() > 1e-13 * energy(0)).count();
    Matrix basis = directions.leftCols((std::min)(rank, spanned));
    if (tall) basis = columns * basis;
    basis.colwise().normalize();
    return basis;
  }

  Side side_;
  Dims size_;
  Matrix basis_;
};

/// The nearest edit of at most this rank.
inline Matrix low_rank(const Matrix& edit, Index rank) {
  return Subspace(std::span(&edit, 1), rank).split(edit).parallel;
}

}  // namespace qdelta::memory
