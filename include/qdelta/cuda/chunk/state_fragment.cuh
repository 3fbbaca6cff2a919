// A state fragment is sixteen columns of S in one warp's accumulators.
//
// Everything is transposed, with the columns of S as rows. The result of each product is then the
// left operand of the next, and never leaves the registers.
#pragma once

#include "qdelta/cuda/chunk/plan.cuh"
#include "qdelta/cuda/tile/warpgroup.cuh"

namespace qdelta::detail::gpu {

using warpgroup::Over;

/// A chunk in shared memory, as one warp sees it.
template <class T, class Wy = WyFactors>
struct Operands {
  Vectors<T> vectors;
  Tile<T> values;  ///< V, which the step's results replace
  int column;      ///< the warp's first column in it
  Wy& wy;
  typename Wy::LowHalfOfT& t_low;

  /// The results for tokens [16 b, 16 b + 16).
  QDELTA_DEVICE void store(int b, const Fragment<T>& transposed) const {
    values.store_transposed(16 * b, column, transposed);
  }
  [[nodiscard]] QDELTA_DEVICE Fragment<T> low_half_of_t(int i, int j) const {
    return bits_as<Fragment<T>>(t_low.blocks[lower(i, j)][lane_id()]);
  }
};

/// Two warpgroups in lockstep would want the tensor cores at the same time, and then both leave
/// them idle. Named barriers make them alternate at the largest product.
struct PingPong {
  bool enabled;
  int warpgroup;

  QDELTA_DEVICE void wait() const {
    if (enabled) ptx::named_barrier_sync(1 + warpgroup, 2 * kWarpgroup);
  }
  QDELTA_DEVICE void signal() const {
    if (enabled) ptx::named_barrier_arrive(2 - warpgroup, 2 * kWarpgroup);
  }
  QDELTA_DEVICE void start() const {
    if (warpgroup == 1) signal();
  }
  QDELTA_DEVICE void drain() const {
    if (warpgroup == 0) wait();
  }
};

/// Up to sixteen columns of a K × V matrix in device memory.
struct StateColumns {
  void* data;
  DType dtype;
  Index key_stride, column_stride;
  int keys, columns;

  /// Of the last two axes of `states`, from the element at `offset`.
  template <class Void>
  QDELTA_DEVICE StateColumns(const BasicView<Void>& states, int key_axis, Index offset,
                             Index columns)
      : data(static_cast<std::byte*>(const_cast<void*>(states.data)) +
             offset * size_of(states.dtype)),
        dtype(states.dtype),
        key_stride(states.strides[key_axis]),
        column_stride(states.strides[key_axis + 1]),
        keys(static_cast<int>(states.shape[key_axis])),
        columns(static_cast<int>(min_of(columns, kWarpColumns))) {}

