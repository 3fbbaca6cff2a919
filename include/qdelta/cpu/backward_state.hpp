// The products of a chunk's backward pass that involve a state. docs/gradients.md derives them.
#pragma once

#include "qdelta/cpu/panel.hpp"

namespace qdelta::detail::cpu {

/// S is the state before the chunk, and G the gradient of the state after it.
/// As in `Packing`, tokens have pairs of rows; the even ones here are gradients with respect to −x.
template <class S>
class StateProducts {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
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
        ahead_(ahead),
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
    spare_ = {arena.take<Real>(2 * size * kPanel)};
    row_products_ = arena.take<Real>(key_width_ * S::kLanes);
  }

  /// V, padded to whole panels.
  [[nodiscard]] Index width() const { return width_; }

  /// How often each pass calls the prefetcher.
  [[nodiscard]] Index replay_steps() const {
    return width_ / kPanel * stages_.prefetch_steps(chunk_.count);
  }
  [[nodiscard]] Index reverse_steps() const { return replay_steps() + 2 * keys_ / kTileRows<S>; }

  /// The forward pass without outputs. Sets `errors` to U = V − X̄ S − M Z, where Z = Diag(β) U.
  void replay(const PanelState<S>& state, Rows<Real> errors, const PanelState<S>& next_state) {
    const Rows<Real> x = spell_out_x();
    for (Index column = 0; column < width_; column += kPanel) {
      const Rows<Real> z = z_.from(0, column);
      for_each_tile<kTileRows<S>>(chunk_.count, [&]<int kTokens>(Index first, Constant<kTokens>) {
        solve_tile<kTokens>(first, x, state.panel(column), errors.from(0, column), z);
      });
      stages_.advance(state.panel(column), z, next_state.panel(column), spare_);
    }
  }

  /// Sets every public member, and takes G back to the start of the chunk. `earlier` is fetched.
  void reverse(const PanelState<S>& state, Rows<Real> errors, const PanelState<S>& g,
               const PanelState<S>& earlier) {
    const Index count = chunk_.count;
    for (Index i = 0; i < count; ++i) S::scale(z_[i], chunk_.beta[i], errors[i], width_);
    Pack<S>::transpose(z_, count, width_, turned_);
    times_transposed(g, count, d_leaving);  // Z Gᵀ

    Pack<S>::fill({row_products_, 0}, 1, key_width_ * S::kLanes, 0);
    for (Index column = 0; column < width_; column += kPanel) {
      for_each_tile<kTileRows<S>>(count, [&]<int kTokens>(Index after, Constant<kTokens>) {
        back_substitute_tile<kTokens>(count - after - kTokens, g.panel(column), column);
      });
      add_row_products(state.panel(column), g.panel(column));
      retreat(g.panel(column), column, address_of(earlier.panel(column).data));
    }
    sum_row_products();
    for (Index i = 0; i < count; ++i) d_beta[i] = S::dot(d_z_[i], errors[i], width_);

    for (Index i = 0; i < count; i += S::kLanes) {  // (dV, dO) Zᵀ
      const Index rows = min_of(S::kLanes, count - i);
      multiply<S>(flow.from(2 * i), turned_, 2 * rows, i + rows, values_, d_mixing.from(2 * i));
    }
    Pack<S>::transpose(flow, 2 * count, width_, turned_);
    times_transposed(state, 2 * count, d_entering);  // (dV, dO) Sᵀ
  }

 private:
  /// The rows of X̄, but for `since_start`. Q-Delta's borrow memory that only `reverse` needs.
  [[nodiscard]] Rows<Real> spell_out_x() const {
    const Chunk<S>& c = chunk_;
    if (c.lambda == nullptr) return c.entering.alternate(0);
    for (Index i = 0; i < c.count; ++i) {
      const Vec lambda(c.lambda[i]);
      for (Index d = 0; d < key_width_; d += S::kLanes) {
        S::store(d_leaving[i] + d, S::fma(lambda, S::load(c.entering[2 * i + 1] + d),
                                          S::load(c.entering[2 * i] + d)));
      }
    }
    return d_leaving;
  }

