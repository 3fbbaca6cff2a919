// Takes a state through a chunk again, for the backward pass.
#pragma once

#include "qdelta/cpu/panel.hpp"

namespace qdelta::detail::cpu {

template <class S>
class Recomputation {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  static constexpr Index kPanel = kTileWidth<S>;

 public:
  Recomputation(const Chunk<S>& chunk, const Problem& problem, Arena& arena, Prefetcher& prefetcher)
      : chunk_(chunk),
        stages_(chunk, problem, prefetcher),
        key_width_(round_up(problem.shape.key_dim, S::kLanes)),
        width_(round_up(problem.shape.value_dim, kPanel)),
        x_(arena.take_rows<Real>(problem.lambda ? chunk_size(problem) : 0, key_width_)),
        z_{arena.take<Real>(chunk_size(problem) * kPanel)},
        spare_{arena.take<Real>(chunk_size(problem) * kPanel)} {}

  /// How often `run` calls the prefetcher.
  [[nodiscard]] Index prefetch_steps() const {
    return width_ / kPanel * stages_.prefetch_steps(chunk_.count);
  }

  /// The forward pass without outputs. `errors` holds V on entry, and U = V − X̄ S − M Z after,
  /// where Z = Diag(β) U.
  void run(const PanelState<S>& state, Rows<Real> errors, const PanelState<S>& next_state) const {
    const Rows<Real> x = form_x();
    for (Index column = 0; column < width_; column += kPanel) {
      for_each_tile<kTileRows<S>>(chunk_.count, [&]<int kTokens>(Index first, Constant<kTokens>) {
        solve_tile<kTokens>(first, x, state.panel(column), errors.from(0, column));
      });
      stages_.update_state(state.panel(column), z_.rows(), next_state.panel(column), spare_,
                           address_of(next_state.panel(column + Panel<S>::kWidth).data));
    }
  }

 private:
  /// The rows of X̄, but for `since_start`.
  [[nodiscard]] Rows<Real> form_x() const {
    const Chunk<S>& c = chunk_;
    if (c.lambda == nullptr) return c.decayed_pairs.alternate(0);
    for (Index i = 0; i < c.count; ++i) {
      const Vec lambda(c.lambda[i]);
      for (Index d = 0; d < key_width_; d += S::kLanes) {
        S::store(x_[i] + d, S::fma(lambda, S::load(c.decayed_pairs[2 * i + 1] + d),
                                   S::load(c.decayed_pairs[2 * i] + d)));
      }
    }
    return x_;
  }

  template <int kTokens>
  void solve_tile(Index first, Rows<Real> x, Panel<S> state, Rows<Real> errors) const {
    const Rows<Real> z = z_.rows();
    const Chunk<S>& c = chunk_;
    const Rows<Real> scores = c.scores.alternate(0).from(first);
    Tile<S, kTokens> tile;
    if (c.erases()) stages_.add_times_state(tile, x.from(first), state);
    QDELTA_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      tile.scale_row(i, -c.since_start[first + i]);
      tile.add_row(i, 1, errors[first + i]);
    }
    tile.add_product(as_left(scores), z, first);
    QDELTA_UNROLL
    for (int j = 0; j < kTokens; ++j) {
      tile.store_row(j, errors[first + j]);
      tile.scale_row(j, c.beta[first + j]);
      tile.store_row(j, z[first + j]);
      QDELTA_UNROLL
      for (int i = j + 1; i < kTokens; ++i) tile.add_row(i, scores[i][first + j], tile.at[j]);
    }
  }

  const Chunk<S>& chunk_;
  PanelStages<S> stages_;
  Index key_width_;
  Index width_;
  Rows<Real> x_;
  Panel<S> z_;
  Panel<S> spare_;
};

}  // namespace qdelta::detail::cpu
