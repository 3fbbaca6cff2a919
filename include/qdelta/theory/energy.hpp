// How the energy of some vectors is shared among directions. For T vectors of V entries, it all
// takes time in T · V · min(T, V).
#pragma once

#include <cmath>

#include "qdelta/core/view.hpp"
#include "qdelta/reference/principal.hpp"

namespace qdelta::detail {

/// Σ y yᵀ over the columns y.
inline reference::Matrix<double> moments_of(const reference::Matrix<double>& vectors) {
  reference::Matrix<double> moments =
      reference::Matrix<double>::Zero(vectors.rows(), vectors.rows());
  for (Index t = 0; t < vectors.cols(); ++t) {
    const reference::Vector<double> y = vectors.col(t);
    moments.noalias() += y * y.transpose();
  }
  return moments;
}

/// Σ (y · direction)² over the columns y.
inline double energy_along(const reference::Matrix<double>& vectors,
                           const reference::Vector<double>& direction) {
  const reference::Vector<double> components = vectors.transpose() * direction;
  return components.squaredNorm();
}

/// The principal directions in which the columns have more energy than rounding gives, strongest
/// first. With fewer columns than rows they come from the smaller matrix: if YᵀY u = λ u, then
/// Y u is an eigenvector of Y Yᵀ.
inline reference::Matrix<double> occupied_directions(const reference::Matrix<double>& vectors) {
  using Matrix = reference::Matrix<double>;
  if (vectors.size() == 0) return Matrix::Zero(vectors.rows(), 0);
  const bool few = vectors.cols() < vectors.rows();
  const Matrix eigenvectors =
      principal_directions(moments_of(few ? Matrix(vectors.transpose()) : vectors));
  const double least = 1e-12 * vectors.squaredNorm();
  Matrix directions(vectors.rows(), eigenvectors.cols());
  Index count = 0;
  for (; count < eigenvectors.cols(); ++count) {
    reference::Vector<double> direction = eigenvectors.col(count);
    if (few) direction = vectors * direction;
    if (!((few ? direction.squaredNorm() : energy_along(vectors, direction)) > least)) break;
    directions.col(count) = direction.normalized();
  }
  return directions.leftCols(count);
}

/// Sets the V `shares` to those of the columns' energy along each direction. Where there are fewer
/// than V, no basis of the remaining space is special, so the rest is shared equally.
inline void share_energy(const reference::Matrix<double>& vectors,
                         const reference::Matrix<double>& directions, const MutableView& shares) {
  const double total = vectors.squaredNorm();
  double rest = total;
  for (Index i = 0; i < directions.cols(); ++i) {
    const double energy = energy_along(vectors, directions.col(i));
    shares.set(energy / total, i);
    rest -= energy;
  }
  for (Index i = directions.cols(); i < vectors.rows(); ++i) {
    shares.set(std::fmax(rest, 0) / total / double(vectors.rows() - directions.cols()), i);
  }
}

}  // namespace qdelta::detail
