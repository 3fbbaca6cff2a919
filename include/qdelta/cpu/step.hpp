// One token's step on one state, in either orientation.
#pragma once

#include "qdelta/cpu/decay.hpp"
#include "qdelta/cpu/prefetch.hpp"
#include "qdelta/simd/state_vectors.hpp"
#include "qdelta/simd/tile.hpp"

namespace qdelta::detail::cpu {

/// A token's vectors, padded with zeros to whole vectors. A step may overwrite them.
template <class Real>
struct Token {
  Real* q;
  Real* k;
  Real* v;
  Real* decayed_x;  ///< α ⊙ x, so that S'ᵀx = Sᵀ(α ⊙ x); null for x = 0
  Real* decayed_q;  ///< α ⊙ q
  Real k_dot_q;
  Real beta;
  Real scale;
  Real* out;
};

/// A step reads the state twice, the second time from cache. Meanwhile it fetches the state that
/// comes next, so that memory is never idle. `from` and `to` may be the same, and with a null `to`
/// the step gives only the output.
template <class S, class Stored = typename S::Real>
class Step {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  using State = StateVectors<S, Stored>;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kGroup = State::kVectors;

 public:
  QDELTA_CPU_INLINE Step(const Token<Real>& token, const StateDecay<S>& decay, Index keys,
                         Index columns, StateFetcher next)
      : token_(token), decay_(decay), keys_(keys), columns_(columns), next_(next) {}

  /// For a state stored as K rows.
  QDELTA_CPU_INLINE void key_major(Rows<const Stored> from, Rows<Stored> to) {
    if constexpr (kGroup > 1) {
      rewrite<false>(token_.k);
      rewrite<false>(decay_.whole);
    }
    constexpr int kWidest = S::kRegisters / 4 / kGroup;
    for_each_tile<kWidest>(columns_ / (kGroup * kLanes),
                           [&]<int kGroups>(Index first, Constant<kGroups>) QDELTA_INLINE_LAMBDA {
                             step_columns<kGroups * kGroup>(from, to, first * kGroup * kLanes);
                           });
  }

  /// For a state stored as V rows, which it takes in bands of kLanes.
  QDELTA_CPU_INLINE void value_major(Rows<const Stored> from, Rows<Stored> to) {
    if constexpr (kGroup > 1) {
      rewrite<true>(token_.k);
      rewrite<true>(decay_.whole);
      rewrite<true>(token_.decayed_q);
      if (token_.decayed_x != nullptr) rewrite<true>(token_.decayed_x);
    }
    // The reads run one band ahead, so that the writes do not wait for their sums.
    for (Index band = 0; band <= columns_; band += kLanes) {
      if (band < columns_) read_band(from.from(band), band);
      for (Index row = max_of(band - kLanes, 0); row < band && to.data != nullptr; row += kRows) {
        with_decay([&](auto is_split) QDELTA_INLINE_LAMBDA {
          write_half_band(is_split, from.from(row), to.from(row), token_.v + row);
        });
      }
    }
  }

 private:
  /// Half a band, whose two sums for each row fill one vector.
  static constexpr int kRows = kLanes / 2;

  /// Each of the two passes fetches half as much as it covers.
  template <int kVectors>
  QDELTA_CPU_INLINE void fetch_ahead() {
    next_.step<kVectors * kLanes * Index{sizeof(Stored)} / 2>();
  }

  /// Makes a vector over the keys an operand for `State`, and puts it in lane order if kReorder.
  template <bool kReorder>
  QDELTA_CPU_INLINE void rewrite(Real* values) const {
    constexpr int kVectors = kReorder ? kGroup : 1;
    for (Index d = 0; d < keys_; d += kVectors * kLanes) {
      Vec group[kVectors];
      for (int j = 0; j < kVectors; ++j) group[j] = S::load(values + d + j * kLanes);
      if constexpr (kReorder) State::to_lane_order(group);
      for (int j = 0; j < kVectors; ++j) {
        S::store(values + d + j * kLanes, State::as_operand(group[j]));
      }
    }
  }

