// Sixteen columns of a state in one warp's registers, and a chunk's step on them.
//
// Everything is transposed, with the columns of S as rows. The result of each product is then the
// left operand of the next, and never leaves the registers.
#pragma once

#include "qdelta/cuda/gram.cuh"

namespace qdelta::detail::gpu {

/// A chunk in shared memory, as one warp sees it.
template <class T>
struct Operands {
  Vectors<T> vectors;
  Tile<T> values;  ///< V, which O replaces
  int column;      ///< the warp's first column in it
  Record& record;
  Refinement& refinement;
};

/// Up to sixteen columns of a K × V matrix in device memory.
struct StripView {
  void* data;
  DType dtype;
  Index key_stride, column_stride;
  int keys, columns;

  /// Of the last two axes of `states`, from the element at `offset`.
  template <class Void>
  QDELTA_DEVICE StripView(const BasicView<Void>& states, int key_axis, Index offset, Index columns)
      : data(static_cast<std::byte*>(const_cast<void*>(states.data)) +
             offset * size_of(states.dtype)),
        dtype(states.dtype),
        key_stride(states.strides[key_axis]),
        column_stride(states.strides[key_axis + 1]),
        keys(static_cast<int>(states.shape[key_axis])),
        columns(static_cast<int>(min_of(columns, kStrip))) {}
};

template <class T, int kPanels>
class Strip {
 public:
  /// Zeros, or columns [first, first + 16) of the identity.
  QDELTA_DEVICE explicit Strip(int first = -kStrip) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      state_[b] = Block::of(
          [&](int e) { return 16 * b + Block::column(e) == first + Block::row(e) ? 1.0F : 0.0F; });
    }
  }

  QDELTA_DEVICE void load(const StripView& from) {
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

  QDELTA_DEVICE void store(const StripView& to) {
    if (to.dtype == DType::f32) {
      for_each<float>(to, [](float value, float& stored) { stored = value; });
    } else {
      for_each<std::uint16_t>(
          to, [&](float value, std::uint16_t& stored) { stored = narrow(value, to.dtype); });
    }
  }

  [[nodiscard]] QDELTA_DEVICE bool finite() const {
    float zero = 0;
#pragma unroll
    for (int i = 0; i < 8 * kBlocks; ++i) zero += 0 * state_[i / 8][i % 8];
    return __all_sync(kAllLanes, zero == 0) != 0;
  }

  /// The equations of `Record`. Between a product's start and its `finish` stands the work that
  /// does not depend on it.
  QDELTA_DEVICE void advance(const Operands<T>& in) {
    const Record& record = in.record;
    Block xs[4], out[4];
    start_recall(in.vectors, xs, out);
    if (kRoomy) decay(record);
    Fragment<T> r[4];
    residuals(in, xs, out, r);

    Block z[4];
    warpgroup::begin(r);
    start_triangle(Triangle::t, in, z, r, false);
#pragma unroll
    for (int b = 0; b < 4; ++b) out[b] = out[b] * Block::by_column(record.out_weight + 16 * b);
    const bool refined = reinterpret_cast<const Word&>(record.refined) != 0;
    warpgroup::finish(z);
    if (refined) refine(in, z, r);

    Fragment<T> writes[4];
#pragma unroll
    for (int b = 0; b < 4; ++b) writes[b] = Fragment<T>(z[b]);
    warpgroup::begin(writes, out);
    start_triangle(Triangle::p, in, out, writes, true);
    if (kRoomy) start_update(in, z);
    warpgroup::finish<kRoomy ? 1 : 0>(out);
#pragma unroll
    for (int b = 0; b < 4; ++b) in.values.store_transposed(16 * b, in.column, Fragment<T>(out[b]));
    if (!kRoomy) {
      decay(record);
      start_update(in, z);
    }
    ptx::publish_to_copy_engine();
    warpgroup::finish(state_);
  }

 private:
  using Over = warpgroup::Over;
  static constexpr int kBlocks = 4 * kPanels;
  /// Whether there are registers to spare, for all of S rounded and for loading ahead.
  static constexpr bool kRoomy = kPanels <= 2;

  template <class Stored, class Visit>
  QDELTA_DEVICE void for_each(const StripView& view, Visit visit) {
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

  /// (X S)ᵀ and (Q S)ᵀ. The tensor cores start on the first keys while the next are rounded.
  QDELTA_DEVICE void start_recall(const Vectors<T>& in, Block (&xs)[4], Block (&qs)[4]) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      if (!kRoomy && b > 2) warpgroup::finish<2>();
      Fragment<T> s[] = {Fragment<T>(state_[b])};
      warpgroup::begin(s);
      warpgroup::multiply<4, Over::columns>(xs, s[0], in.x, 0, 16 * b, b > 0);
      warpgroup::multiply<4, Over::columns>(qs, s[0], in.q, 0, 16 * b, b > 0);
      warpgroup::end();
    }
  }

  QDELTA_DEVICE void decay(const Record& record) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      state_[b] = state_[b] * Block::by_column(record.gamma + 16 * b);
    }
  }

  QDELTA_DEVICE static void residuals(const Operands<T>& in, Block (&xs)[4], Block (&qs)[4],
                                      Fragment<T> (&r)[4]) {
    Block v[4], x_weight[4], q_weight[4];
    const auto load = [&](int b) {
      v[b] = in.values.load_transposed(16 * b, in.column).widened();
      x_weight[b] = Block::by_column(in.record.x_weight + 16 * b);
      q_weight[b] = Block::by_column(in.record.q_weight + 16 * b);
    };
#pragma unroll
    for (int b = 0; kRoomy && b < 4; ++b) load(b);
    warpgroup::finish(xs, qs);
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      if (!kRoomy) load(b);
      r[b] = Fragment<T>(Block::of(
          [&](int e) { return v[b][e] - x_weight[b][e] * xs[b][e] - q_weight[b][e] * qs[b][e]; }));
    }
  }

  /// c = a Tᵀ or c += a Pᵀ, for the first 32 tokens and for the last.
  QDELTA_DEVICE static void start_triangle(Triangle which, const Operands<T>& in, Block (&c)[4],
                                           const Fragment<T> (&a)[4], bool add) {
#pragma unroll
    for (int b = 0; b < 4; ++b) {
#pragma unroll
      for (int row = b < 2 ? 0 : 2; row < 4; row += 2) {
        warpgroup::multiply<2, Over::columns>(c + row, a[b], Tile<T>{in.record.triangles},
                                              row_in_record(which, row),
                                              column_in_record(which, row, b), add || b > 0);
      }
    }
    warpgroup::end();
  }

  QDELTA_DEVICE static void refine(const Operands<T>& in, Block (&z)[4],
                                   const Fragment<T> (&r)[4]) {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      if (in.record.refined[row] == 0) continue;
      Block rest{};
#pragma unroll
      for (int b = 0; b <= row; ++b) {
        multiply_add(rest, r[b], bits_as<Fragment<T>>(in.refinement.at(row, b)));
      }
      z[row] = Block::of([&](int e) { return z[row][e] + rest[e]; });
    }
  }

  QDELTA_DEVICE void start_update(const Operands<T>& in, const Block (&z)[4]) {
    Fragment<T> writes[4];
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      writes[b] = Fragment<T>(z[b] * Block::by_column(in.record.write_weight + 16 * b));
    }
    warpgroup::begin(writes, state_);
#pragma unroll
    for (int b = 0; b < 4; ++b) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        warpgroup::multiply<4, Over::rows>(state_ + 4 * panel, writes[b], in.vectors.k, 16 * b,
                                           kPanel * panel);
      }
    }
    warpgroup::end();
  }

  Block state_[kBlocks];  ///< Sᵀ, 16 keys to a block
};

}  // namespace qdelta::detail::gpu