  /// Makes it that many rows, of `length` elements each.
  QDELTA_DEVICE void transpose(int length) {
    const Index stride = key_stride;
    key_stride = column_stride, column_stride = stride, keys = length;
  }
};

/// Starts c += a T or c += a P. Without `add`, c is overwritten.
template <class T>
QDELTA_DEVICE void start_triangle_on_right(Triangle which, const WyFactors& wy, Block (&c)[4],
                                           Fragment<T> (&a)[4], bool add) {
  const Tile<T> tile{const_cast<std::byte*>(wy.triangles)};
  warpgroup::fence(a);
#pragma unroll
  for (int b = 3; b >= 0; --b) {
#pragma unroll
    for (int column = 0; column <= b; column += 2) {
      warpgroup::multiply<2, Over::rows>(c + column, a[b], tile, triangle_row(which, b),
                                         triangle_column(which, b, column), add || b < 3);
    }
  }
  warpgroup::commit();
}

/// c = a T. It calls `overlap()` while the tensor cores work.
template <class T, class Meanwhile>
QDELTA_DEVICE void solve_from_right(const Operands<T>& in, const Block (&a)[4], Block (&c)[4],
                                    Meanwhile overlap) {
  const bool has_t_low = in.wy.has_t_low != 0;
  Fragment<T> rounded[4];
#pragma unroll
  for (int b = 0; b < 4; ++b) rounded[b] = Fragment<T>(a[b]);
  start_triangle_on_right(Triangle::t, in.wy, c, rounded, false);
  overlap();
  warpgroup::wait(c);
  if (!has_t_low) return;
  for_each_lower(
      [&](int i, int j) { multiply_add(c[j], rounded[i], in.low_half_of_t(i, j).transposed()); });
}

/// `kSpareRegisters` says whether there are enough for all of S rounded, and for loading ahead.
template <class T, int kPanels, bool kSpareRegisters = (kPanels <= 2)>
class StateFragment {
 public:
  /// To columns [first, first + 16) of the identity.
  QDELTA_DEVICE void set_identity(int first) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      state_[b] = Block::of(
          [&](int e) { return 16 * b + Block::column(e) == first + Block::row(e) ? 1.0F : 0.0F; });
    }
  }

  QDELTA_DEVICE void load(const StateColumns& from) {
    if (from.dtype == DType::f32) {
      for_each<float>(from, [](float& value, const float& stored) { value = stored; });
      return;
    }
    for_each<std::uint16_t>(from, [](float& value, Bits bits) { value = __uint_as_float(bits); });
#pragma unroll
    for (Block& block : state_) {
      block = Block::of([&](int e) { return widen(__float_as_uint(block[e]), from.dtype); });
    }
  }

  QDELTA_DEVICE void store(const StateColumns& to) {
    if (to.dtype == DType::f32) {
      for_each<float>(to, [](float value, float& stored) { stored = value; });
    } else {
      for_each<std::uint16_t>(
          to, [&](float value, std::uint16_t& stored) { stored = narrow(value, to.dtype); });
    }
  }

  /// Calls `visit(b, block)` for keys [16 b, 16 b + 16).
  template <class Visit>
  QDELTA_DEVICE void for_each_block(Visit visit) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) visit(b, state_[b]);
  }

  [[nodiscard]] QDELTA_DEVICE bool finite() const {
    float zeros[4] = {};
#pragma unroll
    for (int i = 0; i < 8 * kBlocks; ++i) zeros[i % 4] += 0 * state_[i / 8][i % 8];
    return in_all_lanes(zeros[0] + zeros[1] + zeros[2] + zeros[3] == 0);
  }

  /// Stores S in 16 bits, as rows [row, row + 16) of one `FragmentTile` for each panel of keys.
  QDELTA_DEVICE void save(std::byte* tiles, int row) const {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      FragmentTile<T>{tiles + b / 4 * kPanelBytes}.store(row, b % 4 * 16, Fragment<T>(state_[b]));
    }
  }

 protected:
  static constexpr int kBlocks = 4 * kPanels;

  /// Starts c = Sᵀ aᵀ, for the first `kRows` blocks of rows of a, and calls `overlap(b)` after each
  /// block of keys. With registers to spare it decays S too; else `decay_late` does.
  template <int kRows, class Wy, class Meanwhile>
  QDELTA_DEVICE void start_read(Block (&c)[kRows], Tile<T> a, const Wy& wy,
                                const PingPong& ping_pong, Meanwhile overlap) {
    Fragment<T> rounded[kBlocks];
#pragma unroll
    for (int b = 0; b < kBlocks && kSpareRegisters; ++b) {
      rounded[b] = Fragment<T>(state_[b]);
      state_[b] = state_[b] * wy.gammas(b);
    }
    if (kSpareRegisters) warpgroup::fence(rounded, state_);
    ping_pong.wait();
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      if (!kSpareRegisters) {
        if (b > 2) warpgroup::wait<2>();
        rounded[b] = Fragment<T>(state_[b]);
        warpgroup::fence(rounded[b]);
      }
      warpgroup::multiply<kRows, Over::columns>(c, rounded[b], a, 0, 16 * b, b > 0);
      if (!kSpareRegisters || b == kBlocks - 1) warpgroup::commit();
      if (kSpareRegisters) overlap(b);
    }
    ping_pong.signal();
  }

  template <class Wy>
  QDELTA_DEVICE void decay_late(const Wy& wy) {
#pragma unroll
    for (int b = 0; b < kBlocks && !kSpareRegisters; ++b) state_[b] = state_[b] * wy.gammas(b);
    warpgroup::fence_operand(state_);
  }

  /// Starts Sᵀ += a · (tokens [16 b, 16 b + 16) of `vectors`).
  QDELTA_DEVICE void start_write(Fragment<T> a, Tile<T> vectors, int b) {
    constexpr int kWide = kPanels % 2 == 0 ? 8 : 4;  // the blocks of S in one product
    warpgroup::fence(a);
#pragma unroll
    for (int first = 0; first < kBlocks; first += kWide) {
      warpgroup::multiply<kWide, Over::rows>(state_ + first, a, vectors, 16 * b, 16 * first);
    }
    warpgroup::commit();
  }

  /// If S is rounded between the products of `start_read`, it needs new names. The assembler would
  /// otherwise take it for an accumulator in use, and wait after each product.
  QDELTA_DEVICE void finish_write() {
    warpgroup::wait(state_);
#pragma unroll
    for (int i = 0; i < 8 * kBlocks && !kSpareRegisters; ++i)
      state_[i / 8][i % 8] = ptx::renamed(state_[i / 8][i % 8]);
  }

  Block state_[kBlocks]{};  ///< Sᵀ, 16 keys to a block

 private:
  template <class Stored, class Visit>
  QDELTA_DEVICE void for_each(const StateColumns& view, Visit visit) {
    Stored* at = static_cast<Stored*>(view.data) + Block::column(0) * view.key_stride +
                 Block::row(0) * view.column_stride;
#pragma unroll
    for (int eighth = 0; eighth < 2 * kBlocks; ++eighth, at += 8 * view.key_stride) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        if (8 * eighth >= view.keys || (e & 2) * 4 >= view.columns) continue;
        visit(state_[eighth / 2][eighth % 2 * 4 + e],
              at[(e & 1) * view.key_stride + (e & 2) * 4 * view.column_stride]);
      }
    }
  }
};

}  // namespace qdelta::detail::gpu
