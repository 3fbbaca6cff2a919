// A chunk's stages for the chunk loop, with the long products in bf16 on a matrix unit.
#pragma once

#include "qdelta/cpu/panel.hpp"
#include "qdelta/simd/pair_products.hpp"

namespace qdelta::detail::cpu {

/// The products with the state and the Gram matrix take operands rounded to bf16, and sum in f32.
/// The state, the solve and the sums over a chunk's own tokens stay in f32, as in `PanelStages`.
///
/// `Products` has the members of `X86PairProducts`.
template <class S, class Products>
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

  /// The types of v and of the output that the stages work on in the caller's memory.
  static bool takes(DType dtype) { return dtype == DType::f32 || dtype == DType::bf16; }

  void solve_and_read(Panel state, const Block& v, Rows<float> z, const MutableBlock& out) {
    multiply_with_state(state);
    for (Index at = 0; at < kBlock; at += kTileWidth<S>) {
      within_.solve_and_read(StateReads<float>{sums_.from(0, at)}, Values(v, at), z.from(0, at),
                             Output(out, at));
    }
  }

  void read(Panel state, Rows<float> z, const MutableBlock& out) {
    multiply_with_state(state);
    for (Index at = 0; at < kBlock; at += kTileWidth<S>) {
      within_.read(StateReads<float>{sums_.from(0, at)}, z.from(0, at), Output(out, at));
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
      if (d < padded_keys_)
        products_.multiply(keys_t_.from(d), right_, min_of(keys_ - d, kBlock),
                           ceil_div(chunk_.count, 2), sums_of(d));
      if (d > 0) decay_and_add(state, d - kBlock, sums_of(d - kBlock));
    }
  }

  /// How often the stages run the prefetcher on one panel.
  [[nodiscard]] Index prefetch_steps(Index rows) const {
    return ceil_div(keys_, kRowsPerPrefetch) + rows / kTileRows<S>;
  }

 private:
  static constexpr Index kRowsPerPrefetch = 4;

  /// A strip of two vectors of a block in f32 or bf16, which is converted in registers.
  template <class Void>
  class Strip {
   public:
    QDELTA_CPU_INLINE Strip(const BasicBlock<Void>& block, Index column)
        : data_(static_cast<Byte*>(block.some_columns(column, kTileWidth<S>).data)),
          row_bytes_(block.row_stride * size_of(block.dtype)),
          is_bf16_(block.dtype == DType::bf16) {}

    QDELTA_CPU_INLINE void load(Index row, Vec (&to)[2]) const {
      const void* from = data_ + row * row_bytes_;
      if (is_bf16_) {
        to[0] = Convert<S>::load(static_cast<const bf16*>(from));
        to[1] = Convert<S>::load(static_cast<const bf16*>(from) + kLanes);
      } else {
        to[0] = S::load(static_cast<const float*>(from));
        to[1] = S::load(static_cast<const float*>(from) + kLanes);
      }
    }

    QDELTA_CPU_INLINE void store(Index row, const Vec (&from)[2]) const {
      void* to = data_ + row * row_bytes_;
      if (is_bf16_) {
        const typename S::Register pairs = Products::pair_neighbours(from[0], from[1]);
        std::memcpy(to, &pairs, sizeof pairs);
      } else {
        S::store(static_cast<float*>(to), from[0]);
        S::store(static_cast<float*>(to) + kLanes, from[1]);
      }
    }

   private:
    using Byte = typename BasicBlock<Void>::Byte;

    Byte* data_;
    Index row_bytes_;
    bool is_bf16_;
  };
  using Values = Strip<const void>;
  using Output = Strip<void>;

  /// Makes 16 rows of pairs from the 32 rows after `first`, which `get(row, column)` gives. Rows
  /// from `end` on are zero.
  template <class Get>
  static QDELTA_CPU_INLINE void pair_rows(Index first, Index end, Index width, Rows<float> to,
                                          const Get& get) {
    const Index whole = min_of((end - first) / 2, kHalf);
    for (Index j = 0; j < whole; ++j) {
      const Index row = first + 2 * j;
      QDELTA_UNROLL_BY_4
      for (Index at = 0; at < width; at += kLanes) {
        S::store(to[j] + at, Products::pair_lanes(get(row, at), get(row + 1, at)));
      }
    }
    for (Index j = whole; j < kHalf; ++j) {
      const Index row = first + 2 * j;
      for (Index at = 0; at < width; at += kLanes) {
        S::store(to[j] + at, Products::pair_lanes(row < end ? get(row, at) : S::zero(), S::zero()));
      }
    }
  }

  /// Makes pairs along each of some rows over the keys.
  void pair_columns(Rows<float> from, Index rows, Rows<float> to) const {
    const Index width = key_width_;
    const Index padded = padded_keys_;
    for (Index row = 0; row < rows; ++row) {
      const auto get = [&](Index d) QDELTA_INLINE_LAMBDA {
        return d < width ? S::load(from[row] + d) : S::zero();
      };
      for (Index d = 0; d < padded; d += 2 * kLanes) {
        S::store(to[row] + d / 2, Products::pair_neighbours(get(d), get(d + kLanes)));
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
    const bool among_pairs = chunk_.keys.data == chunk_.pairs.data;
    if (!among_pairs) pair_columns(chunk_.keys, chunk_.count, spare_);
    Pack<S>::transpose(among_pairs ? pairs_.alternate(0) : spare_, chunk_.count, padded_keys_ / 2,
                       right_);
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
    for (Index row = 0, rows = 2 * chunk_.count; row < rows; row += kBlock) {
      products_.multiply(pairs_.from(row), right_, min_of(rows - row, kBlock), ceil_div(keys_, 2),
                         to.from(row));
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

  Products products_;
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
