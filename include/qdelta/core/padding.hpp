// What the executors on the host do with a sequence whose slot is negative.
#pragma once

#include "qdelta/core/problem.hpp"
#include "qdelta/core/tensor.hpp"

namespace qdelta::detail {

/// Padding touches no state, and its output is zero.
inline void write_padding(const Problem& problem, const Sequence& sequence) {
  fill(problem.out.select(0, sequence.row).slice(0, sequence.begin, sequence.end), 0.0);
}

}  // namespace qdelta::detail
