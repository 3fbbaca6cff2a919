// Products of 16 × 8 patches on tensor cores: in TF32, or with the precision of f32 or f64.
//
// A product sums over eight indices, in an order that makes an accumulator a left operand as it is:
// each lane has indices 2c and 2c + 1 of both operands, where c is its place among four.
#pragma once

#include "qdelta/cuda/tile/fragment.cuh"

namespace qdelta::detail::gpu {

/// An accumulator, laid out as the left half of a `Block`.
template <class Real>
struct alignas(16) Patch {
  Real values[4];

  QDELTA_DEVICE Real& operator[](int e) { return values[e]; }
  QDELTA_DEVICE Real operator[](int e) const { return values[e]; }
};

/// A lane's part of an 8 × 8 right operand.
template <class Real>
struct alignas(2 * sizeof(Real)) Pair {
  Real values[2];
};

/// A row-major matrix whose rows are aligned to two elements.
template <class Real>
struct RowMajor {
  Real* data;
  int stride;

  QDELTA_DEVICE Real* operator[](int row) const { return data + row * stride; }
  /// The part whose corner is (row, column).
  [[nodiscard]] QDELTA_DEVICE RowMajor from(int row, int column) const {
    return {(*this)[row] + column, stride};
  }

  /// The 8 × 8 numbers from (row, column), for a product that sums over their columns.
  [[nodiscard]] QDELTA_DEVICE Pair<Real> over_columns(int row, int column) const {
    return *reinterpret_cast<const Pair<Real>*>((*this)[row + Block::row(0)] + column +
                                                Block::column(0));
  }
  /// The same for one that sums over their rows.
  [[nodiscard]] QDELTA_DEVICE Pair<Real> over_rows(int row, int column) const {
    const Real* first = (*this)[row + Block::column(0)] + column + Block::row(0);
    return {{first[0], first[stride]}};
  }
  /// The 16 × 8 numbers from (row, column).
  [[nodiscard]] QDELTA_DEVICE Patch<Real> patch(int row, int column) const {
    const Pair<Real> upper = over_columns(row, column);
    const Pair<Real> lower = over_columns(row + 8, column);
    return {{upper.values[0], upper.values[1], lower.values[0], lower.values[1]}};
  }
};

/// A TF32 product drops the low bits of its operands. This makes that round to nearest.
QDELTA_DEVICE float rounded_for_tf32(float value) {
  return bits_as<float>(bits_as<Word>(value) + (~kTf32Bits + 1) / 2);
}

/// c += a b in TF32, where c and a have four numbers and b has two.
QDELTA_DEVICE void multiply_add_tf32(float* c, const float* a, const float* b) {
  const Word left[] = {bits_as<Word>(a[0]), bits_as<Word>(a[2]), bits_as<Word>(a[1]),
                       bits_as<Word>(a[3])};
  ptx::mma<float>(c, left, bits_as<Word>(b[0]), bits_as<Word>(b[1]));
}

/// An operand of a precise product. In f32 it is the sum of two TF32 numbers, which have 22 bits.
template <class Real, int kCount>
struct PreciseOperand {
  Real high[kCount], low[kCount];

  PreciseOperand() = default;
  template <class Numbers>
  QDELTA_DEVICE PreciseOperand(const Numbers& numbers) {
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      high[e] = numbers.values[e];
      if constexpr (std::is_same_v<Real, float>) {
        high[e] = bits_as<float>(bits_as<Word>(rounded_for_tf32(high[e])) & kTf32Bits);
      }
      low[e] = numbers.values[e] - high[e];
    }
  }
};
template <class Real>
using PreciseLeft = PreciseOperand<Real, 4>;
template <class Real>
using PreciseRight = PreciseOperand<Real, 2>;

/// c += a b. Tensor cores truncate as they accumulate, so an ordinary addition does that.
QDELTA_DEVICE void multiply_add(Patch<float>& c, const PreciseLeft<float>& a,
                                const PreciseRight<float>& b) {
  float product[4] = {};
  multiply_add_tf32(product, a.low, b.high);
  multiply_add_tf32(product, a.high, b.low);
  multiply_add_tf32(product, a.high, b.high);
#pragma unroll
  for (int e = 0; e < 4; ++e) c[e] += product[e];
}

QDELTA_DEVICE void multiply_add(Patch<double>& c, const PreciseLeft<double>& a,
                                const PreciseRight<double>& b) {
#pragma unroll
  for (int e = 0; e < 4; ++e) ptx::mma_f64(c.values + (e & 2), a.high[e], b.high[e % 2]);
}

}  // namespace qdelta::detail::gpu
