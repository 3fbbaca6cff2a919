// A short list of sizes or strides.
#pragma once

#include <initializer_list>
#include <span>
#include <string>

#include "qdelta/core/config.hpp"
#include "qdelta/core/error.hpp"

namespace qdelta {

inline constexpr int kMaxRank = 5;

/// Up to five sizes or strides, held by value.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<Index> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const Index> values) {
    if (values.size() > kMaxRank) {
      QDELTA_FAIL("shape", "at most 5 axes", std::to_string(values.size()));
    }
    for (const Index value : values) values_[rank_++] = value;
  }

  [[nodiscard]] QDELTA_INLINE int rank() const { return rank_; }
  QDELTA_INLINE Index operator[](int axis) const { return values_[axis]; }
  QDELTA_INLINE Index& operator[](int axis) { return values_[axis]; }
  [[nodiscard]] const Index* begin() const { return values_; }
  [[nodiscard]] const Index* end() const { return values_ + rank_; }
  bool operator==(const Dims&) const = default;

  [[nodiscard]] Dims without(int axis) const {
    Dims rest;
    for (int i = 0; i < rank_; ++i) {
      if (i != axis) rest.values_[rest.rank_++] = values_[i];
    }
    return rest;
  }

  [[nodiscard]] Dims with(int axis, Index value) const {
    Index longer[kMaxRank + 1] = {};
    for (int i = 0; i <= rank_; ++i) longer[i] = i == axis ? value : values_[i < axis ? i : i - 1];
    return Dims(std::span<const Index>(longer, static_cast<std::size_t>(rank_) + 1));
  }

 private:
  Index values_[kMaxRank] = {};
  int rank_ = 0;
};

inline std::string to_string(const Dims& dims) {
  std::string text = "[";
  for (int axis = 0; axis < dims.rank(); ++axis) {
    text.append(axis > 0 ? ", " : "").append(std::to_string(dims[axis]));
  }
  return text + "]";
}

namespace detail {

/// The product of the sizes. With room for 8-byte elements, so that byte counts fit too.
inline Index element_count(const Dims& shape) {
  Index bytes = 8;
  bool empty = false;
  for (const Index size : shape) {
    if (size < 0) QDELTA_FAIL("shape", "no negative size", to_string(shape));
    empty = empty || size == 0;
    if (multiply_overflows(bytes, max_of(size, 1))) {
      QDELTA_FAIL("shape", "fewer than 2^60 elements", to_string(shape));
    }
  }
  return empty ? 0 : bytes / 8;
}

inline Dims row_major_strides(const Dims& shape) {
  element_count(shape);
  Dims strides = shape;
  Index step = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = step;
    step *= max_of(shape[axis], 1);
  }
  return strides;
}

}  // namespace detail
}  // namespace qdelta
