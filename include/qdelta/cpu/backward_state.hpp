// The products of a chunk's backward pass that involve a state. docs/gradients.md derives them.
#pragma once

#include "qdelta/cpu/panel.hpp"

namespace qdelta::detail::cpu {

/// S is the state before the chunk, and G the gradient of the state after it. Both are K × V rows.
/// As in `Chunk`, tokens have pairs of rows; the even ones here are gradients with respect to −x.
template <class S>
class StateProducts {
  using Real = typename S::Real;
  static constexpr Index kPanel = kTileWidth<S>;

 public:
  Rows<Real> flow;        ///< 2C × V: dv_i, and scale · do_i (which the caller sets)
  Real* d_beta;           ///< C
  Rows<Real> d_entering;  ///< 2C × K: of −X̄ and Q̄
  Rows<Real> d_leaving;   ///< C × K: of K̂
  Rows<Real> d_mixing;    ///< 2C × C, for j ≤ i
  Real* d_whole_decay;    ///< K: of Γ_C

  StateProducts(const Chunk<S>& chunk, const Problem& problem, Arena& arena, Prefetcher& ahead)
      : chunk_(chunk),
        stages_(chunk, problem, ahead),
        keys_(problem.shape.key_dim),
        key_width_(round_up(keys_, S::kLanes)),
        values_(problem.shape.value_dim),
        width_(round_up(values_, kPanel)) {
    const Index size = round_up(chunk_size(problem), S::kLanes);
    flow = arena.take_rows<Real>(2 * size, width_);
    d_beta = arena.take<Real>(size);
    d_entering = arena.take_rows<Real>(2 * size, key_width_);
    d_leaving = arena.take_rows<Real>(size, key_width_);
    d_mixing = arena.take_rows<Real>(2 * size, size);
    d_whole_decay = arena.take<Real>(key_width_);
    z_ = arena.take_rows<Real>(size, width_);
    d_z_ = arena.take_rows<Real>(size, width_);
    turned_ = arena.take_rows<Real>(width_, 2 * size);
    product_ = arena.take_rows<Real>(key_width_, 2 * size);
    spare_ = {arena.take<Real>(2 * size * kPanel), kPanel};
  }

  /// V, padded to whole panels.
  [[nodiscard]] Index width() const { return width_; }
  [[nodiscard]] Index prefetch_steps() const { return width_ / kPanel * stages_.steps_per_panel(); }

  /// The forward pass without outputs. `errors` holds V on entry, and U = V − X̄ S − M Z after,
  /// where Z = Diag(β) U.
  void replay(Rows<Real> state, Rows<Real> errors, Rows<Real> next_state) {
    for (Index column = 0; column < width_; column += kPanel) {
      for_each_tile<kTileRows<S>>(chunk_.count, [&]<int kTokens>(Index first, Constant<kTokens>) {
        solve_tile<kTokens>(first, state.from(0, column), errors.from(0, column),
                            z_.from(0, column));
      });
      stages_.advance(state.from(0, column), z_.from(0, column), next_state.from(0, column),
                      spare_);
    }
  }

  /// Sets every public member, and takes G back to the start of the chunk.
  void reverse(Rows<Real> state, Rows<Real> errors, Rows<Real> g) {
    const Index count = chunk_.count;
    for (Index i = 0; i < count; ++i) S::scale(z_[i], chunk_.beta[i], errors[i], width_);
    sum_rows_of_product(state, g);
    Pack<S>::transpose(z_, count, values_, turned_);
    times_transposed(g, count, d_leaving);  // Z Gᵀ

    for (Index column = 0; column < width_; column += kPanel) {
      for_each_tile<kTileRows<S>>(count, [&]<int kTokens>(Index after, Constant<kTokens>) {
        back_substitute_tile<kTokens>(count - after - kTokens, g.from(0, column), column);
      });
      retreat(g.from(0, column), column);
    }
    for (Index i = 0; i < count; ++i) d_beta[i] = S::dot(d_z_[i], errors[i], width_);

    for (Index i = 0; i < count; i += S::kLanes) {  // (dV, dO) Zᵀ
      const Index rows = min_of(S::kLanes, count - i);
      multiply<S>(flow.from(2 * i), turned_, 2 * rows, i + rows, values_, d_mixing.from(2 * i));
    }
    Pack<S>::transpose(flow, 2 * count, values_, turned_);
    times_transposed(state, 2 * count, d_entering);  // (dV, dO) Sᵀ
  }

