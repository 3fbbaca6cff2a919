// A chunk's stages for the chunk loop, with the long products in bf16 on a matrix unit.
#pragma once

#include "qdelta/cpu/panel.hpp"

namespace qdelta::detail::cpu {

/// The products with the state and the Gram matrix take operands rounded to bf16, and sum in f32.
/// The state, the solve and the sums over a chunk's own tokens stay in f32, as in `PanelStages`.
///
/// `Tiles` has the members of `AmxTiles`. It multiplies pairs of numbers, and any pairing does
/// that both operands share: here, term d of a block of 32 goes with term d + 16.
template <class S, class Tiles>
class MatrixStages {
  using Vec = typename S::Vec;
  static constexpr int kLanes = S::kLanes;
  static constexpr Index kBlock = kMatrixChunk;
  static constexpr Index kHalf = kBlock / 2;

 public:
  static constexpr int kPanelVectors = kBlock / kLanes;

 private:
  using Panel = cpu::Panel<S, kPanelVectors>;

 public:
  /// The problem's chunk size has to be `kMatrixChunk`.
  MatrixStages(Chunk<S>& chunk, const Problem& problem, Arena& arena, Prefetcher& prefetcher)
      : chunk_(chunk),
        within_(chunk, problem, prefetcher),
        prefetcher_(prefetcher),
        keys_(problem.shape.key_dim),
        key_width_(round_up(keys_, kLanes)),
        padded_keys_(round_up(keys_, kBlock)),
        pairs_(arena.take_rows<float>(2 * kBlock, padded_keys_ / 2)),
        keys_t_{arena.take<float>(padded_keys_ * kHalf), kHalf},
        spare_(arena.take_rows<float>(kBlock, padded_keys_)),
        right_{arena.take<float>(padded_keys_ * kHalf), kBlock},
        sums_{arena.take<float>(2 * kBlock * kBlock), kBlock} {}

  void prepare(const Packing<S>& packing, Tokens tokens, Index head, Index query_in_group) {
    chunk_.prepare(packing, tokens, head, query_in_group, [this] {
      round_operands();
      form_gram();
    });
    if (chunk_.per_key()) round_operands();
  }

  void solve_and_read(Panel state, Rows<const float> v, Rows<float> z, Rows<float> out) {
    multiply_with_state(state);
    for (Index at = 0; at < kBlock; at += kTileWidth<S>) {
      within_.solve_and_read(StateReads<float>{sums_.from(0, at)}, v.from(0, at), z.from(0, at),
                             out.from(0, at));
    }
  }

  void read(Panel state, Rows<float> z, Rows<float> out) {
    multiply_with_state(state);
    for (Index at = 0; at < kBlock; at += kTileWidth<S>) {
      within_.read(StateReads<float>{sums_.from(0, at)}, z.from(0, at), out.from(0, at));
    }
  }

  /// S = Γ_C S + K̂ᵀ Z. The unit works on one block of keys while the vectors add the one before.
  void update_state(Panel state, Rows<float> z) {
    const float* until_end = chunk_.until_end;
    pair_rows(0, chunk_.count, kBlock, right_, [&](Index j, Index at) QDELTA_INLINE_LAMBDA {
      return Vec(until_end[j]) * S::load(z[j] + at);
    });
    const auto sums_of = [&](Index d) { return sums_.from(d % (2 * kBlock)); };
    for (Index d = 0; d <= padded_keys_; d += kBlock) {
      if (d < padded_keys_) multiply(keys_t_.from(d), right_, kHalf, sums_of(d));
      if (d > 0) decay_and_add(state, d - kBlock, sums_of(d - kBlock));
    }
  }

  /// How often the stages run the prefetcher on one panel.
  [[nodiscard]] Index prefetch_steps(Index rows) const {
    return ceil_div(keys_, kRowsPerPrefetch) + rows / kTileRows<S>;
  }

 private:
  static constexpr Index kRowsPerPrefetch = 4;

  /// A block of 32 × 32 sums, each over `depth` pairs.
  QDELTA_CPU_INLINE void multiply(Rows<float> left, Rows<float> right, Index depth,
                                  Rows<float> to) {
    tiles_.template zero<0>();
    tiles_.template zero<1>();
    tiles_.template zero<2>();
    tiles_.template zero<3>();
    for (Index d = 0; d < depth; d += kHalf) {
      tiles_.template load<4>(left.from(0, d));
      tiles_.template load<6>(right.from(d, 0));
      tiles_.template add_product<0, 4, 6>();
      tiles_.template load<7>(right.from(d, kHalf));
      tiles_.template add_product<1, 4, 7>();
      tiles_.template load<5>(left.from(kHalf, d));
      tiles_.template add_product<2, 5, 6>();
      tiles_.template add_product<3, 5, 7>();
    }
    tiles_.template store<0>(to);
    tiles_.template store<1>(to.from(0, kHalf));
    tiles_.template store<2>(to.from(kHalf, 0));
    tiles_.template store<3>(to.from(kHalf, kHalf));
  }

