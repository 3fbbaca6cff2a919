// Copies between a caller's blocks and scratch rows. All handling of types and strides is here.
#pragma once

#include "qdelta/simd/convert.hpp"
#include "qdelta/simd/rows.hpp"

namespace qdelta::detail {

template <class S>
class Pack {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  static constexpr int kLanes = S::kLanes;

 public:
  /// Reads a block, and pads each row with zeros to `width`, a whole number of vectors.
  static void read(const Block& from, Rows<Real> to, Index width) {
    for (Index column = from.columns / kLanes * kLanes; column < width; column += kLanes) {
      for (Index row = 0; row < from.rows; ++row) S::store(to[row] + column, S::zero());
    }
    switch (from.dtype) {
      case DType::f64: return read_as<double>(from, to);
      case DType::f16: return read_as<fp16>(from, to);
      case DType::bf16: return read_as<bf16>(from, to);
      default: return read_as<float>(from, to);
    }
  }

  /// Writes a block, unless it is absent.
  static void write(Rows<Real> from, const MutableBlock& to) {
    switch (to.dtype) {
      case DType::f64: return write_as<double>(from, to);
      case DType::f16: return write_as<fp16>(from, to);
      case DType::bf16: return write_as<bf16>(from, to);
      default: return write_as<float>(from, to);
    }
  }

  static void fill(Rows<Real> to, Index rows, Index width, Real value) {
    for (Index row = 0; row < rows; ++row) {
      for (Index at = 0; at < width; at += kLanes) S::store(to[row] + at, Vec(value));
    }
  }

  /// to = fromᵀ, in whole squares of vectors: both need room for the sizes rounded up.
  static void transpose(Rows<Real> from, Index rows, Index columns, Rows<Real> to) {
    for (Index row = 0; row < rows; row += kLanes) {
      for (Index column = 0; column < columns; column += kLanes) {
        transpose_square(from[row] + column, from.stride, to[column] + row, to.stride);
      }
    }
  }

 private:
  template <class From, class To>
  static void transpose_square(const From* from, Index from_stride, To* to, Index to_stride) {
    Vec square[kLanes];
    QDELTA_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = Convert<S>::load(from + i * from_stride);
    S::transpose(square);
    QDELTA_UNROLL
    for (int i = 0; i < kLanes; ++i) Convert<S>::store(to + i * to_stride, square[i]);
  }

  /// Covers a block with vectors if its rows are contiguous, with squares if its columns are, and
  /// with single elements where neither fits. Each callback gets (row, column).
  template <class Void, class OnVector, class OnSquare, class OnElement>
  static QDELTA_CPU_INLINE void cover(const BasicBlock<Void>& block, OnVector on_vector,
                                      OnSquare on_square, OnElement on_element) {
    const Index rows = block.rows;
    const Index columns = block.columns;
    const Index whole_columns = columns / kLanes * kLanes;
    Index whole_rows = 0;
    if (block.column_stride == 1) {
      whole_rows = rows;
      for (Index row = 0; row < rows; ++row) {
        for (Index column = 0; column < whole_columns; column += kLanes) on_vector(row, column);
      }
    } else if (block.row_stride == 1) {
      whole_rows = rows / kLanes * kLanes;
      for (Index column = 0; column < whole_columns; column += kLanes) {
        for (Index row = 0; row < whole_rows; row += kLanes) on_square(row, column);
      }
    }
    for (Index row = whole_columns == columns ? whole_rows : 0; row < rows; ++row) {
      for (Index column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
        on_element(row, column);
      }
    }
  }

  template <class Stored>
  static void read_as(const Block& from, Rows<Real> to) {
    const auto* data = static_cast<const Stored*>(from.data);
    const Index down = from.row_stride;
    const Index across = from.column_stride;
    cover(
        from, [=](Index i, Index j) { S::store(to[i] + j, Convert<S>::load(data + i * down + j)); },
        [=](Index i, Index j) {
          transpose_square(data + i + j * across, across, to[i] + j, to.stride);
        },
        [=](Index i, Index j) { to[i][j] = Convert<S>::widen(data[i * down + j * across]); });
  }

  template <class Stored>
  static void write_as(Rows<Real> from, const MutableBlock& to) {
    auto* data = static_cast<Stored*>(to.data);
    const Index down = to.row_stride;
    const Index across = to.column_stride;
    cover(
        to, [=](Index i, Index j) { Convert<S>::store(data + i * down + j, S::load(from[i] + j)); },
        [=](Index i, Index j) {
          transpose_square(from[i] + j, from.stride, data + i + j * across, across);
        },
        [=](Index i, Index j) {
          data[i * down + j * across] = Convert<S>::template narrow<Stored>(from[i][j]);
        });
  }
};

}  // namespace qdelta::detail
