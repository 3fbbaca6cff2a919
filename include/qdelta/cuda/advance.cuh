// A chunk's step on a strip of the state: the equations of `Record`.
#pragma once

#include "qdelta/cuda/strip.cuh"

namespace qdelta::detail::gpu {

/// Its results are O, or U for a replay. A warp stalls at each product until the tensor cores take
/// it, so other work is dealt out between the products, a block at a time.
template <class T, int kPanels, bool kReplay>
class Advance : public Strip<T, kPanels> {
 public:
  static constexpr Role kRole = kReplay ? Role::replay : Role::forward;
  using Strip<T, kPanels>::Strip;

  QDELTA_DEVICE void step(const Operands<T>& in, const Turns& turns) {
    Block recalled[8], u[4];
    Residuals residuals;
    turns.take();
    // (X S)ᵀ and (Q S)ᵀ, whose operands lie together.
    this->start_read(recalled, in.vectors.x, in.record, [&](int b) {
      if (b % kPanels != 0) return;
      residuals.load(in, b / kPanels);
      warpgroup::pin(residuals.v[b / kPanels]);
    });
    turns.pass();
    warpgroup::finish(recalled);
    Block out[] = {recalled[4], recalled[5], recalled[6], recalled[7]};
    solve(in, recalled, out, residuals, u);
    start_results(in, u, out);
    update(in, u, out);
  }

 private:
  using Strip<T, kPanels>::kRoomy;

  /// What turns X S and Q S into R.
  struct Residuals {
    Block v[4], x_weight[4], q_weight[4];

    QDELTA_DEVICE void load(const Operands<T>& in, int b) {
      v[b] = in.values.load_transposed(16 * b, in.column).widened();
      x_weight[b] = Block::by_column(in.record.x_weight + 16 * b);
      q_weight[b] = Block::by_column(in.record.q_weight + 16 * b);
    }
    [[nodiscard]] QDELTA_DEVICE Fragment<T> of(int b, const Block& xs, const Block& qs) const {
      return Fragment<T>(v[b] - x_weight[b] * xs - q_weight[b] * qs);
    }
  };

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

  /// Uᵀ = Rᵀ Tᵀ. Q S gets its weight in the output.
  QDELTA_DEVICE static void solve(const Operands<T>& in, const Block* xs, Block (&qs)[4],
                                  Residuals& residuals, Block (&u)[4]) {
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
      start_triangle(Triangle::t, in.record, u, r[b], b, b > 0);
      qs[b] = qs[b] * Block::by_column(in.record.out_weight + 16 * b);
    }
    warpgroup::finish(u);
    if (!refined) return;
    for_each_lower([&](int i, int j) { multiply_add(u[i], r[j], in.rest_of_t(i, j)); });
  }

  /// Oᵀ += Uᵀ Pᵀ. U gets its weight in the state.
  QDELTA_DEVICE static void start_results(const Operands<T>& in, Block (&u)[4], Block (&out)[4]) {
    if (!kReplay) warpgroup::pin(out);
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      Fragment<T> rounded(u[b]);
      if (kReplay) {
        in.store(b, rounded);
      } else {
        warpgroup::begin(rounded);
        start_triangle(Triangle::p, in.record, out, rounded, b, true);
      }
      u[b] = u[b] * Block::by_column(in.record.write_weight + 16 * b);
    }
  }

  /// Sᵀ += Uᵀ K, while the outputs go to shared memory.
  QDELTA_DEVICE void update(const Operands<T>& in, const Block (&u)[4], Block (&out)[4]) {
    if (!kReplay && !kRoomy) {
      warpgroup::finish(out);
#pragma unroll
      for (int b = 0; b < 4; ++b) in.store(b, Fragment<T>(out[b]));
    }
    this->decay_late(in.record);
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      this->start_write(Fragment<T>(u[b]), in.vectors.k, b);
      if (kReplay || !kRoomy) continue;
      if (b == 0) warpgroup::finish<1>(out);
      in.store(b, Fragment<T>(out[b]));
    }
    warpgroup::finish(this->state_);
  }
};

}  // namespace qdelta::detail::gpu
