// The loop over chunks, for forms that differ in what they do with one.
#pragma once

#include <string>

#include "qdelta/core/error.hpp"
#include "qdelta/reference/recurrence.hpp"

namespace qdelta::detail {

/// Calls `step` on each run of `size` tokens in turn, and stacks the outputs that it returns.
template <class Scalar, class Step>
reference::Matrix<Scalar> by_chunks(const reference::Head<Scalar>& head, Index size,
                                    const Step& step) {
  if (size < 1) QDELTA_FAIL("chunk", "1 or more", std::to_string(size));
  reference::Matrix<Scalar> out(head.length(), head.v.cols());
  for (Index begin = 0, count = 0; begin < head.length(); begin += count) {
    count = min_of(size, head.length() - begin);
    out.middleRows(begin, count) = step(head.tokens(begin, begin + count));
  }
  return out;
}

}  // namespace qdelta::detail
