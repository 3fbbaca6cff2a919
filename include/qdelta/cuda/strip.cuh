// Sixteen columns of a state in one warp's registers, and a chunk's step on them.
//
// Everything is transposed, with the columns of S as rows. The result of each product is then the
// left operand of the next, and never leaves the registers.
#pragma once

#include "qdelta/cuda/plan.cuh"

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

/// Two warpgroups in step would want the tensor cores at the same time, and then both leave them
/// idle. Taking turns at the largest product keeps them apart.
struct Turns {
  bool taken;
  int warpgroup;

  QDELTA_DEVICE void take() const {
    if (taken) ptx::wait_at(1 + warpgroup, 2 * kWarpgroup);
  }
  QDELTA_DEVICE void pass() const {
    if (taken) ptx::arrive_at(2 - warpgroup, 2 * kWarpgroup);
  }
  QDELTA_DEVICE void open() const {
    if (warpgroup == 1) pass();
  }
  QDELTA_DEVICE void close() const {
    if (warpgroup == 0) take();
  }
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

  /// The equations of `Record`. A warp stalls at each product until the tensor cores take it, so
  /// other work is dealt out between the products, a block at a time.
  QDELTA_DEVICE void advance(const Operands<T>& in, const Turns& turns) {
    Block recalled[8], z[4];

    Residuals residuals;
    turns.take();
    start_recall(in, recalled, residuals);
    turns.pass();
    warpgroup::finish(recalled);
    Block out[] = {recalled[4], recalled[5], recalled[6], recalled[7]};
    solve(in, recalled, out, residuals, z);
    start_outputs(in, z, out);
    update(in, z, out);
  }

 private:
  using Over = warpgroup::Over;
  static constexpr int kBlocks = 4 * kPanels;
  /// The blocks of S that one product updates.
  static constexpr int kWide = kPanels % 2 == 0 ? 8 : 4;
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

  /// What turns X S and Q S into R.
  struct Residuals {
    Block v[4], x_weight[4], q_weight[4];

    QDELTA_DEVICE void load(const Operands<T>& in, int b) {
      v[b] = in.values.load_transposed(16 * b, in.column).widened();
      x_weight[b] = Block::by_column(in.record.x_weight + 16 * b);
      q_weight[b] = Block::by_column(in.record.q_weight + 16 * b);
    }
    [[nodiscard]] QDELTA_DEVICE Fragment<T> of(int b, const Block& xs, const Block& qs) const {
      return Fragment<T>(Block::of(
          [&](int e) { return v[b][e] - x_weight[b][e] * xs[e] - q_weight[b][e] * qs[e]; }));
    }
  };

  QDELTA_DEVICE void decay(const Record& record, int b) {
    state_[b] = state_[b] * Block::by_column(record.gamma + 16 * b);
  }

  /// (X S)ᵀ and (Q S)ᵀ
  QDELTA_DEVICE void start_recall(const Operands<T>& in, Block (&recalled)[8],
                                  Residuals& residuals) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      if (!kRoomy && b > 2) warpgroup::finish<2>();
      Fragment<T> s(state_[b]);
      warpgroup::begin(s);
      warpgroup::multiply<8, Over::columns>(recalled, s, in.vectors.x, 0, 16 * b, b > 0);
      warpgroup::end();
      if (!kRoomy) continue;
      decay(in.record, b);
      warpgroup::pin(state_[b]);
      if (b % kPanels != 0) continue;
      residuals.load(in, b / kPanels);
      warpgroup::pin(residuals.v[b / kPanels]);
    }
  }

  /// Adds the part of a Tᵀ or a Pᵀ that comes from block b of a, to each half of the tokens.
  QDELTA_DEVICE static void start_triangle(Triangle which, const Record& record, Block (&c)[4],
                                           const Fragment<T>& a, int b, bool add) {
    const Tile<T> tile{const_cast<std::byte*>(record.triangles)};
#pragma unroll
    for (int row = b < 2 ? 0 : 2; row < 4; row += 2) {
      warpgroup::multiply<2, Over::columns>(c + row, a, tile, row_in_record(which, row),
                                            column_in_record(which, row, b), add);
    }
    warpgroup::end();
  }

  /// Zᵀ = Rᵀ Tᵀ. Q S gets its weight in the output.
  QDELTA_DEVICE static void solve(const Operands<T>& in, const Block* xs, Block (&qs)[4],
                                  Residuals& residuals, Block (&z)[4]) {
    const bool refined = in.record.refined != 0;
    Fragment<T> r[4];

#pragma unroll
    for (int b = 0; b < 4; ++b) {
      if (!kRoomy) residuals.load(in, b);
      r[b] = residuals.of(b, xs[b], qs[b]);
    }
    warpgroup::begin(r);
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      start_triangle(Triangle::t, in.record, z, r[b], b, b > 0);
      qs[b] = qs[b] * Block::by_column(in.record.out_weight + 16 * b);
    }
    warpgroup::finish(z);
    if (!refined) return;
    for_each_lower([&](int i, int j) {
      multiply_add(z[i], r[j], bits_as<Fragment<T>>(in.refinement.blocks[lower(i, j)][lane_id()]));
    });
  }

  /// Oᵀ += Zᵀ Pᵀ. Z gets its weight in the state.
  QDELTA_DEVICE static void start_outputs(const Operands<T>& in, Block (&z)[4], Block (&out)[4]) {
    warpgroup::pin(out);
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      Fragment<T> rounded(z[b]);
      warpgroup::begin(rounded);
      start_triangle(Triangle::p, in.record, out, rounded, b, true);
      z[b] = z[b] * Block::by_column(in.record.write_weight + 16 * b);
    }
  }

  /// Sᵀ += Zᵀ K, while the outputs go to shared memory.
  QDELTA_DEVICE void update(const Operands<T>& in, const Block (&z)[4], Block (&out)[4]) {
    const auto store = [&](int b) {
      in.values.store_transposed(16 * b, in.column, Fragment<T>(out[b]));
    };
    if (!kRoomy) {
      warpgroup::finish(out);
#pragma unroll
      for (int b = 0; b < 4; ++b) store(b);
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) decay(in.record, b);
    }
    warpgroup::pin(state_);
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      Fragment<T> write(z[b]);
      warpgroup::begin(write);
#pragma unroll
      for (int first = 0; first < kBlocks; first += kWide) {
        warpgroup::multiply<kWide, Over::rows>(state_ + first, write, in.vectors.k, 16 * b,
                                               16 * first);
      }
      warpgroup::end();
      if (kRoomy && b == 0) warpgroup::finish<1>(out);
      if (kRoomy) store(b);
    }
    warpgroup::finish(state_);
  }

  Block state_[kBlocks];  ///< Sᵀ, 16 keys to a block
};

}  // namespace qdelta::detail::gpu
