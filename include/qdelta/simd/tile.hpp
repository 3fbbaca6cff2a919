// The register tile that does every matrix product.
#pragma once

#include <type_traits>

#include "qdelta/simd/rows.hpp"
#include "qdelta/simd/vector.hpp"

namespace qdelta::detail {

inline constexpr int kTileVectors = 2;
template <class S, int kVectors = kTileVectors>
inline constexpr int kTileWidth = kVectors* S::kLanes;
/// On Intel's AVX-512 a tile reaches the FMA peak only with 3 or more FMAs for each broadcast.
template <class S>
inline constexpr int kWideTileVectors = sizeof(typename S::Vec) == 64 ? 4 : kTileVectors;

/// With a row of the right operand and a broadcast, 6 rows of two vectors fill 16 registers, and 6
/// rows of four fill 32. 8 rows divide the usual sizes.
template <class S, int kVectors = kTileVectors>
inline constexpr int kTileRows = S::kRegisters >= 16 * kVectors ? 8 : 6;
/// For products of little depth. With 16 registers a full tile leaves none to overlap its start
/// and its end with its neighbours'.
template <class S, int kVectors = kTileVectors>
inline constexpr int kShallowTileRows = S::kRegisters >= 32 ? kTileRows<S, kVectors> : 4;

/// The left operand of a product, in either orientation: entry (i, d) is at i·down + d·across.
template <class Real>
struct Left {
  const Real* data;
  Index down;
  Index across;
};

template <class Real>
QDELTA_CPU_INLINE Left<Real> as_left(Rows<Real> matrix) {
  return {matrix.data, matrix.stride, 1};
}
template <class Real>
QDELTA_CPU_INLINE Left<Real> as_left_transposed(Rows<Real> matrix) {
  return {matrix.data, 1, matrix.stride};
}

template <class S, int kRows, int kVectors = kTileVectors>
struct Tile {
  using Real = typename S::Real;
  using Vec = typename S::Vec;

  Vec at[kRows][kVectors];

  QDELTA_CPU_INLINE Tile() {
    QDELTA_UNROLL
    for (int i = 0; i < kRows; ++i) {
      QDELTA_UNROLL
      for (int j = 0; j < kVectors; ++j) at[i][j] = S::zero();
    }
  }

  /// tile += left · right, over `depth` terms in order.
  QDELTA_CPU_INLINE void add_product(Left<Real> left, Rows<Real> right, Index depth) {
    add_product(left, right, depth,
                [](Vec a, Vec b, Vec sum) QDELTA_INLINE_LAMBDA { return S::fma(a, b, sum); });
  }

  /// The same, with `add_term(a, b, sum)` in the place of an FMA.
  template <class AddTerm>
  QDELTA_CPU_INLINE void add_product(Left<Real> left, Rows<Real> right, Index depth,
                                     AddTerm add_term) {
    QDELTA_UNROLL_BY_4
    for (Index d = 0; d < depth; ++d, left.data += left.across, right.data += right.stride) {
      Vec row[kVectors];
      QDELTA_UNROLL
      for (int j = 0; j < kVectors; ++j) row[j] = S::load(right.data + j * S::kLanes);
      QDELTA_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Vec factor(left.data[i * left.down]);
        QDELTA_UNROLL
        for (int j = 0; j < kVectors; ++j) at[i][j] = add_term(factor, row[j], at[i][j]);
      }
    }
  }

  /// For a tile of one vector: row i·kRight + j gets the products of row i of `left` and row j of
  /// `right`, lane by lane. `store_row_sums` then gives their dot products.
  template <int kRight>
  QDELTA_CPU_INLINE void add_dots(Rows<Real> left, Rows<Real> right, Index width) {
    for (Index d = 0; d < width; d += S::kLanes) {
      Vec others[kRight];
      QDELTA_UNROLL
      for (int j = 0; j < kRight; ++j) others[j] = S::load(right[j] + d);
      QDELTA_UNROLL
      for (int i = 0; i < kRows; i += kRight) {
        const Vec one = S::load(left[i / kRight] + d);
        QDELTA_UNROLL
        for (int j = 0; j < kRight; ++j) at[i + j][0] = S::fma(one, others[j], at[i + j][0]);
      }
    }
  }

