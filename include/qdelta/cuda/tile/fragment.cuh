// Register fragments: 16 × 16 blocks of a matrix, laid out over a warp's lanes as tensor cores want
// them.
#pragma once

#include "qdelta/cuda/tile/elements.cuh"

namespace qdelta::detail::gpu {

using ptx::Word;

/// The bits of an f32 that a TF32 product reads.
inline constexpr Word kTf32Bits = 0xffffe000U;

/// An accumulator fragment: 16 × 16 floats, eight to a lane.
struct Block {
  float values[8];

  QDELTA_DEVICE float& operator[](int e) { return values[e]; }
  QDELTA_DEVICE float operator[](int e) const { return values[e]; }

  /// Where this lane's element e lies.
  QDELTA_DEVICE static int row(int e) { return lane_id() / 4 + (e & 2) * 4; }
  QDELTA_DEVICE static int column(int e) { return lane_id() % 4 * 2 + (e & 1) + (e & 4) * 2; }

  /// The block whose element e is `make(e)`.
  template <class Make>
  QDELTA_DEVICE static Block of(Make make) {
    Block block;
#pragma unroll
    for (int e = 0; e < 8; ++e) block[e] = make(e);
    return block;
  }

  QDELTA_DEVICE static Block filled(float value) {
    return of([&](int) { return value; });
  }

  /// Sixteen numbers, repeated in each row.
  QDELTA_DEVICE static Block by_column(const float* numbers) {
    const float2 left = *reinterpret_cast<const float2*>(numbers + column(0));
    const float2 right = *reinterpret_cast<const float2*>(numbers + column(4));
    return {{left.x, left.y, left.x, left.y, right.x, right.y, right.x, right.y}};
  }

  /// The same, repeated in each column.
  QDELTA_DEVICE static Block by_row(const float* numbers) {
    return of([&](int e) { return numbers[row(e)]; });
  }

  /// Writes the sixteen numbers on the diagonal, or adds them to what is there.
  QDELTA_DEVICE void put_diagonal(float* numbers, bool add = false) const {
    if (row(0) / 2 != column(0) / 2) return;
    const bool odd = row(0) % 2 != 0;
    numbers[row(0)] = (add ? numbers[row(0)] : 0) + (odd ? values[1] : values[0]);
    numbers[row(6)] = (add ? numbers[row(6)] : 0) + (odd ? values[7] : values[6]);
  }

  /// The sums of this lane's two rows, `row(0)` and `row(2)`.
  [[nodiscard]] QDELTA_DEVICE float2 row_sums() const {
    float2 sums{values[0] + values[1] + values[4] + values[5],
                values[2] + values[3] + values[6] + values[7]};
#pragma unroll
    for (int step = 1; step < 4; step *= 2) {
      sums.x += __shfl_xor_sync(kAllLanes, sums.x, step);
      sums.y += __shfl_xor_sync(kAllLanes, sums.y, step);
    }
    return sums;
  }
  /// Writes the sums of the sixteen rows, or of the columns.
  QDELTA_DEVICE void put_row_sums(float* numbers) const {
    const float2 sums = row_sums();
    if (column(0) == 0) numbers[row(0)] = sums.x, numbers[row(2)] = sums.y;
  }
  QDELTA_DEVICE void put_column_sums(float* numbers) const {
    // Of two sums, a lane keeps one and hands the other to its partner.
    const auto share = [](float first, float second, int step) {
      const bool upper = (lane_id() & step) != 0;
      return (upper ? second : first) + __shfl_xor_sync(kAllLanes, upper ? first : second, step);
    };
    const auto pair = [&](int e) {
      return share(values[e] + values[e + 2], values[e + 1] + values[e + 3], 4);
    };
    float sum = share(pair(0), pair(4), 8);
    sum += __shfl_xor_sync(kAllLanes, sum, 16);
    if (lane_id() < 16) numbers[column(0) + lane_id() / 4 % 2 + (lane_id() & 8)] = sum;
  }

  [[nodiscard]] QDELTA_DEVICE Block exp2() const {
    return of([&](int e) { return ptx::exp2(values[e]); });
  }
  QDELTA_DEVICE Block operator+(const Block& other) const {
    return of([&](int e) { return values[e] + other[e]; });
  }
  QDELTA_DEVICE Block operator-(const Block& other) const {
    return of([&](int e) { return values[e] - other[e]; });
  }
  QDELTA_DEVICE Block operator*(float factor) const {
    return of([&](int e) { return values[e] * factor; });
  }
  QDELTA_DEVICE Block operator*(const Block& other) const {
    return of([&](int e) { return values[e] * other[e]; });
  }
};

/// An operand fragment: the same in bf16 or fp16.
template <class T>
struct Fragment {
  Word words[4];

  Fragment() = default;
  QDELTA_DEVICE explicit Fragment(const Block& block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = pack<T>(block[2 * i], block[2 * i + 1]);
  }

  /// What rounding to T loses. The block is the sum of its fragment and this one, to twice the
  /// precision.
  QDELTA_DEVICE static Fragment low_half_of(const Block& block) {
    const Block rounded = Fragment(block).widened();
    return Fragment(Block::of([&](int e) { return block[e] - rounded[e]; }));
  }

  [[nodiscard]] QDELTA_DEVICE Fragment transposed() const {
    Fragment result;
#pragma unroll
    for (int i = 0; i < 4; ++i) result.words[i] = ptx::movmatrix_trans(words[i / 2 + i % 2 * 2]);
    return result;
  }

  [[nodiscard]] QDELTA_DEVICE Block widened() const {
    return Block::of([&](int e) { return unpack<T>(words[e / 2], e % 2); });
  }
};

/// c += a bᵀ
template <class T>
QDELTA_DEVICE void multiply_add(Block& c, const Fragment<T>& a, const Fragment<T>& b) {
  ptx::mma<T>(c.values, a.words, b.words[0], b.words[2]);
  ptx::mma<T>(c.values + 4, a.words, b.words[1], b.words[3]);
}

}  // namespace qdelta::detail::gpu
