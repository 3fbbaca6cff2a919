// One token's step on one state, in either orientation.
#pragma once

#include "qdelta/cpu/prefetch.hpp"
#include "qdelta/simd/tile.hpp"

namespace qdelta::detail::cpu {

/// A token's vectors, padded with zeros to whole vectors.
template <class Real>
struct Token {
  Real* q;
  Real* k;
  Real* v;  ///< a step may overwrite it
  Real* alpha;
  Real* decayed_x;  ///< α ⊙ x, so that S'ᵀx = Sᵀ(α ⊙ x); null for x = 0
  Real* decayed_q;  ///< α ⊙ q
  Real k_dot_q;
  Real beta;
  Real scale;
  Real* out;
};

/// A step reads the state twice, the second time from cache. Meanwhile it fetches the state that
/// comes next, so that memory is never idle.
template <class S>
class Step {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  static constexpr int kLanes = S::kLanes;

 public:
  QDELTA_INLINE Step(const Token<Real>& token, Index keys, Index columns, StateFetcher next)
      : token_(token), keys_(keys), columns_(columns), next_(next) {}

  /// For a state stored as K rows. `from` and `to` may be the same.
  QDELTA_INLINE void key_major(Rows<const Real> from, Rows<Real> to) {
    constexpr int kWidest = S::kRegisters / 4;
    for_each_tile<kWidest>(
        columns_ / kLanes, [&]<int kVectors>(Index first, Constant<kVectors>) QDELTA_INLINE_LAMBDA {
          const Index column = first * kLanes;
          step_columns<kVectors>(from.from(0, column), to.from(0, column), column);
        });
  }

  /// For a state stored as V rows, which it takes in bands of kLanes.
  QDELTA_INLINE void value_major(Rows<const Real> from, Rows<Real> to) {
    // The reads run one band ahead, so that the writes do not wait for their sums.
    for (Index band = 0; band <= columns_; band += kLanes) {
      if (band < columns_) read_band(from.from(band), band);
      for (Index row = max_of(band - kLanes, 0); row < band; row += kRows) {
        write_half_band(from.from(row), to.from(row), token_.v + row);
      }
    }
  }

 private:
  /// Half a band, whose two sums for each row fill one vector.
  static constexpr int kRows = kLanes / 2;

  /// Each of the two passes fetches half as much as it covers.
  template <int kVectors>
  QDELTA_INLINE void fetch_ahead() {
    next_.step<kVectors * Index{sizeof(Vec)} / 2>();
  }

  /// Returns z = β (v − S'ᵀx), and writes o = scale · (S'ᵀq + (k·q) z).
  [[nodiscard]] QDELTA_INLINE Vec correct_and_output(Vec x_read, Vec q_read, Index column) const {
    const Vec z = Vec(token_.beta) * (S::load(token_.v + column) - x_read);
    S::store(token_.out + column, Vec(token_.scale) * S::fma(Vec(token_.k_dot_q), z, q_read));
    return z;
  }

  template <int kVectors>
  QDELTA_INLINE void step_columns(Rows<const Real> from, Rows<Real> to, Index column) {
    // S'ᵀx and S'ᵀq in one read, which leaves each pass two operations for each entry.
    Tile<S, 2, kVectors> reads;
    for (Index d = 0; d < keys_; ++d) {
      fetch_ahead<kVectors>();
      Vec row[kVectors];
      QDELTA_UNROLL
      for (int j = 0; j < kVectors; ++j) row[j] = S::load(from[d] + j * kLanes);
      if (token_.decayed_x != nullptr) reads.add_row(0, token_.decayed_x[d], row);
      reads.add_row(1, token_.decayed_q[d], row);
    }
    Vec z[kVectors];
    QDELTA_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      z[j] = correct_and_output(reads.at[0][j], reads.at[1][j], column + j * kLanes);
    }
    // S = Diag(α) S + k zᵀ, from the last row up, because those are still in L1.
    for (Index d = keys_ - 1; d >= 0; --d) {
      fetch_ahead<kVectors>();
      const Vec alpha(token_.alpha[d]);
      const Vec k(token_.k[d]);
      QDELTA_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        S::store(to[d] + j * kLanes, S::fma(alpha, S::load(from[d] + j * kLanes), k * z[j]));
      }
    }
  }

  /// Leaves z in place of v.
  QDELTA_INLINE void read_band(Rows<const Real> from, Index column) {
    Vec first = read_half_band(from);
    Vec second = read_half_band(from.from(kLanes / 2));
    S::template exchange<kLanes / 2>(first, second);
    S::store(token_.v + column, correct_and_output(first, second, column));
  }

  /// S'ᵀx in the lower lanes, and S'ᵀq in the upper.
  QDELTA_INLINE Vec read_half_band(Rows<const Real> from) {
    Vec sums[kLanes];
    QDELTA_UNROLL
    for (int i = 0; i < kLanes; ++i) sums[i] = S::zero();
    for (Index d = 0; d < keys_; d += kLanes) {
      fetch_ahead<kRows>();
      Vec rows[kRows];
      const Vec q = S::load(token_.decayed_q + d);
      QDELTA_UNROLL
      for (int i = 0; i < kRows; ++i) {
        rows[i] = S::load(from[i] + d);
        sums[kRows + i] = S::fma(q, rows[i], sums[kRows + i]);
      }
      if (token_.decayed_x == nullptr) continue;
      const Vec x = S::load(token_.decayed_x + d);
      QDELTA_UNROLL
      for (int i = 0; i < kRows; ++i) sums[i] = S::fma(x, rows[i], sums[i]);
    }
    return S::row_sums(sums);
  }

  QDELTA_INLINE void write_half_band(Rows<const Real> from, Rows<Real> to,
                                     const Real* corrections) {
    Vec z[kRows];
    QDELTA_UNROLL
    for (int i = 0; i < kRows; ++i) z[i] = Vec(corrections[i]);
    for (Index d = 0; d < keys_; d += kLanes) {
      fetch_ahead<kRows>();
      const Vec alpha = S::load(token_.alpha + d);
      const Vec k = S::load(token_.k + d);
      QDELTA_UNROLL
      for (int i = 0; i < kRows; ++i) {
        S::store(to[i] + d, S::fma(alpha, S::load(from[i] + d), k * z[i]));
      }
    }
  }

  Token<Real> token_;
  Index keys_;
  Index columns_;
  StateFetcher next_;
};

}  // namespace qdelta::detail::cpu
