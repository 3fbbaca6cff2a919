// The decay of a whole state, over a token or a chunk.
#pragma once

#include <cmath>
#include <type_traits>

#include "qdelta/cpu/task.hpp"
#include "qdelta/simd/pack.hpp"

namespace qdelta::detail::cpu {

/// A decay near 1 loses its digits in f32, the same way each time, so the state would drift. Such a
/// decay is split into 1 and its difference from 1, and applied as S + (difference · S + update).
template <class S>
class StateDecay {
  using Real = typename S::Real;
  using Vec = typename S::Vec;

 public:
  // Each has an entry for each key.
  Real* whole;
  Real* factor;  ///< whole = factor + excess. These two are set only if `is_split`
  Real* excess;
  bool is_split = false;

  StateDecay(Index key_width, Arena& arena)
      : whole(arena.take<Real>(key_width)),
        factor(arena.take<Real>(key_width)),
        excess(arena.take<Real>(key_width)),
        width_(key_width) {}

  void set_for_all_keys(double log_decay) {
    const double decay = std::exp(log_decay);
    Pack<S>::fill({whole, 0}, 1, width_, Real(decay));
    is_split = kSplits && log_decay > kSlowLogDecay && log_decay < 0;
    if (!is_split) return;
    Pack<S>::fill({factor, 0}, 1, width_, 1);
    Pack<S>::fill({excess, 0}, 1, width_, Real(decay - 1));
  }

  /// From the logarithms, which the caller has put in `whole`.
  void exponentiate() {
    const Vec one(Real(1));
    is_split = false;
    for (Index d = 0; d < width_; d += S::kLanes) {
      const Vec g = S::load(whole + d);
      const Vec decay = S::exp(g);
      S::store(whole + d, decay);
      if constexpr (kSplits) {
        const auto slow = (g > Vec(Real(kSlowLogDecay))) & (g < S::zero());
        // eᵍ − 1 = g + g²/2 + g³/6 + g⁴/24, to within 1e-8 of itself
        const Vec tail = S::fma(S::fma(g, Vec(1.0F / 24), Vec(1.0F / 6)), g, Vec(0.5F));
        S::store(factor + d, lanewise::select(slow, one, decay));
        S::store(excess + d, lanewise::select(slow, S::fma(g * g, tail, g), S::zero()));
        is_split = is_split || lanewise::any(slow);
      }
    }
  }

 private:
  static constexpr bool kSplits = std::is_same_v<Real, float>;

  Index width_;
};

}  // namespace qdelta::detail::cpu
