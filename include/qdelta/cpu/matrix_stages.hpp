// A chunk's stages for the chunk loop, with the long products in bf16 on a matrix unit.
#pragma once

#include <utility>

#include "qdelta/cpu/panel.hpp"
#include "qdelta/cpu/rounded_chunk.hpp"

namespace qdelta::detail::cpu {

/// The products with the state and the Gram matrix take operands rounded to bf16, and sum in f32.
/// The state, the solve and the sums over a chunk's own tokens stay in f32, as in `PanelStages`.
///
/// Moving a state through L1 takes longer than its products. So a chunk leaves its K̂ᵀ Z pending,
/// and the next adds that just before it reads the panel, which then makes one trip and not two.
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
  MatrixStages(Chunk<S>& chunk, const Problem& problem, Index heads, Arena& arena,
               Prefetcher& prefetcher)
      : problem_(problem),
        chunk_(chunk),
        rounded_(problem, arena),
        within_(chunk, problem, prefetcher),
        prefetcher_(prefetcher),
        keys_(problem.shape.key_dim),
        padded_keys_(round_up(keys_, kBlock)),
        right_{arena.take<float>(padded_keys_ * kHalf), kBlock},
        sums_{arena.take<float>(2 * kBlock * kBlock), kBlock},
        kept_keys_(arena.take<float>((heads + 1) * padded_keys_ * kHalf)),
        heads_(heads) {}

  /// A panel has whole blocks of keys, and then the pending Z in bf16.
  static Index panel_rows(Index keys) { return round_up(keys, kBlock) + kHalf; }

  /// The types of v and of the output that the stages work on in the caller's memory.
  static bool takes(DType dtype) { return dtype == DType::f32 || dtype == DType::bf16; }

  /// `member` is the head's place in the task.
  void prepare(const Packing<S>& packing, Tokens tokens, Index head, Index query_in_group,
               Index member) {
    bool new_keys = query_in_group == 0;
    if (chunk_.per_key()) {
      chunk_.prepare(packing, tokens, head, query_in_group);
      rounded_.round(chunk_);
      if (new_keys) rounded_.keys_to_right(tokens.count, right_);
    } else {
      const Unpacked missing = packing.claim(problem_, tokens, head, query_in_group);
      new_keys = missing.k >= 0;
      products_.keep_awake();
      if (missing.gram) {  // e_i·k_j and q_i·k_j
        rounded_.read(tokens, missing);
        rounded_.keys_to_right(tokens.count, right_);
        multiply_with_pairs(tokens.count, packing.gram);
      }
      chunk_.prepare_around_gram(packing, tokens, head);
    }
    if (new_keys) {
      newest_keys_ = newest_keys_ == heads_ ? 0 : newest_keys_ + 1;
      rounded_.right_to_left(right_, transposed_keys(newest_keys_));
    }
    products_.keep_awake();
    earlier_keys_ = std::exchange(pending_keys_[member], nullptr);
    decays_state_ = query_in_group + 1 == problem_.query_group_size();
    if (decays_state_) pending_keys_[member] = transposed_keys(newest_keys_).data;
  }

  void solve_and_read(Panel state, const Block& v, Rows<float> z, const MutableBlock& out) {
    multiply_with_state(state);
    for (Index at = 0; at < kBlock; at += kTileWidth<S>) {
      within_.solve_and_read(reads_from(at), Values(v, at, prefetcher_), z.from(0, at),
                             Output(out, at, prefetcher_));
    }
  }

  void read(Panel state, Rows<float> z, const MutableBlock& out) {
    multiply_with_state(state);
    for (Index at = 0; at < kBlock; at += kTileWidth<S>) {
      within_.read(reads_from(at), z.from(0, at), Output(out, at, prefetcher_));
    }
  }

  /// Keeps the rows D_Cj z_j of the pending product.
  void update_state(Panel state, Rows<float> z) const {
    const float* until_end = chunk_.until_end;
    pair_rows(
        chunk_.count, kHalf, state.rows(padded_keys_), [](Index) {},
        [&](Index j, Index at)
            QDELTA_INLINE_LAMBDA { return Vec(until_end[j]) * S::load(z[j] + at); });
  }

  /// Adds what is pending, so that the state can be read from outside.
  void complete(const PanelState<S, kPanelVectors>& state, Index width, Index member) {
    float* keys = std::exchange(pending_keys_[member], nullptr);
    for (Index column = 0; column < width; column += kBlock) add_pending(keys, state.panel(column));
  }

  /// How often the stages run the prefetcher on one panel.
  [[nodiscard]] static Index prefetch_steps(Index rows) { return rows / (2 * kTokensPerStep); }

 private:
  static constexpr Index kTokensPerStep = 2;

  /// A strip of two vectors of a block in f32 or bf16, which is converted in registers. The solve
  /// leaves the cache idle, so each row also brings a later one into L1, and stores run the
  /// prefetcher.
  template <class Void>
  class Strip {
   public:
    QDELTA_CPU_INLINE Strip(const BasicBlock<Void>& block, Index column, Prefetcher& prefetcher)
        : data_(static_cast<Byte*>(block.some_columns(column, kTileWidth<S>).data)),
          row_bytes_(block.row_stride * size_of(block.dtype)),
          is_bf16_(block.dtype == DType::bf16),
          prefetcher_(prefetcher) {}

