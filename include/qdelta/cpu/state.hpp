// How the chunked kernels hold a state.
#pragma once

#include "qdelta/simd/pack.hpp"
#include "qdelta/simd/tile.hpp"

namespace qdelta::detail::cpu {

/// Contiguous rows, one tile wide. The constant stride leaves tight loops no addresses to work out.
template <class S, int kVectors = kTileVectors>
struct Panel {
  using Real = typename S::Real;

  static constexpr int kWidth = kTileWidth<S, kVectors>;
  static constexpr Index kRowBytes = kWidth * Index{sizeof(Real)};

  Real* data = nullptr;

  QDELTA_CPU_INLINE Real* operator[](Index row) const { return data + row * kWidth; }
  [[nodiscard]] QDELTA_CPU_INLINE Rows<Real> rows(Index first = 0) const {
    return {(*this)[first], kWidth};
  }

  /// Row = factor · from
  QDELTA_CPU_INLINE void set_row(Index row, Real factor, const Real* from) const {
    QDELTA_UNROLL
    for (int at = 0; at < kWidth; at += S::kLanes) {
      S::store((*this)[row] + at, factor * S::load(from + at));
    }
  }
};

/// A state as panels of K rows. Its columns are independent of each other, so a panel goes through
/// a whole chunk while it is in L1.
template <class S, int kVectors = kTileVectors>
class PanelState {
  using Real = typename S::Real;
  static constexpr Index kWidth = kTileWidth<S, kVectors>;

 public:
  /// `width` is a whole number of panels. Each has `rows`, of which the first `keys` are the state.
  PanelState(Real* data, Index keys, Index width, Index rows)
      : data_(data), keys_(keys), width_(width), rows_(rows) {}
  PanelState(Real* data, Index keys, Index width) : PanelState(data, keys, width, keys) {}

  /// Panels are an odd number of rows apart, so that a row of the state spreads over cache sets.
  static Index elements(Index rows, Index width) { return (rows | 1) * width; }

  /// The panel that starts at a column.
  [[nodiscard]] Panel<S, kVectors> panel(Index column) const {
    return {data_ + elements(rows_, column)};
  }

  /// The panels from a column on.
  [[nodiscard]] PanelState from_column(Index column) const {
    return {panel(column).data, keys_, width_ - column, rows_};
  }

  /// Zeros, if the block is absent.
  void read(const Block& from) const {
    if (!from) return Pack<S>::fill({data_, 0}, 1, elements(rows_, width_), 0);
    cover(from, [](const Block& part, Rows<Real> own) { Pack<S>::read(part, own, kWidth); });
  }

  void write(const MutableBlock& to) const {
    if (to) cover(to, [](const MutableBlock& part, Rows<Real> own) { Pack<S>::write(own, part); });
  }

 private:
  /// Visits the parts of a block in about the order that they have in memory.
  template <class Void, class Visit>
  void cover(const BasicBlock<Void>& block, Visit visit) const {
    constexpr Index kBand = 16;
    const Index band = block.column_stride == 1 ? kBand : keys_;
    for (Index row = 0; row < keys_; row += band) {
      for (Index column = 0; column < width_; column += kWidth) {
        visit(block.some_rows(row, band).some_columns(column, kWidth), panel(column).rows(row));
      }
    }
  }

  Real* data_;
  Index keys_;
  Index width_;
  Index rows_;
};

}  // namespace qdelta::detail::cpu
