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
  Real* v;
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
  /// `next` is the address of as many contiguous bytes as this state has.
  Step(const Token<Real>& token, Index keys, Index columns, std::intptr_t next)
      : token_(token), keys_(keys), columns_(columns), next_(next) {}

  /// For a state stored as K rows. `from` and `to` may be the same.
  void key_major(Rows<const Real> from, Rows<Real> to) {
    constexpr int kWidest = S::kRegisters / 4;
    for_each_tile<kWidest>(columns_ / kLanes, [&]<int kVectors>(Index first, Constant<kVectors>) {
      const Index column = first * kLanes;
      step_columns<kVectors>(from.from(0, column), to.from(0, column), column);
    });
  }

  /// For a state stored as V rows.
  void value_major(Rows<const Real> from, Rows<Real> to) {
    for (Index column = 0; column < columns_; column += kLanes) {
      step_rows(from.from(column), to.from(column), column);
    }
  }

 private:
  /// Called once in each of the two passes for every kVectors of the state.
  template <int kVectors>
  static QDELTA_INLINE void fetch_ahead(std::intptr_t& next) {
    constexpr Index kBytes = kVectors * Index{sizeof(Vec)} / 2;
    QDELTA_UNROLL
    for (Index at = 0; at < kBytes; at += Arena::kLine) Prefetcher::fetch(next + at);
    next += kBytes;
  }

  template <int kVectors>
  void step_columns(Rows<const Real> from, Rows<Real> to, Index column) {
    const Token<Real> token = token_;
    const Index keys = keys_;
    std::intptr_t next = next_;
    // S'ᵀx and S'ᵀq in one read, which leaves each pass two operations for each entry.
    Tile<S, 2, kVectors> reads;
    for (Index d = 0; d < keys; ++d) {
      fetch_ahead<kVectors>(next);
      Vec row[kVectors];
      QDELTA_UNROLL
      for (int j = 0; j < kVectors; ++j) row[j] = S::load(from[d] + j * kLanes);
      if (token.decayed_x != nullptr) reads.add_row(0, token.decayed_x[d], row);
      reads.add_row(1, token.decayed_q[d], row);
    }
    // z = β (v − S'ᵀx), and o = scale · (S'ᵀq + (k·q) z)
    Vec z[kVectors];
    QDELTA_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      z[j] = Vec(token.beta) * (S::load(token.v + column + j * kLanes) - reads.at[0][j]);
    }
    reads.add_row(1, token.k_dot_q, z);
    reads.scale_row(1, token.scale);
    reads.store_row(1, token.out + column);
    // S = Diag(α) S + k zᵀ, from the last row up, because those are still in L1.
    for (Index d = keys - 1; d >= 0; --d) {
      fetch_ahead<kVectors>(next);
      const Vec alpha(token.alpha[d]);
      const Vec k(token.k[d]);
      QDELTA_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        S::store(to[d] + j * kLanes, S::fma(alpha, S::load(from[d] + j * kLanes), k * z[j]));
      }
    }
    next_ = next;
  }

  /// For kLanes columns that lie in memory as rows, so that their sums fill one vector. Registers
  /// hold one set of sums, so q reads the new state.
  void step_rows(Rows<const Real> from, Rows<Real> to, Index column) {
    const Token<Real> token = token_;
    const Index keys = keys_;
    std::intptr_t next = next_;
    Vec sums[kLanes];
    QDELTA_UNROLL
    for (int i = 0; i < kLanes; ++i) sums[i] = S::zero();
    for (Index d = 0; token.decayed_x != nullptr && d < keys; d += kLanes) {
      fetch_ahead<kLanes>(next);
      const Vec x = S::load(token.decayed_x + d);
      QDELTA_UNROLL
      for (int i = 0; i < kLanes; ++i) sums[i] = S::fma(x, S::load(from[i] + d), sums[i]);
    }
    Real z[kLanes];
    S::store(z, Vec(token.beta) * (S::load(token.v + column) - S::row_sums(sums)));

    QDELTA_UNROLL
    for (int i = 0; i < kLanes; ++i) sums[i] = S::zero();
    for (Index d = 0; d < keys; d += kLanes) {
      fetch_ahead<kLanes>(next);
      if (token.decayed_x == nullptr) fetch_ahead<kLanes>(next);
      const Vec alpha = S::load(token.alpha + d);
      const Vec k = S::load(token.k + d);
      const Vec q = S::load(token.q + d);
      QDELTA_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const Vec entry = S::fma(alpha, S::load(from[i] + d), k * Vec(z[i]));
        S::store(to[i] + d, entry);
        sums[i] = S::fma(q, entry, sums[i]);
      }
    }
    S::store(token.out + column, Vec(token.scale) * S::row_sums(sums));
    next_ = next;
  }

  const Token<Real>& token_;
  Index keys_;
  Index columns_;
  std::intptr_t next_;
};

}  // namespace qdelta::detail::cpu
