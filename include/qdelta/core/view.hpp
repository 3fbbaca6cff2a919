// Strided views of memory that the caller owns.
#pragma once

#include <concepts>
#include <cstddef>
#include <iterator>
#include <string>
#include <type_traits>
#include <utility>

#include "qdelta/core/dims.hpp"
#include "qdelta/core/numbers.hpp"

namespace qdelta {

enum class Device : std::uint8_t { cpu, cuda };

/// A pointer with an element type, a shape, and strides counted in elements.
/// A default-constructed view stands for a tensor that is absent.
template <class Void>
struct BasicView {
  Void* data = nullptr;
  DType dtype = DType::f32;
  Dims shape{};
  Dims strides{};
  Device device = Device::cpu;

  QDELTA_INLINE explicit operator bool() const { return shape.rank() > 0; }
  [[nodiscard]] QDELTA_INLINE int rank() const { return shape.rank(); }
  [[nodiscard]] Index size() const { return rank() > 0 ? detail::element_count(shape) : 0; }

  /// A view that can be written can also be read.
  template <class Other>
  requires(std::is_const_v<Other> && !std::is_const_v<Void>) QDELTA_INLINE
  operator BasicView<Other>() const {
    return {data, dtype, shape, strides, device};
  }

  /// Elements from `data` to an index. Axes left out at the end count as 0. Not range-checked.
  template <std::integral... Indices>
  [[nodiscard]] QDELTA_INLINE Index offset(Indices... index) const {
    int axis = 0;
    Index total = 0;
    ((total += static_cast<Index>(index) * strides[axis++]), ...);
    return total;
  }

  /// One element, converted. For set-up and inspection: it branches on the type.
  template <class To = double, std::integral... Indices>
  [[nodiscard]] QDELTA_INLINE To get(Indices... index) const {
    return detail::load<To>(data, dtype, offset(index...));
  }

  /// Writes one element, rounding it to the view's type.
  template <class From, std::integral... Indices>
  QDELTA_INLINE void set(From value, Indices... index) const {
    detail::store(data, dtype, offset(index...), value);
  }

  /// Entries [begin, end) of one axis. An absent view stays absent, here and below.
  [[nodiscard]] BasicView slice(int axis, Index begin, Index end) const {
    if (!*this) return {};
    require_axis(axis);
    if (begin < 0 || end < begin || end > shape[axis]) {
      QDELTA_FAIL("slice", "a range within [0, " + std::to_string(shape[axis]) + "]",
                  to_string(Dims{begin, end}));
    }
    using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
    BasicView part = *this;
    part.shape[axis] = end - begin;
    if (part.size() > 0) {
      part.data = static_cast<Byte*>(data) + begin * strides[axis] * size_of(dtype);
    }
    return part;
  }

  /// One entry of an axis, without that axis.
  [[nodiscard]] BasicView select(int axis, Index index) const {
    if (!*this) return {};
    if (rank() == 1) QDELTA_FAIL("select", "at least 2 axes", to_string(shape));
    return {slice(axis, index, index + 1).data, dtype, shape.without(axis), strides.without(axis),
            device};
  }

  /// Two axes exchanged: `transposed(1, 2)` turns [B, H, T, D] into [B, T, H, D].
  [[nodiscard]] BasicView transposed(int first, int second) const {
    if (!*this) return {};
    require_axis(first);
    require_axis(second);
    BasicView turned = *this;
    std::swap(turned.shape[first], turned.shape[second]);
    std::swap(turned.strides[first], turned.strides[second]);
    return turned;
  }

  /// The same elements in the same order under another shape, if strides can express that.
  [[nodiscard]] BasicView reshaped(const Dims& target) const {
    if (!*this) return {};
    if (detail::element_count(target) != size()) {
      QDELTA_FAIL("shape", std::to_string(size()) + " elements", to_string(target));
    }
    BasicView result{data, dtype, target, detail::row_major_strides(target), device};
    if (size() == 0) return result;
    // From the innermost axis out, deal runs of evenly spaced elements to the new axes.
    int source = rank();
    Index run = 1;
    Index step = 1;
    for (int axis = target.rank() - 1; axis >= 0; --axis) {
      while (run % target[axis] != 0) {
        --source;
        if (run == 1) step = strides[source];
        if (shape[source] > 1 && strides[source] != step * run) {
          QDELTA_FAIL("shape", "one that strides " + to_string(strides) + " can take",
                      to_string(target));
        }
        run *= shape[source];
      }
      result.strides[axis] = step;
      step *= target[axis];
      run /= target[axis];
    }
    return result;
  }

  /// The same view, marked as pointing into another device's memory. Nothing is copied.
  [[nodiscard]] BasicView on(Device where) const { return {data, dtype, shape, strides, where}; }

 private:
  void require_axis(int axis) const {
    if (axis < 0 || axis >= rank()) {
      QDELTA_FAIL("axis", "0 to " + std::to_string(rank() - 1), std::to_string(axis));
    }
  }
};

using View = BasicView<const void>;
using MutableView = BasicView<void>;

/// A strided array. Strides count elements, and may be negative, or zero in an input.
template <Element T>
auto view(T* data, const Dims& shape, const Dims& strides) {
  if (strides.rank() != shape.rank()) {
    QDELTA_FAIL("strides", "one for each axis of " + to_string(shape), to_string(strides));
  }
  using Void = std::conditional_t<std::is_const_v<T>, const void, void>;
  return BasicView<Void>{data, dtype_of<T>, shape, strides};
}

/// A row-major array.
template <Element T>
auto view(T* data, const Dims& shape) {
  return view(data, shape, detail::row_major_strides(shape));
}

namespace detail {

template <class T>
concept Matrix = requires(T& matrix) {
  matrix.data();
  matrix.rowStride();
  matrix.colStride();
};

template <class T>
concept Contiguous = !Matrix<T> && requires(T & range) {
  { range.begin() } -> std::contiguous_iterator;
  range.size();
};

/// A temporary that owns its elements: a view of it would dangle.
template <class T>
concept Fleeting = !std::is_lvalue_reference_v<T> &&
                   ((Contiguous<T> && !std::ranges::enable_borrowed_range<std::remove_cv_t<T>>) ||
                    std::is_same_v<std::remove_cv_t<T>, typename T::PlainObject>);

}  // namespace detail

/// A vector, array or span, as one axis.
template <detail::Contiguous Range>
auto view(Range&& range) {
  static_assert(!detail::Fleeting<Range>, "a view of a temporary container would dangle");
  return view(range.data(), {static_cast<Index>(range.size())});
}

/// An Eigen matrix, map or block of either storage order, as [rows, columns].
template <detail::Matrix Matrix>
auto view(Matrix&& matrix) {
  static_assert(!detail::Fleeting<Matrix>, "a view of a temporary matrix would dangle");
  return view(matrix.data(), {matrix.rows(), matrix.cols()},
              {matrix.rowStride(), matrix.colStride()});
}

/// Either of those under a shape of the same size. A matrix is read row by row, so a T × (H·D)
/// matrix takes the shape {1, T, H, D}.
template <class Storage>
requires(detail::Contiguous<Storage> || detail::Matrix<Storage>) auto view(Storage&& storage,
                                                                           const Dims& shape) {
  return view(std::forward<Storage>(storage)).reshaped(shape);
}

}  // namespace qdelta