 private:
  template <int kTokens>
  void solve_tile(Index first, Rows<Real> state, Rows<Real> errors, Rows<Real> z) const {
    const Chunk<S>& c = chunk_;
    const Rows<Real> mixing = c.mixing.alternate(0).from(first);
    Tile<S, kTokens> tile;
    tile.add_product(as_left(c.entering.alternate(0).from(first)), state, c.erases() ? keys_ : 0);
    QDELTA_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      tile.scale_row(i, -c.since_start[first + i]);
      tile.add_row(i, 1, errors[first + i]);
    }
    tile.add_product(as_left(mixing), z, first);
    QDELTA_UNROLL
    for (int j = 0; j < kTokens; ++j) {
      tile.store_row(j, errors[first + j]);
      tile.scale_row(j, c.beta[first + j]);
      tile.store_row(j, z[first + j]);
      QDELTA_UNROLL
      for (int i = j + 1; i < kTokens; ++i) tile.add_row(i, mixing[i][first + j], tile.at[j]);
    }
  }

  /// dz_j = K̂_j G + Σ_{i ≥ j} P_ij do_i − Σ_{i > j} M_ij dv_i, and dv_j = β_j dz_j.
  template <int kTokens>
  void back_substitute_tile(Index first, Rows<Real> g, Index column) const {
    const Chunk<S>& c = chunk_;
    const Index end = first + kTokens;
    const Rows<Real> mixing = c.mixing.from(2 * first, first);
    const Rows<Real> own = flow.from(2 * first, column);
    Tile<S, kTokens> tile;
    tile.add_product(as_left_transposed(c.leaving.from(0, first)), g, keys_);
    QDELTA_UNROLL
    for (int j = 0; j < kTokens; ++j) tile.scale_row(j, c.until_end[first + j]);
    tile.add_product(as_left_transposed(mixing.from(2 * kTokens)), own.from(2 * kTokens),
                     2 * (c.count - end));
    QDELTA_UNROLL
    for (int i = kTokens - 1; i >= 0; --i) {
      QDELTA_UNROLL
      for (int j = 0; j <= i; ++j) tile.add_row(j, mixing[2 * i + 1][j], own[2 * i + 1]);
      tile.store_row(i, d_z_[first + i] + column);
      tile.scale_row(i, c.beta[first + i]);
      tile.store_row(i, own[2 * i]);
      QDELTA_UNROLL
      for (int j = 0; j < i; ++j) tile.add_row(j, mixing[2 * i][j], tile.at[i]);
    }
  }

  /// G = Γ_C G + Q̄ᵀ dO − X̄ᵀ dV
  void retreat(Rows<Real> g, Index column) const {
    for (Index row = 0; row < 2 * chunk_.count; ++row) {
      const Real gamma = chunk_.since_start[row / 2];
      S::scale(spare_[row], row % 2 == 0 ? -gamma : gamma, flow[row] + column, kPanel);
    }
    stages_.decay_and_add(g, as_left_transposed(chunk_.entering), spare_, 2 * chunk_.count, g);
  }

  /// to = (matrix · turned)ᵀ: turning the few rows twice costs less than turning a state once.
  void times_transposed(Rows<Real> matrix, Index rows, Rows<Real> to) const {
    multiply<S>(matrix, turned_, keys_, rows, values_, product_);
    Pack<S>::fill(product_.from(keys_), key_width_ - keys_, rows, 0);
    Pack<S>::transpose(product_, keys_, rows, to);
  }

  /// The row sums of S ⊙ G.
  void sum_rows_of_product(Rows<Real> state, Rows<Real> g) const {
    for (Index first = 0; first < keys_; first += S::kLanes) {
      typename S::Vec sums[S::kLanes];
      for (int i = 0; i < S::kLanes; ++i) {
        sums[i] =
            first + i < keys_ ? S::products(state[first + i], g[first + i], width_) : S::zero();
      }
      S::store(d_whole_decay + first, S::row_sums(sums));
    }
  }

  const Chunk<S>& chunk_;
  PanelStages<S> stages_;
  Index keys_;
  Index key_width_;
  Index values_;
  Index width_;
  Rows<Real> z_;
  Rows<Real> d_z_;
  Rows<Real> turned_;
  Rows<Real> product_;
  Rows<Real> spare_;
};

}  // namespace qdelta::detail::cpu
