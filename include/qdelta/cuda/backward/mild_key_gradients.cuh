// `KeyGradients` for a mild decay, which may be divided by. Each block of 16 tokens is anchored
// after its eighth. With r as a token's decay from its anchor, D_ij is r_i / r_j times the decay
// between the two anchors, so q r, x r and w / r serve all pairs of tokens.
//
// dg_t is then the sum of the terms that pass the chunk's end, plus Σ_{i≥t} (q dq + x dx − w dw)_i.
// The terms that do not span t cancel there. They are made of the same rounded operands both times,
// so they leave only the rounding error of f32.
#pragma once

#include <numbers>

#include "qdelta/cuda/backward/token_pairs.cuh"

namespace qdelta::detail::gpu {

/// With no |g| above this, r stays within 2^±61, and what is left of the terms that cancel is far
/// below a dg that has α as a factor.
inline constexpr float kMildLogDecay = 5.25F;

/// For each key, sums over the eight tokens of each half of a block.
struct HalfSums {
  Block after;  ///< over the tokens that follow this one
  Block total;

  QDELTA_DEVICE explicit HalfSums(const Block& block) {
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
      float sum = block[e] + block[e + 1], later = 0;
#pragma unroll
      for (int step = 1; step < 4; step *= 2) {
        const float other = __shfl_xor_sync(kAllLanes, sum, step);
        if ((lane_id() & step) == 0) later += other;
        sum += other;
      }
      after[e] = later + block[e + 1], after[e + 1] = later;
      total[e] = total[e + 1] = sum;
    }
  }

  /// The total of one half, for all tokens.
  [[nodiscard]] QDELTA_DEVICE Block of_half(int half) const {
    return Block::of([&](int e) { return total[4 * half + (e & 2)]; });
  }
};

template <bool kErases>
class MildKeyGradients : PairSums<kErases> {
  using Sums = PairSums<kErases>;
  using Sums::kBlocks, Sums::with_x, Sums::d_q_, Sums::d_x_, Sums::d_w_;

 public:
  using Sums::Sums;

  template <class Chunk>
  QDELTA_DEVICE static bool suits(const Chunk& chunk) {
    bool mild = true;
#pragma unroll
    for (int i = 0; i < 8 * kBlocks; ++i) mild &= fabsf(chunk.g(i / 8, i % 8)) <= kMildLogDecay;
    return in_all_lanes(mild);
  }

  /// As for `KeyGradients`. It keeps 1 / r in the place of g.
  template <class Chunk>
  QDELTA_DEVICE void run(const Chunk& chunk) {
    Block spanning = anchor_blocks(chunk);
#pragma unroll
    for (int b = kBlocks - 1; b >= 0; --b) {
      __syncwarp();  // or the compiler would keep the inputs in registers from above
      const Block inverse = Block::of([&](int e) { return chunk.g(b, e); });
      const Block r = Block::of([&](int e) { return ptx::reciprocal(inverse[e]); });
      const TermVectors own = chunk.vectors(b);
      const Block q = rounded(own.q * r), x = rounded(own.x * r);
      join_earlier_tokens(b, q, x);
      const Block terms = with_x(q * d_q_[b], x * d_x_[b]) - writes_[b] * d_w_[b];
      const HalfSums sums(terms);
      const Block from_middle = spanning + sums.of_half(1);
      const Block d_g = Block::of(
          [&](int e) { return (e < 4 ? from_middle : spanning)[e] + sums.after[e] + terms[e]; });
      spanning = from_middle + sums.of_half(0);
      const Block diagonal = this->pairs_.from(16 * b, 16 * b).diagonal();
      TermGradients gradients{(d_q_[b] + diagonal * writes_[b]) * r, d_x_[b] * r,
                              (d_w_[b] + diagonal * q) * inverse, d_g};
      chunk.finish(b, gradients);
      d_q_[b] = gradients.q, d_w_[b] = gradients.w;
    }
  }

 private:
  QDELTA_DEVICE static Block rounded(const Block& block) {
    return Block::of([&](int e) {
      return bits_as<float>(bits_as<Word>(rounded_for_tf32(block[e])) & kTf32Bits);
    });
  }
  QDELTA_DEVICE static Patch<float> half_of(const Block& block, int half) {
    return {{block[4 * half], block[4 * half + 1], block[4 * half + 2], block[4 * half + 3]}};
  }

  /// Finds r, the steps and w / r. Returns the sum of the terms that pass the chunk's end.
  template <class Chunk>
  QDELTA_DEVICE Block anchor_blocks(const Chunk& chunk) {
    Block through = this->g_s_, since_anchor{};
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const HalfSums sums(
          Block::of([&](int e) { return std::numbers::log2e_v<float> * chunk.g(b, e); }));
      const Block inverse = Block::of(
          [&](int e) { return ptx::exp2(e < 4 ? sums.after[e] : sums.after[e] - sums.total[e]); });
#pragma unroll
      for (int e = 0; e < 8; ++e) chunk.g(b, e) = inverse[e];
      steps_[b] = (since_anchor + sums.of_half(0)).exp2();
      since_anchor = sums.of_half(1);
      writes_[b] = rounded(chunk.vectors(b).w * inverse);
      through = through * steps_[b];
#pragma unroll
      for (int e = 0; e < 8; ++e) through[e & 2] += writes_[b][e] * d_w_[b][e];
    }
    steps_[kBlocks] = since_anchor.exp2();
    const float sums[] = {warp_sum<4>(through[0]), warp_sum<4>(through[2])};
    return Block::of([&](int e) { return sums[e / 2 % 2]; }) * steps_[kBlocks];
  }

  /// Adds the pairs whose later token is in block b. The sums move from anchor to anchor: those of
  /// dq and dx forwards to that of b, and those of dw back to it.
  QDELTA_DEVICE void join_earlier_tokens(int b, const Block& q, const Block& x) {
#pragma unroll
    for (int c = 0; c <= b; ++c) {
      d_q_[b] = d_q_[b] * steps_[c];
      d_x_[b] = d_x_[b] * steps_[c];
      d_w_[c] = d_w_[c] * steps_[b + 1];
#pragma unroll
      for (int halves = 0; halves < 4; ++halves) {
        const int own = halves % 2, other = halves / 2;
        if (c == b && other > own) continue;
        this->add_pairs(16 * b + 8 * own, 16 * c + 8 * other, half_of(q, own), half_of(x, own),
                        half_of(writes_[c], other));
      }
    }
  }

  Block writes_[kBlocks];  ///< w / r
  /// For each key, the decay from the chunk's start to its first anchor, from each anchor to the
  /// next, and from the last to its end.
  Block steps_[kBlocks + 1];
};

}  // namespace qdelta::detail::gpu
