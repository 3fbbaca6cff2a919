// The steps of the state scan in f32 or f64, with the equations of precise_factors.cuh. A warp
// holds 16 columns and 32 keys of the state, transposed. The warps that have the same columns add
// up what they read from it through shared memory.
#pragma once

#include "qdelta/cuda/chunk/precise_factors.cuh"

namespace qdelta::detail::gpu {

/// Sixteen columns of a chunk's tokens, transposed, in two halves of eight tokens.
template <class Real>
using Halves = Patch<Real>[2];

template <class Real>
class PreciseStateFragment {
 public:
  /// What one warp gives the others.
  struct Shared {
    Patch<Real> patches[4][kWarp];
  };

  /// It is number `rank` of the `warps` that meet at `barrier`. Each of them has one of `shared`.
  QDELTA_DEVICE PreciseStateFragment(Shared* shared, int rank, int warps, int barrier)
      : shared_(shared), rank_(rank), warps_(warps), barrier_(barrier) {}

  /// Whether this warp is the one that brings a half's input, and takes its result.
  [[nodiscard]] QDELTA_DEVICE bool owns(int half) const { return rank_ == owner(half); }

  [[nodiscard]] QDELTA_DEVICE int first_key() const { return key(0); }

  /// Calls `visit(element, key, column)`, which are counted from those of the lane's first element.
  template <class Visit>
  QDELTA_DEVICE void for_each_element(Visit visit) {
#pragma unroll
    for (int e = 0; e < 4 * kPatches; ++e) {
      visit(state_[e / 4][e % 4], e / 4 * 8 + e % 2, (e & 2) * 4);
    }
  }

  /// Takes V, which is zero in the halves of other warps, to O. A replay takes it to U.
  template <bool kReplay>
  QDELTA_DEVICE void forward(const PreciseFactors<Real>& in, Halves<Real>& values) {
    Halves<Real> out = {}, u = {};
    read(values, in.negated_x());
    if (!kReplay) read(out, in.q());
    share(values, out);
    const Halves<Real> residuals = {total(0), total(1)};
    add_triangle<false>(u, residuals, in.t());
    Patch<Real> added[kPatches] = {};
    write(added, u, in.w());
    update(in, added);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!owns(half)) continue;
      values[half] = kReplay ? u[half] : total(2 + half);
      if (!kReplay) add_triangle<false>(values[half], half, u, in.p());
    }
  }

  /// On the gradient G of the state. It takes dO to dV:
  ///
  ///     dV = Tᵀ (Ŵ G + Pᵀ dO)        G ← Γ_C G + Q̄ᵀ dO − X̄ᵀ dV
  QDELTA_DEVICE void reverse(const PreciseFactors<Real>& in, Halves<Real>& values) {
    Halves<Real> own = {};
    read(own, in.w());
    share(own, values);
    const Halves<Real> d_out = {shared(owner(0), 2), shared(owner(1), 3)};
    Halves<Real> d_u = {total(0), total(1)};
    add_triangle<true>(d_u, d_out, in.p());
    values[0] = values[1] = {};
    add_triangle<true>(values, d_u, in.t());
    Patch<Real> added[kPatches] = {};
    write(added, d_out, in.q());
    write(added, values, in.negated_x());
    update(in, added);
  }

 private:
  static constexpr int kPatches = kPreciseKeys / 8;

  [[nodiscard]] QDELTA_DEVICE int owner(int half) const { return warps_ > 1 ? half : 0; }
  [[nodiscard]] QDELTA_DEVICE int key(int patch) const { return kPreciseKeys * rank_ + 8 * patch; }
  [[nodiscard]] QDELTA_DEVICE Patch<Real>& shared(int rank, int patch) const {
    return shared_[rank].patches[patch][lane_id()];
  }

  QDELTA_DEVICE void share(const Halves<Real>& first, const Halves<Real>& second) const {
    ptx::named_barrier_sync(barrier_, warps_ * kWarp);  // all have read the last chunk's
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shared(rank_, half) = first[half];
      shared(rank_, 2 + half) = second[half];
    }
    ptx::named_barrier_sync(barrier_, warps_ * kWarp);
  }

  /// Of one of the shared patches, over all keys.
  [[nodiscard]] QDELTA_DEVICE Patch<Real> total(int patch) const {
    Patch<Real> sum{};
#pragma unroll 4
    for (int rank = 0; rank < warps_; ++rank) {
      const Patch<Real> part = shared(rank, patch);
#pragma unroll
      for (int e = 0; e < 4; ++e) sum[e] += part[e];
    }
    return sum;
  }

  /// c += Sᵀ vectorsᵀ, over this warp's keys.
  QDELTA_DEVICE void read(Halves<Real>& c, RowMajor<Real> vectors) const {
#pragma unroll
    for (int e = 0; e < 2 * kPatches; ++e) {
      multiply_add(c[e % 2], state_[e / 2], vectors.over_columns(8 * (e % 2), key(e / 2)));
    }
  }

  /// c += a vectors, for this warp's keys.
  QDELTA_DEVICE void write(Patch<Real> (&c)[kPatches], const Halves<Real>& a,
                           RowMajor<Real> vectors) const {
#pragma unroll
    for (int e = 0; e < 2 * kPatches; ++e) {
      multiply_add(c[e / 2], a[e % 2], vectors.over_rows(8 * (e % 2), key(e / 2)));
    }
  }

  /// One half of c += a Lᵀ for a lower triangle L, or of c += a L in reverse.
  template <bool kReverse>
  QDELTA_DEVICE static void add_triangle(Patch<Real>& c, int half, const Halves<Real>& a,
                                         RowMajor<Real> triangle) {
#pragma unroll
    for (int other = kReverse ? half : 0; other <= (kReverse ? 1 : half); ++other) {
      multiply_add(c, a[other],
                   kReverse ? triangle.over_rows(8 * other, 8 * half)
                            : triangle.over_columns(8 * half, 8 * other));
    }
  }
  template <bool kReverse>
  QDELTA_DEVICE static void add_triangle(Halves<Real>& c, const Halves<Real>& a,
                                         RowMajor<Real> triangle) {
#pragma unroll
    for (int half = 0; half < 2; ++half) add_triangle<kReverse>(c[half], half, a, triangle);
  }

  /// S ← Γ_C S + added
  QDELTA_DEVICE void update(const PreciseFactors<Real>& in, const Patch<Real> (&added)[kPatches]) {
#pragma unroll
    for (int b = 0; b < kPatches; ++b) {
      const auto own = [&](Real* row) { return RowMajor<Real>{row, 0}.patch(0, key(b)); };
      const Patch<Real> keep = own(in.keep());
      const Patch<Real> change = own(in.change());
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        state_[b][e] = fma(state_[b][e], keep[e], fma(state_[b][e], change[e], added[b][e]));
      }
    }
  }

  Shared* shared_;
  int rank_, warps_, barrier_;
  Patch<Real> state_[kPatches] = {};
};

}  // namespace qdelta::detail::gpu
