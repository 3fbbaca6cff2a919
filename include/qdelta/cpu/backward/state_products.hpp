// The products of a chunk's backward pass that involve a state. See docs/design/gradients.md.
#pragma once

#include "qdelta/cpu/panel.hpp"
#include "qdelta/simd/sums.hpp"

namespace qdelta::detail::cpu {

/// S is the state before the chunk, and G the gradient of the state after it.
/// As in `Packing`, tokens have pairs of rows; the even ones here are gradients with respect to −x.
template <class S>
class StateProducts {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  static constexpr Index kPanel = kTileWidth<S>;

 public:
  Rows<Real> d_value_out;      ///< 2C × V: dv_i, and scale · do_i (which the caller sets)
  Real* d_beta;                ///< C
  Rows<Real> d_decayed_pairs;  ///< 2C × K: of −X̄ and Q̄
  Rows<Real> d_decayed_keys;   ///< C × K: of K̂
  Rows<Real> d_scores;         ///< 2C × C, for j ≤ i
  Real* d_whole_decay;         ///< K: of Γ_C

  StateProducts(const Chunk<S>& chunk, const Problem& problem, Arena& arena, Prefetcher& prefetcher)
      : chunk_(chunk),
        stages_(chunk, problem, prefetcher),
        prefetcher_(prefetcher),
        keys_(problem.shape.key_dim),
        key_width_(round_up(keys_, S::kLanes)),
        values_(problem.shape.value_dim),
        width_(round_up(values_, kPanel)) {
    const Index size = round_up(chunk_size(problem), S::kLanes);
    d_value_out = arena.take_rows<Real>(2 * size, width_);
    d_beta = arena.take<Real>(size);
    d_decayed_pairs = arena.take_rows<Real>(2 * size, key_width_);
    d_decayed_keys = arena.take_rows<Real>(size, key_width_);
    d_scores = arena.take_rows<Real>(2 * size, size);
    d_whole_decay = arena.take<Real>(key_width_);
    z_ = arena.take_rows<Real>(size, width_);
    z_transposed_ = arena.take_rows<Real>(width_, size);
    transposed_ = {arena.take<Real>(width_ * kPanel)};
    product_ = {arena.take<Real>(key_width_ * kPanel)};
    spare_ = {arena.take<Real>(2 * size * kPanel)};
    sums_ = arena.take<Real>(RunningSums<S>::elements(max_of(keys_, size)));
  }

  /// V, padded to whole panels.
  [[nodiscard]] Index width() const { return width_; }

  /// How often `reverse` calls the prefetcher.
  [[nodiscard]] Index prefetch_steps() const {
    const Index tiles = ceil_div(2 * chunk_.count, kPanel) * ceil_div(keys_, kTileRows<S>);
    return tiles * (width_ / kPanel);
  }

  /// Sets every public member, and takes G back to the start of the chunk. `earlier` is fetched.
  void reverse(const PanelState<S>& state, Rows<Real> errors, const PanelState<S>& g,
               const PanelState<S>& earlier) {
    find_d_decayed_keys(state, errors, g);
    find_d_values(errors, g, earlier);
    for (Index i = 0; i < chunk_.count; i += S::kLanes) {  // (dV, dO) Zᵀ
      const Index rows = min_of(S::kLanes, chunk_.count - i);
      multiply<S>(d_value_out.from(2 * i), z_transposed_, 2 * rows, i + rows, values_,
                  d_scores.from(2 * i));
    }
    find_d_decayed_pairs(state);
  }

 private:
  /// Z Gᵀ. The row sums of S ⊙ G are taken on the way, while those rows of G are in L1.
  void find_d_decayed_keys(const PanelState<S>& state, Rows<Real> errors,
                           const PanelState<S>& g) const {
    const Index count = chunk_.count;
    for (Index i = 0; i < count; ++i) S::scale(z_[i], chunk_.beta[i], errors[i], width_);
    Pack<S>::transpose(z_, count, width_, z_transposed_);
    const RunningSums<S> row_sums(sums_, keys_);
    for_each_strip<S>(count, [&]<int kVectors>(Index token, Constant<kVectors>) {
      for_each_tile<kStripRows<S, kVectors>>(keys_, [&]<int kRows>(Index d, Constant<kRows>) {
        Tile<S, kRows, kVectors> tile;
        for (Index column = 0; column < width_; column += kPanel) {
          tile.add_product(as_left(g.panel(column).rows(d)), z_transposed_.from(column, token),
                           kPanel);
        }
        tile.store(product_.rows(d));
        if (token == 0) multiply_rows<kRows>(state, g, d, row_sums);
      });
      transpose_product(kVectors, d_decayed_keys.from(token));
    });
    row_sums.finish(d_whole_decay);
  }

  /// dV and dβ, and with them the G before the chunk.
  void find_d_values(Rows<Real> errors, const PanelState<S>& g,
                     const PanelState<S>& earlier) const {
    const Index count = chunk_.count;
    const RunningSums<S> beta_sums(sums_, count);
    for (Index column = 0; column < width_; column += kPanel) {
      for_each_tile<kTileRows<S>>(count, [&]<int kTokens>(Index after, Constant<kTokens>) {
        back_substitute_tile<kTokens>(count - after - kTokens, g.panel(column), errors, column,
                                      beta_sums);
      });
      update_state_gradient(g.panel(column), column, address_of(earlier.panel(column).data));
    }
    beta_sums.finish(d_beta);
  }

