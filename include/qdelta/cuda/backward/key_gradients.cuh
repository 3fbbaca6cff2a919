// The gradients of one chunk for sixteen keys, for any decay of each.
//
// Two tokens j < i lie in neighbouring runs of 1, 2, 4 or 8 tokens, or in different blocks of 16.
// At the boundary between those, D_ij splits into a suffix product of α for j and a prefix product
// for i, so the sums over pairs are matrix products. Runs are taken from the longest to the
// shortest. Throughout, dq and dx are those of the state before a token's run, and dw is that of
// the state after it. So a term of dg is found at the longest run that it spans, and nothing is
// subtracted or divided.
#pragma once

#include "qdelta/cuda/backward/token_pairs.cuh"

namespace qdelta::detail::gpu {

/// Runs of `size` tokens within a block: 1, 2, 4 or 8.
struct Runs {
  int size;

  /// Whether an element is in the later of two neighbouring runs.
  [[nodiscard]] QDELTA_DEVICE bool later(int e) const {
    if (size == 1 || size == 8) return (e & (size == 1 ? 1 : 4)) != 0;
    return (lane_id() & size / 2) != 0;
  }
  [[nodiscard]] QDELTA_DEVICE Block select(const Block& if_later, const Block& if_earlier) const {
    return Block::of([&](int e) { return later(e) ? if_later[e] : if_earlier[e]; });
  }

  /// Of a block that has one value for each run: the value of the neighbouring run.
  [[nodiscard]] QDELTA_DEVICE Block neighbour(const Block& block) const {
    Block other;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (size == 1 || size == 8) {
        other[e] = block[e ^ (size == 1 ? 1 : 4)];
      } else {
        other[e] = e % 2 != 0 ? other[e - 1] : __shfl_xor_sync(kAllLanes, block[e], size / 2);
      }
    }
    return other;
  }

  [[nodiscard]] QDELTA_DEVICE Block sums(Block block) const {
#pragma unroll
    for (int half = 1; half < 8; half *= 2) {
      if (half < size) block = block + Runs{half}.neighbour(block);
    }
    return block;
  }
};

/// Products of α over the runs of a block. Level n has runs of 2ⁿ tokens.
struct BlockDecay {
  static constexpr int kLevels = 4;
  Block prefix[kLevels + 1];  ///< from the run's first token up to and including this one
  Block suffix[kLevels + 1];  ///< over the tokens after this one
  Block neighbour[kLevels];   ///< over the neighbouring run
  Block total;                ///< over the block

  QDELTA_DEVICE explicit BlockDecay(const Block& alpha) : total(alpha) {
    prefix[0] = alpha;
    suffix[0] = Block::filled(1);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const Runs runs{1 << level};
      neighbour[level] = runs.neighbour(total);
      prefix[level + 1] = prefix[level] * runs.select(neighbour[level], Block::filled(1));
      suffix[level + 1] = suffix[level] * runs.select(Block::filled(1), neighbour[level]);
      total = total * neighbour[level];
    }
  }
};

template <bool kErases>
class KeyGradients : PairSums<kErases> {
  using Sums = PairSums<kErases>;
  using Sums::kBlocks, Sums::with_x, Sums::d_q_, Sums::d_x_, Sums::d_w_;

 public:
  using Sums::Sums;

  /// `chunk.alpha(b)` and `chunk.vectors(b)` give the inputs of block b, and `chunk.finish(b,
  /// gradients)` takes its results. What that leaves of dq and dw replaces dO Sᵀ and U Gᵀ in the
  /// products.
  template <class Chunk>
  QDELTA_DEVICE void run(const Chunk& chunk) {
    join_blocks(chunk);
    // Unrolled, this would not fit the instruction cache. So the blocks take turns at place 0.
#pragma unroll 1
    for (int b = 0; b < kBlocks; ++b) {
      TermGradients gradients = finish_block(b, BlockDecay(chunk.alpha(b)), chunk.vectors(b));
      chunk.finish(b, gradients);
#pragma unroll
      for (int c = 1; c < kBlocks; ++c) {
        d_q_[c - 1] = d_q_[c], d_x_[c - 1] = d_x_[c], d_w_[c - 1] = d_w_[c];
        spanning_[c - 1] = spanning_[c];
      }
      d_q_[kBlocks - 1] = gradients.q, d_w_[kBlocks - 1] = gradients.w;
    }
  }

 private:
  static constexpr int kLevels = BlockDecay::kLevels;

  /// For each key, over the lane's own tokens.
  QDELTA_DEVICE static Block sums_in_lane(const Block& block) {
    const Block pairs = Runs{2}.sums(block);
    return pairs + Runs{8}.neighbour(pairs);
  }

  QDELTA_DEVICE static Patch<float> operand(const Block& block, int half) {
    Patch<float> patch;
#pragma unroll
    for (int e = 0; e < 4; ++e) patch[e] = rounded_for_tf32(block[4 * half + e]);
    return patch;
  }

