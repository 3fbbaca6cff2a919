// A chunk's q, k and x rounded to bf16, as the left operands of its products.
#pragma once

#include "qdelta/cpu/chunk.hpp"
#include "qdelta/simd/pair_products.hpp"

namespace qdelta::detail::cpu {

/// Every `Rows<float>` here but `staged_` has two bf16 numbers in the place of each float.
template <class S, class Products>
class RoundedChunk {
  using Vec = typename S::Vec;
  static constexpr int kLanes = S::kLanes;
  static constexpr Index kBlock = kMatrixChunk;
  static constexpr Index kHalf = kBlock / 2;

 public:
  // The two halves of `Chunk::decayed_pairs`, each C × K/2. C/2 more columns follow, for their
  // products with the keys of the chunk before.
  Rows<float> erasing;
  Rows<float> reading;
  Rows<float> transposed_keys;  ///< K × C/2: `Chunk::decayed_keys`, in pairs of tokens

  RoundedChunk(const Problem& problem, Arena& arena, Rows<float> room_for_transposed_keys)
      : transposed_keys(room_for_transposed_keys),
        problem_(problem),
        operands_(problem),
        depth_(round_up(problem.shape.key_dim, kBlock) / 2),
        staged_(arena.take_rows<float>(kHalf, 2 * depth_)) {
    erasing = arena.take_rows<float>(kBlock, depth_ + kHalf);
    reading = arena.take_rows<float>(kBlock, depth_ + kHalf);
    const bool keys_apart = problem.x || problem.decay == Decay::per_key;
    keys_ = keys_apart ? arena.take_rows<float>(kBlock, depth_) : erasing;
  }

  /// Under one decay per head, from the call's tensors.
  void read(Tokens tokens, const Unpacked& heads) const {
    if (heads.k >= 0) read(problem_.k, tokens, heads.k, problem_.l2norm, keys_);
    if (heads.x >= 0) read(problem_.x, tokens, heads.x, false, erasing);
    if (heads.q >= 0) read(problem_.q, tokens, heads.q, problem_.l2norm, reading);
  }

  /// Under a decay per key, from the rows that have it in them.
  void round(const Chunk<S>& chunk) const {
    round(chunk.decayed_pairs.alternate(0), chunk.count, erasing);
    round(chunk.decayed_pairs.alternate(1), chunk.count, reading);
    round(chunk.decayed_keys, chunk.count, keys_);
  }

  /// Makes the keys a right operand, K/2 × C. Tokens from `count` on are zero.
  void keys_to_right(Index count, Rows<float> right) const {
    Pack<S>::fill(keys_.from(count), kBlock - count, depth_, 0);
    Pack<S>::transpose(keys_, kBlock, depth_, right);
  }

  /// Sets `transposed_keys` from that.
  void transpose_keys(Rows<float> right) const {
    const Rows<float> left = transposed_keys;
    for (Index d = 0, depth = depth_; d < depth; ++d) {
      for (Index at = 0; at < kHalf; at += kLanes) {
        Vec even = S::load(right[d] + 2 * at);
        Vec odd = S::load(right[d] + 2 * at + kLanes);
        Products::split_pairs(even, odd);
        S::store(left[2 * d] + at, even);
        S::store(left[2 * d + 1] + at, odd);
      }
    }
  }

  /// Sets the last columns from the earlier chunk's keys as a right operand. `sums` is scratch.
  void multiply_with_earlier_keys(Index count, Rows<float> right, Rows<float> sums,
                                  Products& products) const {
    for (const Rows<float> left : {erasing, reading}) {
      products.multiply(left, right, count, depth_, sums);
      for (Index row = 0; row < count; ++row) {
        for (Index at = 0; at < kHalf; at += kLanes) {
          const float* from = sums[row] + 2 * at;
          S::store(left[row] + depth_ + at,
                   Products::pair_neighbours(S::load(from), S::load(from + kLanes)));
        }
      }
    }
  }

 private:
  /// Half a chunk at a time goes through f32, so that it stays in L1.
  void read(const View& tensor, Tokens tokens, Index head, bool normalise, Rows<float> to) const {
    const Block given = token_block(tensor, tokens, head);
    const Index depth = depth_;
    if (!normalise && given.dtype == DType::bf16 && given.column_stride == 1 &&
        given.columns == 2 * depth) {
      const Rows<const bf16> from = given.as<const bf16>();
      for (Index row = 0; row < tokens.count; ++row) {
        for (Index d = 0; d < depth; d += kLanes) {
          std::memcpy(to[row] + d, from[row] + 2 * d, sizeof(Vec));
        }
      }
      return;
    }
    for (Index first = 0; first < tokens.count; first += kHalf) {
      const Tokens part{tokens.row, tokens.first + first, min_of(kHalf, tokens.count - first)};
      if (normalise) {
        operands_.read_normalised(tensor, part, head, staged_);
      } else {
        operands_.read_plain(tensor, part, head, staged_);
      }
      round(staged_, part.count, to.from(first));
    }
  }

  /// Pads each row with zeros to whole blocks.
  void round(Rows<float> from, Index rows, Rows<float> to) const {
    const Index width = operands_.key_width();
    const Index depth = depth_;
    for (Index row = 0; row < rows; ++row) {
      const auto get = [&](Index d) QDELTA_INLINE_LAMBDA {
        return d < width ? S::load(from[row] + d) : S::zero();
      };
      for (Index d = 0; d < depth; d += kLanes) {
        S::store(to[row] + d, Products::pair_neighbours(get(2 * d), get(2 * d + kLanes)));
      }
    }
  }

  const Problem& problem_;
  Operands<S> operands_;
  Index depth_;  ///< pairs in a row, to whole blocks
  Rows<float> staged_;
  Rows<float> keys_;  ///< C × K/2: `Chunk::decayed_keys`
};

}  // namespace qdelta::detail::cpu
