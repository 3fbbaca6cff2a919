// The two kinds of matrix that kernels see: their own, and a block of a caller's tensor.
#pragma once

#include <cstddef>
#include <type_traits>

#include "qdelta/core/view.hpp"

namespace qdelta::detail {

/// A row-major matrix in scratch memory. Its rows are padded to whole vectors.
template <class Real>
struct Rows {
  Real* data = nullptr;
  Index stride = 0;

  QDELTA_CPU_INLINE Real* operator[](Index row) const { return data + row * stride; }
  [[nodiscard]] QDELTA_CPU_INLINE Rows from(Index row, Index column = 0) const {
    return {data + row * stride + column, stride};
  }
  /// Rows first, first + 2, …
  [[nodiscard]] QDELTA_CPU_INLINE Rows alternate(Index first) const {
    return {data + first * stride, 2 * stride};
  }
};

/// A matrix within a caller's tensor, of any type and strides. Null data means absent.
template <class Void>
struct BasicBlock {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;

  Void* data = nullptr;
  DType dtype = DType::f32;
  Index rows = 0;
  Index columns = 0;
  Index row_stride = 0;
  Index column_stride = 0;

  QDELTA_CPU_INLINE explicit operator bool() const { return data != nullptr; }

  /// Up to `count` columns, from `first`.
  [[nodiscard]] QDELTA_CPU_INLINE BasicBlock some_columns(Index first, Index count) const {
    if (data == nullptr) return {};
    return {static_cast<Byte*>(data) + first * column_stride * size_of(dtype),
            dtype,
            rows,
            min_of(count, columns - first),
            row_stride,
            column_stride};
  }
  [[nodiscard]] QDELTA_CPU_INLINE BasicBlock some_rows(Index first, Index count) const {
    return transposed().some_columns(first, count).transposed();
  }
  /// For a block whose rows are contiguous, and of this type.
  template <class Stored>
  [[nodiscard]] QDELTA_CPU_INLINE Rows<Stored> as() const {
    return {static_cast<Stored*>(data), row_stride};
  }
  [[nodiscard]] QDELTA_CPU_INLINE BasicBlock transposed() const {
    return {data, dtype, columns, rows, column_stride, row_stride};
  }
};

using Block = BasicBlock<const void>;
using MutableBlock = BasicBlock<void>;

/// Part of a view, `offset` elements in.
template <class Void>
QDELTA_CPU_INLINE BasicBlock<Void> block_at(const BasicView<Void>& tensor, Index offset, Index rows,
                                            Index columns, Index row_stride, Index column_stride) {
  if (!tensor) return {};
  return {
      static_cast<typename BasicBlock<Void>::Byte*>(tensor.data) + offset * size_of(tensor.dtype),
      tensor.dtype,
      rows,
      columns,
      row_stride,
      column_stride};
}

}  // namespace qdelta::detail