  /// Adds the pairs of tokens that lie in different blocks.
  template <class Chunk>
  QDELTA_DEVICE void join_blocks(const Chunk& chunk) {
    Block through = this->g_s_;  // the terms that begin before a block and end after the chunk
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const BlockDecay decay(chunk.alpha(b));
      total_[b] = decay.total;
      spanning_[b] = through = through * decay.total;
#pragma unroll
      for (int c = 0; c < b; ++c) spanning_[c] = spanning_[c] * decay.total;
      if (b + 1 == kBlocks) break;
      const Block w = chunk.vectors(b).w * decay.suffix[kLevels];
      through = through + sums_in_lane(w * d_w_[b]);
#pragma unroll
      for (int half = 0; half < 2; ++half) writes_[b][half] = operand(w, half);
    }
#pragma unroll
    for (int b = kBlocks - 1; b > 0; --b) {
      __syncwarp();  // or the compiler would keep the inputs in registers from above
      const Block prefix = BlockDecay(chunk.alpha(b)).prefix[kLevels];
      const TermVectors own = chunk.vectors(b);
      join_earlier_blocks(b, own.q * prefix, own.x * prefix);
    }
  }

  /// With q and x decayed from the start of block b. The farthest block comes first.
  QDELTA_DEVICE void join_earlier_blocks(int b, const Block& q, const Block& x) {
#pragma unroll
    for (int c = 0; c < b; ++c) {
      Block spanning = sums_in_lane(with_x(q * d_q_[b], x * d_x_[b]));
#pragma unroll
      for (int between = c; between < b; ++between) spanning = spanning * total_[between];
      spanning_[c] = spanning_[c] + spanning;
      d_q_[b] = d_q_[b] * total_[c];
      d_x_[b] = d_x_[b] * total_[c];
      d_w_[c] = d_w_[c] * total_[b];
#pragma unroll
      for (int halves = 0; halves < 4; ++halves) {
        const int own = halves % 2;
        const int other = halves / 2;
        this->add_pairs(16 * b + 8 * own, 16 * c + 8 * other, operand(q, own), operand(x, own),
                        writes_[c][other]);
      }
    }
  }

  /// Adds the pairs within block b, which is at place 0.
  QDELTA_DEVICE TermGradients finish_block(int b, const BlockDecay& decay, const TermVectors& own) {
    const TokenPairs pairs = this->pairs_.from(16 * b, 16 * b);
    const float sums[] = {warp_sum<4>(spanning_[0][0]), warp_sum<4>(spanning_[0][2])};
    Block d_g = Block::of([&](int e) { return sums[e / 2 % 2]; });
#pragma unroll
    for (int level = kLevels - 1; level >= 0; --level) {
      d_g = d_g + join_runs(pairs, level, decay, own);
    }
    const Block diagonal = pairs.diagonal();
    const Block d_q = decay.prefix[0] * d_q_[0];
    const Block d_x = decay.prefix[0] * d_x_[0];
    return {d_q + diagonal * own.w, d_x, d_w_[0] + diagonal * own.q,
            d_g + with_x(own.q * d_q, own.x * d_x)};
  }

  /// Returns the terms that span all of a token's run, but not all of its neighbour too.
  QDELTA_DEVICE Block join_runs(TokenPairs pairs, int level, const BlockDecay& decay,
                                const TermVectors& own) {
    const Runs runs{1 << level};
    const Block& neighbour = decay.neighbour[level];
    const Block factor = runs.select(decay.prefix[level], decay.suffix[level]);
    const Block q_or_w = runs.select(own.q, own.w) * factor;
    const Block x = runs.select(own.x * factor, Block{});
    const Block terms = with_x(q_or_w * runs.select(d_q_[0], d_w_[0]), x * d_x_[0]);
    d_q_[0] = d_q_[0] * runs.select(neighbour, Block::filled(1));
    d_x_[0] = d_x_[0] * runs.select(neighbour, Block::filled(1));
    d_w_[0] = d_w_[0] * runs.select(Block::filled(1), neighbour);
#pragma unroll
    for (int half = runs.size / 8; half < 2; ++half) {
      const int other = half - runs.size / 8;
      this->add_pairs(pairs, 8 * half, 8 * other, operand(q_or_w, half), operand(x, half),
                      operand(q_or_w, other), [&](int later, int earlier) {
                        return ((later ^ earlier) & -runs.size) == runs.size &&
                               (later & runs.size) != 0;
                      });
    }
    return runs.neighbour(runs.sums(terms) * neighbour);
  }

  Patch<float> writes_[kBlocks - 1][2];  ///< w, decayed to the end of its block
  // These have one value for each key.
  Block total_[kBlocks];     ///< the decay over a block
  Block spanning_[kBlocks];  ///< this lane's part of the terms that span all of a block
};

}  // namespace qdelta::detail::gpu
