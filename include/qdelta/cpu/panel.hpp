// The part of a chunk that depends on the state, on a panel of columns one tile wide.
#pragma once

#include "qdelta/cpu/chunk.hpp"
#include "qdelta/cpu/prefetch.hpp"

namespace qdelta::detail::cpu {

/// A state as contiguous K × kTileWidth panels. Its columns are independent of each other, so a
/// panel goes through a whole chunk while it is in L1.
template <class S>
class PanelState {
  using Real = typename S::Real;

 public:
  static constexpr Index kWidth = kTileWidth<S>;

  /// `width` is a whole number of panels.
  PanelState(Real* data, Index keys, Index width) : data_(data), keys_(keys), width_(width) {}

  /// The panel that starts at a column.
  [[nodiscard]] Rows<Real> panel(Index column) const { return {data_ + column * keys_, kWidth}; }

  /// Zeros, if the block is absent.
  void read(const Block& from) const {
    for (Index column = 0; column < width_; column += kWidth) {
      if (from) {
        Pack<S>::read(from.some_columns(column, kWidth), panel(column), kWidth);
      } else {
        Pack<S>::fill(panel(column), keys_, kWidth, 0);
      }
    }
  }

  void write(const MutableBlock& to) const {
    for (Index column = 0; column < width_; column += kWidth) {
      Pack<S>::write(panel(column), to.some_columns(column, kWidth));
    }
  }

 private:
  Real* data_;
  Index keys_;
  Index width_;
};

/// The three stages of a chunk. Every `Rows` argument starts at the panel's first column.
/// Sums over earlier tokens stop at the diagonal, so a NaN never reaches a token before it.
template <class S>
class PanelStages {
  using Real = typename S::Real;
  using Vec = typename S::Vec;

 public:
  PanelStages(const Chunk<S>& chunk, const Problem& problem, Prefetcher& ahead)
      : chunk_(chunk),
        keys_(problem.shape.key_dim),
        scale_(static_cast<Real>(problem.scale)),
        ahead_(ahead) {}

  /// How often a panel's stages call the prefetcher, at the least.
  [[nodiscard]] Index steps_per_panel() const { return keys_ / kTileRows<S>; }

  /// Solves (I + A) Z = Diag(β) (V − X̄ S) by forward substitution, and forms
  /// O = scale · (Q̄ S + P Z) in the same pass over S. `v` may be `z`.
  void solve_and_read(Rows<Real> state, Rows<const Real> v, Rows<Real> z, Rows<Real> out) const {
    for_each_tile<kTileRows<S> / 2>(chunk_.count, [&]<int kTokens>(Index first, Constant<kTokens>) {
      solve_and_read_tile<kTokens>(first, state, v, z, out);
    });
  }

  /// O alone, where Z is known.
  void read(Rows<Real> state, Rows<Real> z, Rows<Real> out) const {
    for_each_tile<kTileRows<S>>(chunk_.count, [&]<int kTokens>(Index first, Constant<kTokens>) {
      read_tile<kTokens>(first, state, z, out);
    });
  }

  /// S = Γ_C S + K̂ᵀ Z, from one panel to another or in place. `spare` is C rows of a panel.
  void advance(Rows<Real> from, Rows<Real> z, Rows<Real> to, Rows<Real> spare) const {
    for (Index j = 0; j < chunk_.count; ++j) {
      S::scale(spare[j], chunk_.until_end[j], z[j], kTileWidth<S>);
    }
    decay_and_add(from, as_left(chunk_.leaving), spare, chunk_.count, to);
  }

  /// to = Γ_C from + left · right. The product is summed first, so the state is rounded once.
  QDELTA_INLINE void decay_and_add(Rows<Real> from, Left<Real> left, Rows<Real> right, Index depth,
                                   Rows<Real> to) const {
    const Real* decay = chunk_.whole_decay;
    for_each_tile<kTileRows<S>>(
        keys_, [&]<int kRows>(Index first, Constant<kRows>) QDELTA_INLINE_LAMBDA {
          ahead_.step();
          Tile<S, kRows> tile;
          tile.add_product({left.data + first * left.down, left.down, left.across}, right, depth);
          QDELTA_UNROLL
          for (int i = 0; i < kRows; ++i) tile.add_row(i, decay[first + i], from[first + i]);
          tile.store(to.from(first));
        });
  }

 private:
  /// Rows 2i and 2i + 1 of the tile become z and o of token first + i.
  template <int kTokens>
  void solve_and_read_tile(Index first, Rows<Real> state, Rows<const Real> v, Rows<Real> z,
                           Rows<Real> out) const {
    const Chunk<S>& c = chunk_;
    Tile<S, 2 * kTokens> tile;
    tile.add_product(as_left(c.entering.from(2 * first)), state, keys_);
    QDELTA_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      // X S = E S + Diag(λ) Q S
      if (c.lambda != nullptr) tile.add_row(2 * i, c.lambda[first + i], tile.at[2 * i + 1]);
      const Real gamma = c.since_start[first + i];
      QDELTA_UNROLL
      for (int j = 0; j < kTileVectors; ++j) {
        const Vec value = S::load(v[first + i] + j * S::kLanes);
        tile.at[2 * i][j] = S::fma(Vec(-gamma), tile.at[2 * i][j], value);
      }
      tile.scale_row(2 * i + 1, gamma);
    }
    // The tokens of earlier tiles, then those of this one.
    const Rows<Real> mixing = c.mixing.from(2 * first);
    tile.add_product(as_left(mixing), z, first);
    QDELTA_UNROLL
    for (int j = 0; j < kTokens; ++j) {
      tile.scale_row(2 * j, c.beta[first + j]);
      QDELTA_UNROLL
      for (int row = 2 * j + 1; row < 2 * kTokens; ++row) {
        tile.add_row(row, mixing[row][first + j], tile.at[2 * j]);
      }
      tile.scale_row(2 * j + 1, scale_);
      tile.store_row(2 * j, z[first + j]);
      tile.store_row(2 * j + 1, out[first + j]);
    }
  }

  template <int kTokens>
  void read_tile(Index first, Rows<Real> state, Rows<Real> z, Rows<Real> out) const {
    const Chunk<S>& c = chunk_;
    const Rows<Real> p = c.mixing.alternate(1).from(first);
    Tile<S, kTokens> tile;
    tile.add_product(as_left(c.entering.alternate(1).from(first)), state, keys_);
    QDELTA_UNROLL
    for (int i = 0; i < kTokens; ++i) tile.scale_row(i, c.since_start[first + i]);
    tile.add_product(as_left(p), z, first);
    QDELTA_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      for (int j = 0; j <= i; ++j) tile.add_row(i, p[i][first + j], z[first + j]);
      tile.scale_row(i, scale_);
    }
    tile.store(out.from(first));
  }

  const Chunk<S>& chunk_;
  Index keys_;
  Real scale_;
  Prefetcher& ahead_;
};

}  // namespace qdelta::detail::cpu
