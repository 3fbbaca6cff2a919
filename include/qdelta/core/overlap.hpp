// Whether strided views share memory.
#pragma once

#include <cstdint>
#include <cstdlib>

#include "qdelta/core/view.hpp"

namespace qdelta::detail {

/// The bytes [first, first + length) that a view can touch.
struct ByteRange {
  Index first;
  Index length;
};

inline bool lie_apart(const ByteRange& a, const ByteRange& b) {
  return a.first + a.length <= b.first || b.first + b.length <= a.first;
}

/// With a period, axes that step by multiples of it are left out: the range of one "row".
inline ByteRange byte_range(const View& tensor, Index period = 0) {
  const Index element = size_of(tensor.dtype);
  ByteRange range{static_cast<Index>(reinterpret_cast<std::intptr_t>(tensor.data)), element};
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const Index step = tensor.strides[axis] * element;
    if (period > 0 && step % period == 0) continue;
    const Index reach = (tensor.shape[axis] - 1) * step;
    range.first += min_of(reach, 0);
    range.length += std::abs(reach);
  }
  return range;
}

/// True unless the views lie apart, or take different parts of each row of one buffer, as slices
/// of a fused projection do. Stranger interleavings count as overlapping.
inline bool may_overlap(const View& a, const View& b) {
  if (!a || !b || lie_apart(byte_range(a), byte_range(b))) return false;
  if (a.size() == 0 || b.size() == 0) return false;
  for (const View* source : {&a, &b}) {
    for (int axis = 0; axis < source->rank(); ++axis) {
      if (source->shape[axis] == 1 || source->strides[axis] == 0) continue;
      const Index period = std::abs(source->strides[axis]) * size_of(source->dtype);
      const ByteRange row_a = byte_range(a, period);
      const ByteRange row_b = byte_range(b, period);
      const Index gap = ((row_b.first - row_a.first) % period + period) % period;
      if (gap >= row_a.length && gap + row_b.length <= period) return false;
    }
  }
  return true;
}

/// True unless each axis steps over everything that the finer axes reach.
inline bool may_overlap_itself(const View& tensor) {
  if (tensor.size() == 0) return false;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const Index step = std::abs(tensor.strides[axis]);
    Index finer_reach = 0;
    for (int other = 0; other < tensor.rank(); ++other) {
      if (other == axis || tensor.shape[other] == 1) continue;
      const Index other_step = std::abs(tensor.strides[other]);
      if (other_step <= step) finer_reach += (tensor.shape[other] - 1) * other_step;
    }
    if (step <= finer_reach) return true;
  }
  return false;
}

inline bool same_elements(const View& a, const View& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.shape != b.shape) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

}  // namespace qdelta::detail
