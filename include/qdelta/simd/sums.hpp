// Dot products that are summed in many parts.
#pragma once

#include "qdelta/simd/rows.hpp"
#include "qdelta/simd/vector.hpp"

namespace qdelta::detail {

/// Keeps a whole vector for each sum, so that lanes are added up only once, at the end.
template <class S>
class RunningSums {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  static constexpr int kLanes = S::kLanes;

 public:
  /// Starts `count` sums at zero, in `elements(count)` of memory.
  RunningSums(Real* memory, Index count) : sums_{memory, kLanes}, count_(count) {
    for (Index at = 0; at < elements(count); at += kLanes) S::store(memory + at, S::zero());
  }

  static Index elements(Index count) { return round_up(count, kLanes) * kLanes; }

  QDELTA_CPU_INLINE void add(Index sum, Vec part) const {
    S::store(sums_[sum], S::load(sums_[sum]) + part);
  }

  template <int kVectors>
  QDELTA_CPU_INLINE void add_products(Index sum, const Vec (&a)[kVectors], const Real* b) const {
    Vec total = S::load(sums_[sum]);
    QDELTA_UNROLL
    for (int j = 0; j < kVectors; ++j) total = S::fma(a[j], S::load(b + j * kLanes), total);
    S::store(sums_[sum], total);
  }

  /// Pads with zeros to whole vectors.
  void finish(Real* to) const {
    for (Index first = 0; first < count_; first += kLanes) {
      Vec rows[kLanes];
      QDELTA_UNROLL
      for (int i = 0; i < kLanes; ++i) rows[i] = S::load(sums_[first + i]);
      S::store(to + first, S::row_sums(rows));
    }
  }

 private:
  Rows<Real> sums_;
  Index count_;
};

}  // namespace qdelta::detail
