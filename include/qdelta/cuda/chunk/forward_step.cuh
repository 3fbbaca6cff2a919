// The forward step of the state scan: the equations of `WyFactors`, on a state fragment.
#pragma once

#include "qdelta/cuda/chunk/state_fragment.cuh"

namespace qdelta::detail::gpu {

/// Its results are O, or U for a replay. A warp stalls at each product until the tensor cores take
/// it, so other work is interleaved with the products, a block at a time.
template <class T, int kPanels, bool kReplay, class Wy = WyFactors,
          bool kSpareRegisters = (kPanels <= 2)>
class ForwardStep : public StateFragment<T, kPanels, kSpareRegisters> {
 public:
  static constexpr ScanKind kKind = kReplay ? ScanKind::replay : ScanKind::forward;

  QDELTA_DEVICE void step(const Operands<T, Wy>& in, const PingPong& ping_pong) {
    Block xs_qs[2 * kSide], u[kSide], out[kSide];
    Residuals residuals;
    // (X S)ᵀ and (Q S)ᵀ, whose operands lie together.
    this->start_read(xs_qs, in.vectors.x, in.wy, ping_pong, [&](int b) {
      constexpr int kEvery = 4 * kPanels / kSide;
      if (b % kEvery != 0) return;
      residuals.load(in, b / kEvery);
      warpgroup::fence_operand(residuals.v[b / kEvery]);
    });
    warpgroup::wait(xs_qs);
#pragma unroll
    for (int b = 0; b < kSide; ++b) out[b] = xs_qs[kSide + b];
    solve(in, xs_qs, out, residuals, u);
    start_results(in, u, out);
    update(in, u, out);
  }

 private:
  static constexpr int kSide = Wy::kSide;

  /// What turns X S and Q S into R.
  struct Residuals {
    Block v[kSide], x_weight[kSide], q_weight[kSide];

    QDELTA_DEVICE void load(const Operands<T, Wy>& in, int b) {
      v[b] = in.values.load_transposed(16 * b, in.column).widened();
      x_weight[b] = Block::by_column(in.wy.x_weight + 16 * b);
      q_weight[b] = Block::by_column(in.wy.q_weight + 16 * b);
    }
    [[nodiscard]] QDELTA_DEVICE Fragment<T> of(int b, const Block& xs, const Block& qs) const {
      return Fragment<T>(v[b] - x_weight[b] * xs - q_weight[b] * qs);
    }
  };

  /// Adds the part of a Tᵀ or a Pᵀ that comes from block b of a, to each half of the tokens.
  QDELTA_DEVICE static void start_triangle(Triangle which, const Wy& wy, Block (&c)[kSide],
                                           const Fragment<T>& a, int b, bool add) {
    const Tile<T> tile{const_cast<std::byte*>(wy.triangles)};
#pragma unroll
    for (int row = b < 2 ? 0 : 2; row < kSide; row += 2) {
      warpgroup::multiply<2, Over::columns>(c + row, a, tile, triangle_row(which, row),
                                            triangle_column(which, row, b), add);
    }
    warpgroup::commit();
  }

  /// Uᵀ = Rᵀ Tᵀ. Q S gets its weight in the output.
  QDELTA_DEVICE static void solve(const Operands<T, Wy>& in, const Block* xs, Block (&qs)[kSide],
                                  Residuals& residuals, Block (&u)[kSide]) {
    const bool has_t_low = in.wy.has_t_low != 0;
    Fragment<T> r[kSide];
#pragma unroll
    for (int b = 0; b < kSide; ++b) {
      if (!kSpareRegisters) residuals.load(in, b);
      r[b] = residuals.of(b, xs[b], qs[b]);
    }
    warpgroup::fence(r);
#pragma unroll
    for (int b = 0; b < kSide; ++b) {
      start_triangle(Triangle::t, in.wy, u, r[b], b, b > 0);
      qs[b] = qs[b] * Block::by_column(in.wy.out_weight + 16 * b);
    }
    warpgroup::wait(u);
    if (!has_t_low) return;
    for_each_lower<kSide>([&](int i, int j) { multiply_add(u[i], r[j], in.low_half_of_t(i, j)); });
  }

  /// Oᵀ += Uᵀ Pᵀ. U gets its weight in the state.
  QDELTA_DEVICE static void start_results(const Operands<T, Wy>& in, Block (&u)[kSide],
                                          Block (&out)[kSide]) {
    if (!kReplay) warpgroup::fence_operand(out);
#pragma unroll
    for (int b = 0; b < kSide; ++b) {
      Fragment<T> rounded(u[b]);
      if (kReplay) {
        in.store(b, rounded);
      } else {
        warpgroup::fence(rounded);
        start_triangle(Triangle::p, in.wy, out, rounded, b, true);
      }
      u[b] = u[b] * Block::by_column(in.wy.write_weight + 16 * b);
    }
  }

  /// Sᵀ += Uᵀ K, while the outputs go to shared memory.
  QDELTA_DEVICE void update(const Operands<T, Wy>& in, const Block (&u)[kSide],
                            Block (&out)[kSide]) {
    if (!kReplay && !kSpareRegisters) {
      warpgroup::wait(out);
#pragma unroll
      for (int b = 0; b < kSide; ++b) in.store(b, Fragment<T>(out[b]));
    }
    this->decay_late(in.wy);
#pragma unroll
    for (int b = 0; b < kSide; ++b) {
      this->start_write(Fragment<T>(u[b]), in.vectors.k, b);
      if (kReplay || !kSpareRegisters) continue;
      if (b == 0) warpgroup::wait<1>(out);
      in.store(b, Fragment<T>(out[b]));
    }
    this->finish_write();
  }
};

}  // namespace qdelta::detail::gpu
