// The part of a chunk that depends on the state, on a panel of 32 columns and a matrix unit.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "qdelta/cpu/matrix_chunk.hpp"
#include "qdelta/cpu/state.hpp"

namespace qdelta::detail::cpu {

/// Every product takes operands rounded to bf16, and sums in f32. The state stays in f32.
template <class S, class Products>
class MatrixPanelStages {
  using Vec = typename S::Vec;
  static constexpr int kLanes = S::kLanes;
  static constexpr Index kBlock = kMatrixChunk;
  static constexpr Index kHalf = kBlock / 2;

 public:
  using Panel = cpu::Panel<S, kBlock / kLanes>;
  using Operands = MatrixChunk<S, Products>;

  MatrixPanelStages(const Problem& problem, Arena& arena, Products& products,
                    Prefetcher& prefetcher)
      : products_(products),
        prefetcher_(prefetcher),
        keys_(problem.shape.key_dim),
        depth_(round_up(keys_, kBlock) / 2),
        scale_(static_cast<float>(problem.scale)),
        right_{arena.take<float>((depth_ + kHalf) * kBlock)},
        sums_{arena.take<float>(3 * kBlock * kBlock)},
        written_{arena.take<float>(kBlock * kBlock)} {}

  // Memory that is free between calls of `run`.
  [[nodiscard]] Rows<float> spare_pairs() const { return right_.rows(); }  ///< K/2 × C
  [[nodiscard]] Rows<float> spare_sums() const { return sums_.rows(); }    ///< 2C × C
  /// C/2 × C, for residuals that no other query head needs.
  [[nodiscard]] Rows<float> own_residuals() const { return written_.rows(kHalf); }

  // How often each kind of run steps the prefetcher.
  [[nodiscard]] Index prefetch_steps() const { return (keys_ + 3 * kBlock) / kRowsPerStep; }
  [[nodiscard]] Index joined_prefetch_steps() const { return (keys_ + 7 * kBlock) / kRowsPerStep; }

  /// `residuals` gets R = V − X̄ S in bf16, and has it already if `v` is absent.
  void run(const Operands& operands, Panel state, const Block& v, Rows<float> residuals,
           const MutableBlock& out, bool updates) {
    round_state(operands.chunk.state_decay, state, updates);
    solve_and_read(operands, ceil_div(keys_, 2), v, residuals, out, updates);
    if (!updates) return;
    round_corrections(operands.chunk.count, 1, written_.rows());
    products_.add_product(operands.rounded.transposed_keys, written_.rows(), keys_, kHalf,
                          state.rows());
  }

  /// Two chunks, for which the state is rounded and updated once. With Ẑ the decayed Z, the state
  /// between them is Γ₁ (S + K₁ᵀ Ẑ₁ / Γ₁). So the second reads S and Ẑ₁ / Γ₁ in one product, and
  /// its `since_start` has to include Γ₁. `decay` is Γ₁ Γ₂.
  void run_joined(const Operands& first, const Operands& second, const StateDecay<S>& decay,
                  Panel state, const Block& v, const MutableBlock& out) {
    round_state(decay, state, true);
    solve_and_read(first, depth_, v, own_residuals(), out, true);
    round_corrections(kBlock, 1 / first.chunk.state_decay.whole[0], right_.rows(depth_));
    round_corrections(kBlock, second.chunk.state_decay.whole[0], written_.rows());
    solve_and_read(second, depth_ + kHalf, v.some_rows(kBlock, kBlock), own_residuals(),
                   out.some_rows(kBlock, kBlock), true);
    round_corrections(second.chunk.count, 1, written_.rows(kHalf));
    products_.add_product(first.rounded.transposed_keys, written_.rows(), keys_, kBlock,
                          state.rows());
  }

 private:
  static constexpr Index kRowsPerStep = 8;
  /// The rows of v and of the output may all fall in one set of L1, so few can be fetched early.
  static constexpr Index kRowsAhead = 4;

  // Blocks of C × 32 sums.
  [[nodiscard]] Panel erased() const { return sums_; }                ///< E S, and then Ẑ
  [[nodiscard]] Panel read() const { return {sums_[kBlock]}; }        ///< Q S
  [[nodiscard]] Panel within() const { return {sums_[2 * kBlock]}; }  ///< scale · P Z

