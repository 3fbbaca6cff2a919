// What the teaching programs share: printing a matrix, and insisting on what they claim.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace lesson {

/// Prints an Eigen matrix beside its name.
template <class Matrix>
void show(const char* name, const Matrix& matrix) {
  for (long i = 0; i < matrix.rows(); ++i) {
    std::printf("%-10s", i == 0 ? name : "");
    for (long j = 0; j < matrix.cols(); ++j) std::printf(" %8.4g", matrix(i, j) + 0.0);  // no −0
    std::printf("\n");
  }
}

/// Prints a claim if it is true, and else ends the program with a failure.
inline void claim(bool holds, const char* statement) {
  std::printf("# %s%s\n", holds ? "" : "FALSE: ", statement);
  if (!holds) std::exit(EXIT_FAILURE);
}

}  // namespace lesson