  /// Makes 16 rows of pairs from the 32 rows after `first`, which `get(row, column)` gives. Rows
  /// from `end` on are zero.
  template <class Get>
  static QDELTA_CPU_INLINE void pair_rows(Index first, Index end, Index width, Rows<float> to,
                                          const Get& get) {
    if (first + kBlock <= end) {
      for (Index j = first; j < first + kHalf; ++j) {
        QDELTA_UNROLL_BY_4
        for (Index at = 0; at < width; at += kLanes) {
          S::store(to[j - first] + at, Tiles::pair_up(get(j, at), get(j + kHalf, at)));
        }
      }
      return;
    }
    for (Index j = 0; j < kHalf; ++j) {
      const Index low = first + j;
      const Index high = low + kHalf;
      for (Index at = 0; at < width; at += kLanes) {
        S::store(to[j] + at, Tiles::pair_up(low < end ? get(low, at) : S::zero(),
                                            high < end ? get(high, at) : S::zero()));
      }
    }
  }

  /// Makes pairs along each of some rows over the keys.
  void pair_columns(Rows<float> from, Index rows, Rows<float> to) const {
    const Index width = key_width_;
    const Index padded = padded_keys_;
    for (Index d = 0; d < padded / 2; d += kLanes) {
      const Index low = d / kHalf * kBlock + d % kHalf;
      const Index high = low + kHalf;
      for (Index row = 0; row < rows; ++row) {
        S::store(to[row] + d, Tiles::pair_up(low < width ? S::load(from[row] + low) : S::zero(),
                                             high < width ? S::load(from[row] + high) : S::zero()));
      }
    }
  }

  /// The left operands of the products with S and with Z.
  void round_operands() {
    pair_columns(chunk_.decayed_pairs, 2 * chunk_.count, pairs_);
    const Rows<float> keys = chunk_.decayed_keys;
    pair_rows(0, chunk_.count, key_width_, spare_,
              [&](Index j, Index at) QDELTA_INLINE_LAMBDA { return S::load(keys[j] + at); });
    Pack<S>::transpose(spare_, kHalf, key_width_, keys_t_);
  }

  /// e_i·k_j and q_i·k_j
  void form_gram() {
    pair_columns(chunk_.keys, chunk_.count, spare_);
    Pack<S>::transpose(spare_, chunk_.count, padded_keys_ / 2, right_);
    multiply_with_pairs(chunk_.gram);
  }

  /// E S and Q S
  void multiply_with_state(Panel state) {
    for (Index d = 0; d < padded_keys_; d += kBlock) {
      pair_rows(d, keys_, kBlock, right_.from(d / 2),
                [&](Index key, Index at) QDELTA_INLINE_LAMBDA { return S::load(state[key] + at); });
    }
    multiply_with_pairs(sums_);
  }

  void multiply_with_pairs(Rows<float> to) {
    for (Index row = 0; row < 2 * chunk_.count; row += kBlock) {
      multiply(pairs_.from(row), right_, padded_keys_ / 2, to.from(row));
    }
  }

  /// For a block of keys from `first`.
  QDELTA_CPU_INLINE void decay_and_add(Panel state, Index first, Rows<float> update) const {
    const StateDecay<S>& decay = chunk_.state_decay;
    const float* factor = decay.is_split ? decay.factor : decay.whole;
    const float* excess = decay.is_split ? decay.excess : nullptr;
    for (Index d = first, end = min_of(first + kBlock, keys_); d < end; ++d) {
      if (d % kRowsPerPrefetch == 0) prefetcher_.step();
      QDELTA_UNROLL
      for (int at = 0; at < kBlock; at += kLanes) {
        const Vec old = S::load(state[d] + at);
        Vec sum = S::load(update[d - first] + at);
        if (excess != nullptr) sum = S::fma(Vec(excess[d]), old, sum);
        S::store(state[d] + at, S::fma(Vec(factor[d]), old, sum));
      }
    }
  }

  Tiles tiles_;
  Chunk<S>& chunk_;
  PanelStages<S> within_;
  Prefetcher& prefetcher_;
  Index keys_;
  Index key_width_;
  Index padded_keys_;  ///< to whole blocks

  // These four hold a pair of bf16 in the place of each float.
  Rows<float> pairs_;   ///< 2C × K/2: `Chunk::decayed_pairs`
  Rows<float> keys_t_;  ///< K × C/2: `Chunk::decayed_keys`, transposed
  Rows<float> spare_;
  Rows<float> right_;  ///< K/2 × 32: a panel of the state, the keys transposed, or a panel of Z
  Rows<float> sums_;   ///< 2C × 32
};

}  // namespace qdelta::detail::cpu
