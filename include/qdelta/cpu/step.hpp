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
    // z = β (v − S'ᵀx)
    Tile<S, 1, kVectors> z;
    for (Index d = 0; token.decayed_x != nullptr && d < keys; ++d) {
      fetch_ahead<kVectors>(next);
      z.add_row(0, token.decayed_x[d], from[d]);
    }
    QDELTA_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      z.at[0][j] = Vec(token.beta) * (S::load(token.v + column + j * kLanes) - z.at[0][j]);
    }
    // S = Diag(α) S + k zᵀ, and o = scale · Sᵀq
    Tile<S, 1, kVectors> out;
    for (Index d = 0; d < keys; ++d) {
      fetch_ahead<kVectors>(next);
      if (token.decayed_x == nullptr) fetch_ahead<kVectors>(next);
      const Vec alpha(token.alpha[d]);
      const Vec k(token.k[d]);
      const Vec q(token.q[d]);
      QDELTA_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const Vec entry = S::fma(alpha, S::load(from[d] + j * kLanes), k * z.at[0][j]);
        S::store(to[d] + j * kLanes, entry);
        out.at[0][j] = S::fma(q, entry, out.at[0][j]);
      }
    }
    out.scale_row(0, token.scale);
    out.store_row(0, token.out + column);
    next_ = next;
  }

  /// The same for kLanes columns that lie in memory as rows, so that their sums fill one vector.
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