    QDELTA_CPU_INLINE void load(Index row, Vec (&to)[2]) const {
      const void* from = data_ + row * row_bytes_;
      fetch_to_l1(address_of(from) + kRowsAhead * row_bytes_);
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
      fetch_to_l1(address_of(to) + kRowsAhead * row_bytes_);
      if (row % kTokensPerStep == kTokensPerStep - 1) prefetcher_.step();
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
    static constexpr Index kRowsAhead = 4;

    Byte* data_;
    Index row_bytes_;
    bool is_bf16_;
    Prefetcher& prefetcher_;
  };
  using Values = Strip<const void>;
  using Output = Strip<void>;

  /// The solve takes longer than the unit stays awake, and its later tiles take the longest.
  struct DuringSolve {
    Products& products;

    QDELTA_CPU_INLINE void operator()(Index token) const {
      if (token == 12 || token >= 20) products.keep_awake();
    }
  };

  [[nodiscard]] StateReads<float, DuringSolve> reads_from(Index column) {
    return {sums_.from(0, column), {products_}};
  }

  [[nodiscard]] Rows<float> transposed_keys(Index entry) const {
    return {kept_keys_ + entry * padded_keys_ * kHalf, kHalf};
  }

  /// Makes a right operand, `depth` rows of pairs, from the `count` rows that `get(row, column)`
  /// gives and zeros after them. `meanwhile(j)` comes before row j of the result.
  template <class Meanwhile, class Get>
  static QDELTA_CPU_INLINE void pair_rows(Index count, Index depth, Rows<float> to,
                                          const Meanwhile& meanwhile, const Get& get) {
    for (Index j = 0; j < count / 2; ++j) {
      meanwhile(j);
      QDELTA_UNROLL
      for (Index at = 0; at < kBlock; at += kLanes) {
        S::store(to[j] + at, Products::pair_lanes(get(2 * j, at), get(2 * j + 1, at)));
      }
    }
    for (Index j = count / 2; j < depth; ++j) {
      for (Index at = 0; at < kBlock; at += kLanes) {
        S::store(to[j] + at,
                 Products::pair_lanes(2 * j < count ? get(2 * j, at) : S::zero(), S::zero()));
      }
    }
  }

  /// S += K̂ᵀ Z, unless `keys` is null.
  QDELTA_CPU_INLINE void add_pending(float* keys, Panel state) {
    if (keys == nullptr) return;
    products_.add_shallow_product({keys, kHalf}, state.rows(padded_keys_), keys_, state.rows());
  }

  /// Forms E S and Q S. For the last query head of a group, it leaves Γ_C S in the state's place.
  void multiply_with_state(Panel state) {
    add_pending(earlier_keys_, state);
    const StateDecay<S>& decay = chunk_.state_decay;
    const float* factor = decay.is_split ? decay.factor : decay.whole;
    if (decays_state_ && !decay.is_split) {
      round_state(state,
                  [factor](Index d, Vec s) QDELTA_INLINE_LAMBDA { return Vec(factor[d]) * s; });
    } else if (decays_state_) {
      round_state(state, [factor, excess = decay.excess](Index d, Vec s) QDELTA_INLINE_LAMBDA {
        return S::fma(Vec(factor[d]), s, Vec(excess[d]) * s);
      });
    } else {
      round_state(state, [](Index, Vec s) QDELTA_INLINE_LAMBDA { return s; });
    }
    multiply_with_pairs(chunk_.count, sums_);
  }

  /// Makes the state the right operand, and replaces each s of row d by `replace(d, s)`.
  template <class Replace>
  QDELTA_CPU_INLINE void round_state(Panel state, const Replace& replace) {
    const auto meanwhile = [&](Index j) QDELTA_INLINE_LAMBDA {
      if (j > 0 && j % kHalf == 0) products_.keep_awake();
    };
    pair_rows(keys_, padded_keys_ / 2, {right_.data, kBlock}, meanwhile,
              [&](Index d, Index at) QDELTA_INLINE_LAMBDA {
                const Vec s = S::load(state[d] + at);
                S::store(state[d] + at, replace(d, s));
                return s;
              });
  }

  void multiply_with_pairs(Index tokens, Rows<float> to) {
    for (Index row = 0; row < 2 * tokens; row += kBlock) {
      products_.multiply(rounded_.pairs.from(row), right_, min_of(2 * tokens - row, kBlock),
                         ceil_div(keys_, 2), to.from(row));
    }
  }

  Products products_;
  const Problem& problem_;
  Chunk<S>& chunk_;
  RoundedChunk<S, Products> rounded_;
  PanelStages<S> within_;
  Prefetcher& prefetcher_;
  Index keys_;
  Index padded_keys_;  ///< to whole blocks
  Rows<float> right_;  ///< K/2 × 32 pairs: a panel of the state, or the keys
  Rows<float> sums_;   ///< 2C × 32

  // A circular buffer of K̂ᵀ in bf16. Heads may share an entry, and each needs its own for as long
  // as the others take to start a chunk.
  float* kept_keys_;
  Index heads_;
  Index newest_keys_ = 0;
  float* pending_keys_[kMostHeadsTogether] = {};  ///< for each head, or null if nothing is pending

  // For the head and the query head that have been prepared:
  float* earlier_keys_ = nullptr;  ///< of the product that is still to be added, or null
  bool decays_state_ = false;
};

}  // namespace qdelta::detail::cpu
