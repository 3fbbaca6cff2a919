// The loop over chunks, for forms that differ in what they do with one.
#pragma once

#include <string>

#include "qdelta/core/error.hpp"
#include "qdelta/reference/recurrence.hpp"

namespace qdelta::reference {

/// Calls `step` on each run of `size` tokens in turn, and stacks the outputs that it returns.
template <class Scalar, class Step>
Matrix<Scalar> by_chunks(const Head<Scalar>& head, Index size, const Step& step) {
  if (size < 1) throw Error("chunk", "1 or more", std::to_string(size));
  Matrix<Scalar> out(head.length(), head.v.cols());
  for (Index begin = 0, count = 0; begin < head.length(); begin += count) {
    count = detail::min_of(size, head.length() - begin);
    out.middleRows(begin, count) = step(head.tokens(begin, begin + count));
  }
  return out;
}

}  // namespace qdelta::reference
