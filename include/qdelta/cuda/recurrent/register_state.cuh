// Sixteen columns of a state in one warp's registers, for the token loop.
#pragma once

#include <cstdlib>

#include "qdelta/cuda/common/gates.cuh"

namespace qdelta::detail::gpu {

/// Four numbers that lie side by side in memory.
struct alignas(16) Float4 {
  float values[4];

  QDELTA_DEVICE float& operator[](int i) { return values[i]; }
  QDELTA_DEVICE float operator[](int i) const { return values[i]; }
};

/// Whether every `count` elements along one of the last two axes are one aligned vector in memory.
inline bool has_aligned_vectors(const View& states, Index count = 4) {
  if (states.size() == 0) return true;
  const int last = states.rank() - 1;
  const int contiguous = states.strides[last] == 1 ? last : last - 1;
  bool aligned =
      states.strides[contiguous] == 1 &&
      reinterpret_cast<std::uintptr_t>(states.data) % (count * size_of(states.dtype)) == 0;
  for (int axis = 0; axis <= last; ++axis) {
    aligned &= axis == contiguous || states.shape[axis] == 1 || states.strides[axis] % count == 0;
  }
  // Offsets within one state are computed in 32 bits.
  return aligned && std::abs(states.strides[last]) + std::abs(states.strides[last - 1]) < 1 << 22;
}

/// A lane has four columns, and four keys out of every 32. Such a subtile of 4 × 4 can be moved by
/// rows or by columns, so one kernel serves both layouts of the state with 16-byte accesses.
template <int kSubtiles>
class RegisterState {
 public:
  /// Neighbouring lanes go along the axis that is contiguous in memory.
  QDELTA_DEVICE RegisterState(const Shape& shape, int first_column, bool keys_contiguous)
      : lane_step_(keys_contiguous ? 1 : 4),
        key_(4 * (keys_contiguous ? lane_id() % 8 : lane_id() / 4)),
        column_(first_column + 4 * (keys_contiguous ? lane_id() / 8 : lane_id() % 4)),
        keys_(column_ < shape.value_dim ? static_cast<int>(shape.key_dim) : 0) {}

  [[nodiscard]] QDELTA_DEVICE int column() const { return column_; }
  [[nodiscard]] QDELTA_DEVICE bool has_columns() const { return keys_ > 0; }
  /// Of the eight lanes that share four columns, the number of this one.
  [[nodiscard]] QDELTA_DEVICE int rank() const { return key_ / 4; }

  /// From the K × V matrix at `offset`, whose keys are axis `axis` of `states`.
  QDELTA_DEVICE void load(const View& states, int axis, Index offset) {
    if (states.dtype == DType::f32) {
      for_each_vector<const Float4>(
          states, axis, offset, [](const Float4& stored, float& a, float& b, float& c, float& d) {
            const Float4 vector = stored;
            a = vector[0], b = vector[1], c = vector[2], d = vector[3];
          });
      return;
    }
    for_each_vector<const uint2>(states, axis, offset,
                                 [](const uint2& stored, float& a, float& b, float& c, float& d) {
                                   const uint2 bits = stored;
                                   a = __uint_as_float(bits.x), b = __uint_as_float(bits.x >> 16);
                                   c = __uint_as_float(bits.y), d = __uint_as_float(bits.y >> 16);
                                 });
    for_each([&](float& s, int, int, int) { s = widen(__float_as_uint(s), states.dtype); });
  }

  QDELTA_DEVICE void store(const MutableView& states, int axis, Index offset) {
    if (states.dtype == DType::f32) {
      for_each_vector<Float4>(states, axis, offset,
                              [](Float4& stored, float a, float b, float c, float d) {
                                stored = {{a, b, c, d}};
                              });
      return;
    }
    const auto pair = [&](float low, float high) {
      return Bits{narrow(low, states.dtype)} | Bits{narrow(high, states.dtype)} << 16;
    };
    for_each_vector<uint2>(states, axis, offset,
                           [&](uint2& stored, float a, float b, float c, float d) {
                             stored = {pair(a, b), pair(c, d)};
                           });
  }

  /// S ← Diag(keep + change) S
  QDELTA_DEVICE void decay(const Float4* keep, const Float4* change) {
    for_each([&](float& s, int subtile, int i, int) {
      s = fmaf(s, mine(change, subtile)[i], s * mine(keep, subtile)[i]);
    });
  }

  /// Sᵀa
  [[nodiscard]] QDELTA_DEVICE Float4 read_state(const Float4* a) {
    Float4 sum{};
    for_each([&](float& s, int subtile, int i, int j) { sum[j] += s * mine(a, subtile)[i]; });
#pragma unroll
    for (int step = 1; step < 8; step *= 2) {
#pragma unroll
      for (int j = 0; j < 4; ++j) sum[j] += __shfl_xor_sync(kAllLanes, sum[j], step * lane_step_);
    }
    return sum;
  }

  /// S += k zᵀ
  QDELTA_DEVICE void write(const Float4* k, const Float4& z) {
    for_each([&](float& s, int subtile, int i, int j) { s += mine(k, subtile)[i] * z[j]; });
  }

 private:
  [[nodiscard]] QDELTA_DEVICE Float4 mine(const Float4* by_key, int subtile) const {
    return by_key[kWarp / 4 * subtile + rank()];
  }

  template <class Visit>
  QDELTA_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int e = 0; e < 16 * kSubtiles; ++e) {
      visit(state_[e / 16][e / 4 % 4][e % 4], e / 16, e / 4 % 4, e % 4);
    }
  }

  template <class Stored, class Void, class Visit>
  QDELTA_DEVICE void for_each_vector(const BasicView<Void>& states, int axis, Index offset,
                                     Visit visit) {
    const auto key_stride = static_cast<int>(states.strides[axis]);
    const auto column_stride = static_cast<int>(states.strides[axis + 1]);
    Stored* const first = static_cast<Stored*>(states.data) +
                          ((offset + key_ * key_stride + Index{column_} * column_stride) >> 2);
    const auto each = [&](int stride, auto visit_vector) {
#pragma unroll
      for (int e = 0; e < 4 * kSubtiles; ++e) {
        if (kWarp * (e / 4) + key_ >= keys_) continue;
        visit_vector(first[e / 4 * (kWarp / 4) * key_stride + e % 4 * (stride >> 2)], state_[e / 4],
                     e % 4);
      }
    };
    if (column_stride == 1) {
      each(key_stride,
           [&](Stored& at, auto& s, int i) { visit(at, s[i][0], s[i][1], s[i][2], s[i][3]); });
    } else {
      each(column_stride,
           [&](Stored& at, auto& s, int j) { visit(at, s[0][j], s[1][j], s[2][j], s[3][j]); });
    }
  }

  int lane_step_;  ///< between lanes that have the same columns
  int key_, column_;
  int keys_;
  float state_[kSubtiles][4][4] = {};
};

}  // namespace qdelta::detail::gpu