  template <int kTokens>
  void solve_tile(Index first, Rows<Real> x, Panel<S> state, Rows<Real> errors,
                  Rows<Real> z) const {
    const Chunk<S>& c = chunk_;
    const Rows<Real> mixing = c.mixing.alternate(0).from(first);
    Tile<S, kTokens> tile;
    if (c.erases()) stages_.add_times_state(tile, x.from(first), state);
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
  void back_substitute_tile(Index first, Panel<S> g, Index column) const {
    const Chunk<S>& c = chunk_;
    const Index end = first + kTokens;
    const Rows<Real> mixing = c.mixing.from(2 * first, first);
    const Rows<Real> own = flow.from(2 * first, column);
    Tile<S, kTokens> tile;
    stages_.add_times_state(tile, c.leaving.from(first), g);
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

  /// G = Γ_C G + Q̄ᵀ dO − X̄ᵀ dV, where X̄ᵀ dV = Ēᵀ dV + Q̄ᵀ Diag(λ) dV.
  void retreat(Panel<S> g, Index column, Address next) const {
    const Chunk<S>& c = chunk_;
    for (Index i = 0; i < c.count; ++i) {
      const Real gamma = c.since_start[i];
      spare_.set_row(2 * i, c.erases() ? -gamma : 0, flow[2 * i] + column);
      spare_.set_row(2 * i + 1, gamma, flow[2 * i + 1] + column);
      if (c.lambda != nullptr) S::add(spare_[2 * i + 1], c.lambda[i], spare_[2 * i], kPanel);
    }
    stages_.decay_and_add(g, c.entering, spare_, 2 * c.count, g, next);
  }

  /// to = (state · turned)ᵀ: turning the few rows twice costs less than turning a state once.
  void times_transposed(const PanelState<S>& state, Index rows, Rows<Real> to) const {
    for_each_strip<S>(rows, [&]<int kVectors>(Index row, Constant<kVectors>) {
      for_each_tile<kStripRows<S, kVectors>>(keys_, [&]<int kRows>(Index d, Constant<kRows>) {
        ahead_.step();
        Tile<S, kRows, kVectors> tile;
        for (Index column = 0; column < width_; column += kPanel) {
          tile.add_product(as_left(state.panel(column).rows(d)), turned_.from(column, row), kPanel);
        }
        tile.store(product_.from(d, row));
      });
    });
    Pack<S>::fill(product_.from(keys_), key_width_ - keys_, rows, 0);
    Pack<S>::transpose(product_, keys_, rows, to);
  }

  /// A panel's share of the row sums of S ⊙ G, kept as one vector for each row.
  void add_row_products(Panel<S> state, Panel<S> g) const {
    const Rows<Real> sums{row_products_, S::kLanes};
    for (Index d = 0, keys = keys_; d < keys; ++d) {
      Vec sum = S::load(sums[d]);
      QDELTA_UNROLL
      for (Index at = 0; at < kPanel; at += S::kLanes) {
        sum = S::fma(S::load(state[d] + at), S::load(g[d] + at), sum);
      }
      S::store(sums[d], sum);
    }
  }

  void sum_row_products() const {
    for (Index first = 0; first < keys_; first += S::kLanes) {
      Vec sums[S::kLanes];
      QDELTA_UNROLL
      for (int i = 0; i < S::kLanes; ++i)
        sums[i] = S::load(row_products_ + (first + i) * S::kLanes);
      S::store(d_whole_decay + first, S::row_sums(sums));
    }
  }

  const Chunk<S>& chunk_;
  PanelStages<S> stages_;
  Prefetcher& ahead_;
  Index keys_;
  Index key_width_;
  Index values_;
  Index width_;
  Rows<Real> z_;
  Rows<Real> d_z_;
  Rows<Real> turned_;
  Rows<Real> product_;
  Panel<S> spare_;
  Real* row_products_;
};

}  // namespace qdelta::detail::cpu