  /// Calls `visit(is_split)` with a constant. Rounding to 16 bits hides what splitting would keep.
  template <class Visit>
  QDELTA_CPU_INLINE void with_decay(const Visit& visit) const {
    if constexpr (std::is_same_v<Stored, float>) {
      if (decay_.is_split) return visit(std::true_type{});
    }
    visit(std::false_type{});
  }

  /// What a step does to some keys: s becomes α s + k z.
  template <bool kSplit>
  struct Update {
    Vec factor;
    Vec excess;
    Vec k;

    QDELTA_CPU_INLINE Vec operator()(Vec s, Vec z) const {
      return S::fma(factor, s, kSplit ? S::fma(excess, s, k * z) : k * z);
    }
  };

  /// For key d in every lane, or for the keys from d on.
  template <bool kSplit, bool kBroadcast>
  [[nodiscard]] QDELTA_CPU_INLINE Update<kSplit> update_at(Index d) const {
    const auto get = [d](const Real* values) QDELTA_INLINE_LAMBDA {
      return kBroadcast ? Vec(values[d]) : S::load(values + d);
    };
    if constexpr (kSplit) return {get(decay_.factor), get(decay_.excess), get(token_.k)};
    return {get(decay_.whole), S::zero(), get(token_.k)};
  }

  /// Returns z = β (v − S'ᵀx), and writes o = scale · (S'ᵀq + (k·q) z).
  [[nodiscard]] QDELTA_CPU_INLINE Vec correct_and_output(Vec x_read, Vec q_read,
                                                         Index column) const {
    const Vec z = Vec(token_.beta) * (S::load(token_.v + column) - x_read);
    S::store(token_.out + column, Vec(token_.scale) * S::fma(Vec(token_.k_dot_q), z, q_read));
    return State::as_operand(z);
  }

  /// S'ᵀx and S'ᵀq in one read, which leaves each pass two operations for each entry. Each load is
  /// used at once, because a whole row would not fit in the registers beside the sums.
  template <bool kErases, int kVectors>
  QDELTA_CPU_INLINE void read_columns(Rows<const Stored> from, Tile<S, 2, kVectors>& reads) {
    for (Index d = 0; d < keys_; ++d) {
      fetch_ahead<kVectors>();
      const Vec x = kErases ? Vec(token_.decayed_x[d]) : S::zero();
      const Vec q(token_.decayed_q[d]);
      QDELTA_UNROLL
      for (int j = 0; j < kVectors; j += kGroup) {
        Vec group[kGroup];
        State::load(from[d] + j * kLanes, group);
        QDELTA_UNROLL
        for (int i = 0; i < kGroup; ++i) {
          const Vec s = S::in_register(group[i]);
          if constexpr (kErases) reads.at[0][j + i] = S::fma(x, s, reads.at[0][j + i]);
          reads.at[1][j + i] = S::fma(q, s, reads.at[1][j + i]);
        }
      }
    }
  }

  template <int kVectors>
  QDELTA_CPU_INLINE void step_columns(Rows<const Stored> from, Rows<Stored> to, Index column) {
    Tile<S, 2, kVectors> reads;
    if (token_.decayed_x != nullptr) {
      read_columns<true>(from.from(0, column), reads);
    } else {
      read_columns<false>(from.from(0, column), reads);
    }
    Vec z[kVectors];
    QDELTA_UNROLL
    for (int j = 0; j < kVectors; j += kGroup) {
      State::to_memory_order(reads.at[0] + j);
      State::to_memory_order(reads.at[1] + j);
      QDELTA_UNROLL
      for (int i = j; i < j + kGroup; ++i) {
        z[i] = correct_and_output(reads.at[0][i], reads.at[1][i], column + i * kLanes);
      }
      State::to_lane_order(z + j);
    }
    if (to.data == nullptr) return;
    with_decay([&](auto is_split) QDELTA_INLINE_LAMBDA {
      write_columns(is_split, from.from(0, column), to.from(0, column), z);
    });
  }