  /// Writes the output from `depth` rows of the right operand. With `updates`, it also forms Ẑ.
  void solve_and_read(const Operands& operands, Index depth, const Block& v, Rows<float> residuals,
                      const MutableBlock& out, bool updates) {
    const Chunk<S>& chunk = operands.chunk;
    const auto& rounded = operands.rounded;
    const auto& weights = operands.weights;
    if (v && chunk.erases()) {
      products_.multiply(rounded.erasing, right_.rows(), chunk.count, depth, erased().rows());
    }
    products_.multiply(rounded.reading, right_.rows(), chunk.count, depth, read().rows());
    if (v && v.dtype == DType::bf16) {
      form_residuals(chunk, v.as<const bf16>(), residuals);
    } else if (v) {
      form_residuals(chunk, v.as<const float>(), residuals);
    }
    products_.multiply_lower(weights.to_output, 1, residuals, within().rows());
    if (updates) {
      products_.multiply_lower(weights.to_state, weights.state_parts, residuals, erased().rows());
    }
    if (!is_finite(within()[chunk.count - 1])) redo_causally(weights.to_output, residuals);
    write_output(chunk, out);
    products_.keep_awake();
  }

  /// Makes factor · Ẑ a right operand.
  void round_corrections(Index count, float factor, Rows<float> to) const {
    pair_rows(count, to, [factor, z = erased()](Index j, Index at) QDELTA_INLINE_LAMBDA {
      return Vec(factor) * S::load(z[j] + at);
    });
  }

  /// Makes a block of a right operand from the `count` rows that `get(row, column)` gives, and
  /// zeros after them.
  template <class Get>
  QDELTA_CPU_INLINE void pair_rows(Index count, Rows<float> to, const Get& get) const {
    for (Index j = 0; j < count / 2; ++j) {
      if (j % (kRowsPerStep / 2) == 0) prefetcher_.step();
      QDELTA_UNROLL
      for (Index at = 0; at < kBlock; at += kLanes) {
        S::store(to[j] + at, Products::pair_lanes(get(2 * j, at), get(2 * j + 1, at)));
      }
    }
    for (Index j = count / 2; j < kHalf; ++j) {
      for (Index at = 0; at < kBlock; at += kLanes) {
        S::store(to[j] + at,
                 Products::pair_lanes(2 * j < count ? get(2 * j, at) : S::zero(), S::zero()));
      }
    }
  }

  /// Makes the state the right operand. With `decays`, Γ_C S takes its place.
  void round_state(const StateDecay<S>& decay, Panel state, bool decays) {
    const float* factor = decay.is_split ? decay.factor : decay.whole;
    if (!decays) {
      round_state_and(state, [](Index, Vec, float*) QDELTA_INLINE_LAMBDA {});
    } else if (!decay.is_split) {
      round_state_and(state, [factor](Index d, Vec s, float* place)
                                 QDELTA_INLINE_LAMBDA { S::store(place, Vec(factor[d]) * s); });
    } else {
      const float* excess = decay.excess;
      round_state_and(state, [factor, excess](Index d, Vec s, float* place) QDELTA_INLINE_LAMBDA {
        S::store(place, S::fma(Vec(factor[d]), s, Vec(excess[d]) * s));
      });
    }
  }

  /// Also calls `visit(d, s, place)` for each vector s of row d.
  template <class Visit>
  QDELTA_CPU_INLINE void round_state_and(Panel state, const Visit& visit) {
    for (Index first = 0; first < keys_; first += kBlock) {
      products_.keep_awake();
      pair_rows(min_of(kBlock, keys_ - first), right_.rows(first / 2),
                [=](Index d, Index at) QDELTA_INLINE_LAMBDA {
                  const Vec s = S::load(state[first + d] + at);
                  visit(first + d, s, state[first + d] + at);
                  return s;
                });
    }
  }

