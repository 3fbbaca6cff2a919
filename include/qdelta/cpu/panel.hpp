// The part of a chunk that depends on the state, on a panel of columns one tile wide.
#pragma once

#include "qdelta/cpu/chunk.hpp"
#include "qdelta/cpu/prefetch.hpp"
#include "qdelta/cpu/state.hpp"

namespace qdelta::detail::cpu {

/// The three stages of a chunk. Every `Rows` argument starts at the panel's first column.
/// Sums over earlier tokens stop at the diagonal, so a NaN never reaches a token before it.
template <class S, int kVectors = kTileVectors>
class PanelStages {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  using Panel = cpu::Panel<S, kVectors>;
  template <int kRows>
  using PanelTile = Tile<S, kRows, kVectors>;
  static constexpr int kFullRows = kTileRows<S, kVectors>;

 public:
  PanelStages(const Chunk<S>& chunk, const Problem& problem, Prefetcher& prefetcher)
      : chunk_(chunk),
        keys_(problem.shape.key_dim),
        scale_(static_cast<Real>(problem.scale)),
        prefetcher_(prefetcher) {}

  /// Solves (I + A) Z = Diag(β) (V − X̄ S) by forward substitution, and forms
  /// O = scale · (Q̄ S + P Z) in the same pass over S. `v` may be `z`.
  void solve_and_read(Panel state, Rows<const Real> v, Rows<Real> z, Rows<Real> out) const {
    for_each_tile<kFullRows / 2>(chunk_.count, [&]<int kTokens>(Index first, Constant<kTokens>) {
      solve_and_read_tile<kTokens>(first, state, v, z, out);
    });
  }

  /// O alone, where Z is known.
  void read(Panel state, Rows<Real> z, Rows<Real> out) const {
    for_each_tile<kFullRows>(chunk_.count, [&]<int kTokens>(Index first, Constant<kTokens>) {
      read_tile<kTokens>(first, state, z, out);
    });
  }

  /// S = Γ_C S + K̂ᵀ Z, from one panel to another or in place. `spare` has C rows.
  void update_state(Panel from, Rows<Real> z, Panel to, Panel spare, Address next) const {
    const Real* until_end = chunk_.until_end;
    for (Index j = 0, count = chunk_.count; j < count; ++j) spare.set_row(j, until_end[j], z[j]);
    decay_and_add(from, chunk_.decayed_keys, spare, chunk_.count, to, next);
  }

  /// to = Γ_C from + leftᵀ · right. The product is summed first, so the state is rounded once.
  /// A panel's worth of memory is fetched from `next` meanwhile, unless that is 0.
  void decay_and_add(Panel from, Rows<Real> left, Panel right, Index depth, Panel to,
                     Address next) const {
    const StateDecay<S>& split = chunk_.state_decay;
    const Real* decay = split.is_split ? split.factor : split.whole;
    const Real* excess = split.is_split ? split.excess : nullptr;
    for_each_tile<kShallowTileRows<S, kVectors>>(
        keys_, [&]<int kRows>(Index first, Constant<kRows>) QDELTA_INLINE_LAMBDA {
          if (next != 0) fetch<kRows * Panel::kRowBytes>(next + first * Panel::kRowBytes);
          PanelTile<kRows> tile;
          tile.add_product(as_left_transposed(left.from(0, first)), right.rows(), depth);
          // Row by row, or g++ would load all of `from` ahead of the branch, and spill it.
          QDELTA_UNROLL
          for (int i = 0; i < kRows; ++i) {
            if (excess != nullptr) tile.add_row(i, excess[first + i], from[first + i]);
            tile.add_row(i, decay[first + i], from[first + i]);
            tile.store_row(i, to[first + i]);
          }
        });
  }

  /// tile += left · state. These long loops have the time to run the prefetcher.
  template <int kRows>
  QDELTA_CPU_INLINE void add_times_state(PanelTile<kRows>& tile, Rows<Real> left,
                                         Panel state) const {
    for (Index d = 0; d < keys_; d += kKeysPerPrefetch) {
      prefetcher_.step();
      tile.add_product(as_left(left.from(0, d)), state.rows(d),
                       min_of(kKeysPerPrefetch, keys_ - d));
    }
  }

  /// How often `add_times_state` runs the prefetcher, over this many rows.
  [[nodiscard]] Index prefetch_steps(Index rows) const {
    return ceil_div(rows, kFullRows) * ceil_div(keys_, kKeysPerPrefetch);
  }

 private:
  /// Rows 2i and 2i + 1 of the tile become z and o of token first + i.
  template <int kTokens>
  void solve_and_read_tile(Index first, Panel state, Rows<const Real> v, Rows<Real> z,
                           Rows<Real> out) const {
    const Chunk<S>& c = chunk_;
    PanelTile<2 * kTokens> tile;
    add_times_state(tile, c.decayed_pairs.from(2 * first), state);
    QDELTA_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      // X S = E S + Diag(λ) Q S
      if (c.lambda != nullptr) tile.add_row(2 * i, c.lambda[first + i], tile.at[2 * i + 1]);
      const Real gamma = c.since_start[first + i];
      QDELTA_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        tile.at[2 * i][j] =
            S::fma(Vec(-gamma), tile.at[2 * i][j], S::load(v[first + i] + j * S::kLanes));
      }
      tile.scale_row(2 * i + 1, gamma);
    }
    // The tokens of earlier tiles, then those of this one.
    const Rows<Real> scores = c.scores.from(2 * first);
    tile.add_product(as_left(scores), z, first);
    QDELTA_UNROLL
    for (int j = 0; j < kTokens; ++j) {
      tile.scale_row(2 * j, c.beta[first + j]);
      QDELTA_UNROLL
      for (int row = 2 * j + 1; row < 2 * kTokens; ++row) {
        tile.add_row(row, scores[row][first + j], tile.at[2 * j]);
      }
      tile.scale_row(2 * j + 1, scale_);
      tile.store_row(2 * j, z[first + j]);
      tile.store_row(2 * j + 1, out[first + j]);
    }
  }

  template <int kTokens>
  void read_tile(Index first, Panel state, Rows<Real> z, Rows<Real> out) const {
    const Chunk<S>& c = chunk_;
    const Rows<Real> p = c.scores.alternate(1).from(first);
    PanelTile<kTokens> tile;
    add_times_state(tile, c.decayed_pairs.alternate(1).from(first), state);
    QDELTA_UNROLL
    for (int i = 0; i < kTokens; ++i) tile.scale_row(i, c.since_start[first + i]);
    tile.add_product(as_left(p), z, first);
    QDELTA_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      for (int j = 0; j <= i; ++j) tile.add_row(i, p[i][first + j], z[first + j]);
      tile.scale_row(i, scale_);
      tile.store_row(i, out[first + i]);
    }
  }

  const Chunk<S>& chunk_;
  Index keys_;
  Real scale_;
  Prefetcher& prefetcher_;
};

}  // namespace qdelta::detail::cpu