  /// S = Diag(α) S + k zᵀ, from the last row up, because those are still in L1.
  template <bool kSplit, int kVectors>
  QDELTA_CPU_INLINE void write_columns(std::bool_constant<kSplit>, Rows<const Stored> from,
                                       Rows<Stored> to, const Vec (&z)[kVectors]) {
    for (Index d = keys_ - 1; d >= 0; --d) {
      fetch_ahead<kVectors>();
      const auto update = update_at<kSplit, true>(d);
      QDELTA_UNROLL
      for (int j = 0; j < kVectors; j += kGroup) {
        Vec group[kGroup];
        State::load(from[d] + j * kLanes, group);
        QDELTA_UNROLL
        for (int i = 0; i < kGroup; ++i) group[i] = update(group[i], z[j + i]);
        State::store(to[d] + j * kLanes, group);
      }
    }
  }

  /// Leaves z in place of v.
  QDELTA_CPU_INLINE void read_band(Rows<const Stored> from, Index column) {
    const bool erases = token_.decayed_x != nullptr;
    Vec first = erases ? read_half_band<true>(from) : read_half_band<false>(from);
    Vec second =
        erases ? read_half_band<true>(from.from(kRows)) : read_half_band<false>(from.from(kRows));
    S::template exchange<kLanes / 2>(first, second);
    S::store(token_.v + column, correct_and_output(first, second, column));
  }

  /// S'ᵀx in the lower lanes, and S'ᵀq in the upper.
  template <bool kErases>
  QDELTA_CPU_INLINE Vec read_half_band(Rows<const Stored> from) {
    Vec sums[kLanes];
    QDELTA_UNROLL
    for (int i = 0; i < kLanes; ++i) sums[i] = S::zero();
    for (Index d = 0; d < keys_; d += kGroup * kLanes) {
      fetch_ahead<kRows * kGroup>();
      QDELTA_UNROLL
      for (int i = 0; i < kRows; ++i) {
        Vec group[kGroup];
        State::load(from[i] + d, group);
        QDELTA_UNROLL
        for (int j = 0; j < kGroup; ++j) {
          const Index at = d + j * kLanes;
          const Vec s = S::in_register(group[j]);
          sums[kRows + i] = S::fma(S::load(token_.decayed_q + at), s, sums[kRows + i]);
          if constexpr (kErases) sums[i] = S::fma(S::load(token_.decayed_x + at), s, sums[i]);
        }
      }
    }
    return S::row_sums(sums);
  }

  template <bool kSplit>
  QDELTA_CPU_INLINE void write_half_band(std::bool_constant<kSplit>, Rows<const Stored> from,
                                         Rows<Stored> to, const Real* corrections) {
    Vec z[kRows];
    QDELTA_UNROLL
    for (int i = 0; i < kRows; ++i) z[i] = Vec(corrections[i]);
    for (Index d = 0; d < keys_; d += kGroup * kLanes) {
      fetch_ahead<kRows * kGroup>();
      Update<kSplit> updates[kGroup];
      QDELTA_UNROLL
      for (int j = 0; j < kGroup; ++j) updates[j] = update_at<kSplit, false>(d + j * kLanes);
      QDELTA_UNROLL
      for (int i = 0; i < kRows; ++i) {
        Vec group[kGroup];
        State::load(from[i] + d, group);
        QDELTA_UNROLL
        for (int j = 0; j < kGroup; ++j) group[j] = updates[j](group[j], z[i]);
        State::store(to[i] + d, group);
      }
    }
  }

  Token<Real> token_;
  StateDecay<S> decay_;
  Index keys_;
  Index columns_;
  StateFetcher next_;
};

}  // namespace qdelta::detail::cpu