  /// R = V − Γ (E S + Diag(λ) Q S). `v` may be where `to` is.
  template <class Stored>
  void form_residuals(const Chunk<S>& chunk, Rows<const Stored> v, Rows<float> to) const {
    const float* gamma = chunk.since_start;
    const float* lambda = chunk.lambda;
    const bool erases = chunk.erases();
    const Index ahead = kRowsAhead * v.stride * Index{sizeof(Stored)};
    pair_rows(chunk.count, to,
              [=, e = erased(), q = read()](Index i, Index at) QDELTA_INLINE_LAMBDA {
                if (at * sizeof(Stored) % Arena::kLine == 0)
                  fetch_to_l1(address_of(v[i] + at) + ahead);
                const Vec value = Convert<S>::load(v[i] + at);
                if (!erases) return value;
                Vec sum = S::load(e[i] + at);
                if (lambda != nullptr) sum = S::fma(Vec(lambda[i]), S::load(q[i] + at), sum);
                return S::fma(-Vec(gamma[i]), sum, value);
              });
  }

  static QDELTA_CPU_INLINE bool is_finite(const float* row) {
    Vec total = S::zero();
    for (Index at = 0; at < kBlock; at += kLanes) total += S::load(row + at);
    return std::isfinite(S::sum(total));
  }

  /// The zeros above the diagonal of P T carry a NaN or an infinity in R back to earlier tokens. So
  /// this forms P Z again without such entries, and spoils each column from its first one on.
  QDELTA_NEVER_INLINE void redo_causally(Rows<float> to_output, Rows<float> residuals) {
    constexpr std::uint16_t kExponent = 0x7f80;
    alignas(Arena::kLine) float finite[kHalf * kBlock];
    Index first_spoiled[kBlock];
    for (Index column = 0; column < kBlock; ++column) {
      first_spoiled[column] = kBlock;
      for (Index i = kBlock - 2; i >= 0; i -= 2) {
        std::uint16_t pair[2];
        std::memcpy(pair, residuals[i / 2] + column, sizeof pair);
        for (int half = 1; half >= 0; --half) {
          if ((pair[half] & kExponent) != kExponent) continue;
          pair[half] = 0;
          first_spoiled[column] = i + half;
        }
        std::memcpy(finite + i / 2 * kBlock + column, pair, sizeof pair);
      }
    }
    products_.multiply_lower(to_output, 1, {finite, kBlock}, within().rows());
    for (Index column = 0; column < kBlock; ++column) {
      for (Index i = first_spoiled[column]; i < kBlock; ++i) within()[i][column] = NAN;
    }
  }

  /// O = scale · Γ Q S + scale · P Z
  void write_output(const Chunk<S>& chunk, const MutableBlock& out) const {
    const float scale = scale_;
    const float* gamma = chunk.since_start;
    const Panel from_state = read();
    const Panel from_chunk = within();
    const bool in_bf16 = out.dtype == DType::bf16;
    const Index row_bytes = out.row_stride * size_of(out.dtype);
    for (Index i = 0, count = chunk.count; i < count; ++i) {
      if (i % kRowsPerStep == 0) prefetcher_.step();
      auto* row = reinterpret_cast<float*>(static_cast<std::byte*>(out.data) + i * row_bytes);
      fetch_to_l1(address_of(row) + kRowsAhead * row_bytes);
      const auto get = [&, factor = Vec(scale * gamma[i])](Index at) QDELTA_INLINE_LAMBDA {
        return S::fma(factor, S::load(from_state[i] + at), S::load(from_chunk[i] + at));
      };
      QDELTA_UNROLL
      for (Index at = 0; at < kBlock; at += 2 * kLanes) {
        if (in_bf16) {
          const typename S::Register pairs = Products::pair_neighbours(get(at), get(at + kLanes));
          std::memcpy(reinterpret_cast<std::byte*>(row) + at * sizeof(bf16), &pairs, sizeof pairs);
        } else {
          S::store(row + at, get(at));
          S::store(row + at + kLanes, get(at + kLanes));
        }
      }
    }
  }

  Products& products_;
  Prefetcher& prefetcher_;
  Index keys_;
  Index depth_;  ///< pairs of keys, to whole blocks
  float scale_;
  Panel right_;    ///< K/2 × 32 pairs for the state, and C/2 × 32 for Ẑ₁ / Γ₁
  Panel sums_;     ///< 3C × 32
  Panel written_;  ///< C × 32 pairs: the Ẑ of up to two chunks
};

}  // namespace qdelta::detail::cpu
