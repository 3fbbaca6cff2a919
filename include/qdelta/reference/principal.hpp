// Principal directions. Apart from the rest, because the solver is slow to compile.
#pragma once

#include <Eigen/Eigenvalues>

#include "qdelta/reference/recurrence.hpp"

namespace qdelta::detail {

/// The eigenvectors of the symmetric `moments` as columns, that of the largest eigenvalue first.
inline reference::Matrix<double> principal_directions(const reference::Matrix<double>& moments) {
  const Eigen::SelfAdjointEigenSolver<reference::Matrix<double>> solver(moments);
  return solver.eigenvectors().rowwise().reverse();
}

}  // namespace qdelta::detail