  /// Row `to` += factor · row `from`.
  QDELTA_CPU_INLINE void add_row(int to, Real factor, const Vec (&from)[kVectors]) {
    QDELTA_UNROLL
    for (int j = 0; j < kVectors; ++j) at[to][j] = S::fma(Vec(factor), from[j], at[to][j]);
  }
  QDELTA_CPU_INLINE void add_row(int to, Real factor, const Real* from) {
    QDELTA_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      at[to][j] = S::fma(Vec(factor), S::load(from + j * S::kLanes), at[to][j]);
    }
  }

  QDELTA_CPU_INLINE void scale_row(int row, Real factor) {
    QDELTA_UNROLL
    for (int j = 0; j < kVectors; ++j) at[row][j] *= Vec(factor);
  }

  QDELTA_CPU_INLINE void store_row(int row, Real* to) const {
    QDELTA_UNROLL
    for (int j = 0; j < kVectors; ++j) S::store(to + j * S::kLanes, at[row][j]);
  }

  /// The sum of each row's lanes, for a tile of one vector and a multiple of kLanes rows.
  QDELTA_CPU_INLINE void store_row_sums(Real* to) const {
    static_assert(kVectors == 1 && kRows % S::kLanes == 0);
    QDELTA_UNROLL
    for (int first = 0; first < kRows; first += S::kLanes) {
      Vec rows[S::kLanes];
      QDELTA_UNROLL
      for (int i = 0; i < S::kLanes; ++i) rows[i] = at[first + i][0];
      S::store(to + first, S::row_sums(rows));
    }
  }

  QDELTA_CPU_INLINE void load(Rows<Real> from) {
    QDELTA_UNROLL
    for (int i = 0; i < kRows; ++i) {
      QDELTA_UNROLL
      for (int j = 0; j < kVectors; ++j) at[i][j] = S::load(from[i] + j * S::kLanes);
    }
  }

  QDELTA_CPU_INLINE void store(Rows<Real> to) const {
    QDELTA_UNROLL
    for (int i = 0; i < kRows; ++i) store_row(i, to[i]);
  }
};

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

/// Covers `count` rows with calls of `visit(first, Constant<rows>)`. Three heights are enough, and
/// bound the code size: the full one, a middle one, and 1.
template <int kFull, class Visit>
QDELTA_CPU_INLINE void for_each_tile(Index count, Visit&& visit) {
  constexpr int kMiddle = kFull > 4 ? 4 : 2;
  // 6 + 1 + 1 rows would be slower than 4 + 4.
  const auto awkward = [](Index left) { return left == 2 * kMiddle && left % kFull != 0; };
  Index first = 0;
  for (; count - first >= kFull && !awkward(count - first); first += kFull) {
    visit(first, Constant<kFull>{});
  }
  for (; count - first >= kMiddle; first += kMiddle) visit(first, Constant<kMiddle>{});
  for (; first < count; ++first) visit(first, Constant<1>{});
}

/// Covers `columns`, rounded up to whole vectors, with calls of `visit(first, Constant<vectors>)`.
template <class S, class Visit>
QDELTA_CPU_INLINE void for_each_strip(Index columns, Visit&& visit) {
  Index first = 0;
  for (; columns - first > S::kLanes; first += kTileWidth<S>) {
    visit(first, Constant<kTileVectors>{});
  }
  if (first < columns) visit(first, Constant<1>{});
}

/// A strip of one vector needs 8 rows to hide the latency of an FMA.
template <class S, int kVectors>
inline constexpr int kStripRows = kVectors == 1 ? 8 : kTileRows<S>;

/// to = left · right, with `columns` rounded up to whole vectors.
template <class S, class Real = typename S::Real>
void multiply(Rows<Real> left, Rows<Real> right, Index rows, Index columns, Index depth,
              Rows<Real> to) {
  for_each_strip<S>(columns, [&]<int kVectors>(Index column, Constant<kVectors>) {
    for_each_tile<kStripRows<S, kVectors>>(rows, [&]<int kRows>(Index row, Constant<kRows>) {
      Tile<S, kRows, kVectors> tile;
      tile.add_product(as_left(left.from(row)), right.from(0, column), depth);
      tile.store(to.from(row, column));
    });
  });
}

}  // namespace qdelta::detail