  /// (dV, dO) Sᵀ. The prefetcher runs here, last, so that what it brings is still in L2 when used.
  void find_d_decayed_pairs(const PanelState<S>& state) const {
    for_each_strip<S>(2 * chunk_.count, [&]<int kVectors>(Index row, Constant<kVectors>) {
      Pack<S>::transpose(d_value_out.from(row), kVectors * S::kLanes, width_, transposed_.rows());
      for_each_tile<kStripRows<S, kVectors>>(keys_, [&]<int kRows>(Index d, Constant<kRows>) {
        Tile<S, kRows, kVectors> tile;
        for (Index column = 0; column < width_; column += kPanel) {
          prefetcher_.step();
          tile.add_product(as_left(state.panel(column).rows(d)), transposed_.rows(column), kPanel);
        }
        tile.store(product_.rows(d));
      });
      transpose_product(kVectors, d_decayed_pairs.from(row));
    });
  }

  /// dz_j = K̂_j G + Σ_{i ≥ j} P_ij do_i − Σ_{i > j} M_ij dv_i; dv_j = β_j dz_j; dβ_j = dz_j·u_j.
  template <int kTokens>
  void back_substitute_tile(Index first, Panel<S> g, Rows<Real> errors, Index column,
                            const RunningSums<S>& beta_sums) const {
    const Chunk<S>& c = chunk_;
    const Index end = first + kTokens;
    const Rows<Real> scores = c.scores.from(2 * first, first);
    const Rows<Real> own = d_value_out.from(2 * first, column);
    Tile<S, kTokens> tile;
    tile.add_product(as_left(c.decayed_keys.from(first)), g.rows(), keys_);
    QDELTA_UNROLL
    for (int j = 0; j < kTokens; ++j) tile.scale_row(j, c.until_end[first + j]);
    tile.add_product(as_left_transposed(scores.from(2 * kTokens)), own.from(2 * kTokens),
                     2 * (c.count - end));
    QDELTA_UNROLL
    for (int i = kTokens - 1; i >= 0; --i) {
      QDELTA_UNROLL
      for (int j = 0; j <= i; ++j) tile.add_row(j, scores[2 * i + 1][j], own[2 * i + 1]);
      beta_sums.add_products(first + i, tile.at[i], errors[first + i] + column);
      tile.scale_row(i, c.beta[first + i]);
      tile.store_row(i, own[2 * i]);
      QDELTA_UNROLL
      for (int j = 0; j < i; ++j) tile.add_row(j, scores[2 * i][j], tile.at[i]);
    }
  }

  /// G = Γ_C G + Q̄ᵀ dO − X̄ᵀ dV, where X̄ᵀ dV = Ēᵀ dV + Q̄ᵀ Diag(λ) dV.
  void update_state_gradient(Panel<S> g, Index column, Address next) const {
    const Chunk<S>& c = chunk_;
    for (Index i = 0; i < c.count; ++i) {
      const Real gamma = c.since_start[i];
      spare_.set_row(2 * i, c.erases() ? -gamma : 0, d_value_out[2 * i] + column);
      spare_.set_row(2 * i + 1, gamma, d_value_out[2 * i + 1] + column);
      if (c.lambda != nullptr) S::add(spare_[2 * i + 1], c.lambda[i], spare_[2 * i], kPanel);
    }
    stages_.decay_and_add(g, c.decayed_pairs, spare_, 2 * c.count, g, next);
  }

  /// Products with Sᵀ and Gᵀ are formed transposed: transposing a few rows twice costs less than
  /// transposing a state once.
  void transpose_product(Index vectors, Rows<Real> to) const {
    Pack<S>::fill(product_.rows(keys_), key_width_ - keys_, kPanel, 0);
    Pack<S>::transpose(product_.rows(), keys_, vectors * S::kLanes, to);
  }

  template <int kRows>
  QDELTA_CPU_INLINE void multiply_rows(const PanelState<S>& state, const PanelState<S>& g, Index d,
                                       const RunningSums<S>& row_sums) const {
    Tile<S, kRows, 1> sums;
    for (Index column = 0; column < width_; column += kPanel) {
      const Real* a = state.panel(column)[d];
      const Real* b = g.panel(column)[d];
      QDELTA_UNROLL
      for (int at = 0; at < kRows * kPanel; at += S::kLanes) {
        Vec& sum = sums.at[at / kPanel][0];
        sum = S::fma(S::load(a + at), S::load(b + at), sum);
      }
    }
    QDELTA_UNROLL
    for (int i = 0; i < kRows; ++i) row_sums.add(d + i, sums.at[i][0]);
  }

  const Chunk<S>& chunk_;
  PanelStages<S> stages_;
  Prefetcher& prefetcher_;
  Index keys_;
  Index key_width_;
  Index values_;
  Index width_;
  Rows<Real> z_;             ///< C × V
  Rows<Real> z_transposed_;  ///< V × C
  Panel<S> transposed_;      ///< V rows: some rows of `d_value_out`, transposed
  Panel<S> product_;         ///< K rows: a state times transposed rows
  Panel<S> spare_;
  Real* sums_;
};

}  // namespace qdelta::detail::cpu
