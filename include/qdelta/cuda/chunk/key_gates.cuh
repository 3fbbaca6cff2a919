// Reads a per-key g, 16 tokens by 16 keys at a time, and sums it over tokens on the tensor cores.
#pragma once

#include <numbers>

#include "qdelta/cuda/chunk/triangular_inverse.cuh"
#include "qdelta/cuda/common/gates.cuh"

namespace qdelta::detail::gpu {

/// By one warp: brings `rows` runs of `count` neighbouring elements into L2, or the start of
/// each if it is long.
QDELTA_DEVICE void prefetch_rows(const View& tensor, Index first, Index step, Index rows,
                                 Index count) {
  constexpr int kBytes = 64;  // that one prefetch is sure to bring
  constexpr int kMostBytes = 512;
  const auto size = static_cast<int>(size_of(tensor.dtype));
  const int bytes = min(static_cast<int>(count) * size, kMostBytes);
#pragma unroll 1
  for (int row = lane_id(); row < static_cast<int>(rows); row += kWarp) {
    const auto* const run =
        static_cast<const std::byte*>(tensor.data) + (first + row * step) * size;
#pragma unroll 1
    for (int byte = 0; byte < bytes; byte += kBytes) ptx::prefetch_l2(run + byte);
  }
}

/// By one warp, if g is contiguous along K.
QDELTA_DEVICE void prefetch_key_gates(const Problem& p, const Sequence& tokens, int head) {
  const View& g = p.log_decay.values;
  prefetch_rows(g, g.offset(tokens.row, tokens.begin, head), g.strides[1], tokens.length(),
                p.shape.key_dim);
}

/// log₂ α, as the right operand of a TF32 product. A lane has two keys of every fourth token.
struct LogDecays {
  float values[8];

  QDELTA_DEVICE static int token(int e) { return lane_id() % 4 + e / 2 * 4; }
  /// In this order, the sums come out in the layout of a `Block`.
  QDELTA_DEVICE static int key(int e) { return (lane_id() / 4 & 6) + (lane_id() & 4) * 2 + e % 2; }

  /// Two weighted sums for each token and key.
  struct Sums {
    Block own;      ///< Σ_j weight(i, j) · log₂ α_j, over the eight tokens among which i is
    Block half[2];  ///< Σ_j log₂ α_j over the first and the last eight, in every row
  };

  /// To 21 bits, for weights that are exact in TF32.
  template <class Weight>
  [[nodiscard]] QDELTA_DEVICE Sums sums(Weight weight) const {
    const Tf32Split g(Block::of([&](int e) { return values[e]; }));
    constexpr Word kOne = 0x3f800000;
    float of[2][2][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto at = [&](int e) { return bits_as<Word>(weight(Block::row(2 * half), token(e))); };
      const Word weights[] = {at(4 * half), kOne, at(4 * half + 2), kOne};
#pragma unroll
      for (int e = 4 * half; e < 4 * half + 2; ++e) {
        ptx::mma<float>(of[half][e % 2], weights, g.low[e], g.low[e + 2]);
        ptx::mma<float>(of[half][e % 2], weights, g.high[e], g.high[e + 2]);
      }
    }
    const auto total = [&](int half) {
      return Block::of([&](int e) { return of[half][e % 2][2 + e / 4]; });
    };
    return {Block::of([&](int e) { return of[e / 2 % 2][e % 2][e / 4]; }), {total(0), total(1)}};
  }

  /// α itself, for any g.
  [[nodiscard]] QDELTA_DEVICE Block alpha() const {
    constexpr float kVanishes = -256;  // an infinity would meet the zero weights
    LogDecays finite = *this;
#pragma unroll
    for (float& g : finite.values) g = g < kVanishes ? kVanishes : g;
    return finite.sums([](int i, int j) { return i == j ? 1.0F : 0.0F; }).own.exp2();
  }
};

/// One head's g in a chunk. Tokens and keys that do not exist have α = 1.
class KeyGates {
 public:
  /// Bits that are not yet converted. Two keys of 16 bits lie in one of their two elements.
  using Fetched = LogDecays;

  QDELTA_DEVICE KeyGates(const Problem& p, const Sequence& chunk, int head)
      : p_(p),
        g_(p.log_decay.values),
        first_(static_cast<const std::byte*>(g_.data) +
               size() * g_.offset(chunk.row, chunk.begin + LogDecays::token(0), head,
                                  LogDecays::key(0))),
        tokens_(static_cast<int>(chunk.length()) - LogDecays::token(0)),
        head_(head) {}

  /// From a tile that has the chunk's g as `as_16_bit_columns` gives it.
  template <class T>
  [[nodiscard]] QDELTA_DEVICE Fetched fetch_from(Tile<T> g, int subchunk, int key) const {
    const int own = size() == 4 ? 2 * LogDecays::key(0) : LogDecays::key(0) & ~3;
    Fetched bits;
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
      const auto word = *reinterpret_cast<const float2*>(
          g.at(16 * subchunk, key * size() / 2, LogDecays::token(e), own));
      bits.values[e] = word.x, bits.values[e + 1] = word.y;
    }
    return bits;
  }

  /// For any strides.
  [[nodiscard]] QDELTA_DEVICE Fetched fetch_singly(int subchunk, int key) const {
    Fetched bits;
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
      const auto at = [&](int k) -> Bits {
        const bool exists = token(subchunk, e) < tokens_with(key);
        return exists ? fetch(first_, g_.dtype, g_.offset(0, token(subchunk, e), 0, k)) : 0;
      };
      const Bits first = at(key), second = at(key + 1);
      bits.values[e] = __uint_as_float(size() == 2 ? first | second << 16 : first);
      bits.values[e + 1] = __uint_as_float(size() == 2 ? first | second << 16 : second);
    }
    return bits;
  }

  [[nodiscard]] QDELTA_DEVICE LogDecays convert(Fetched g, int subchunk, int key) const {
    if (__builtin_expect(size() == 2, false)) {
#pragma unroll
      for (int e = 0; e < 8; e += 2) {
        const Bits pair =
            __float_as_uint((LogDecays::key(0) & 2) != 0 ? g.values[e + 1] : g.values[e]);
        g.values[e] = widen(pair, g_.dtype);
        g.values[e + 1] = widen(pair >> 16, g_.dtype);
      }
    }
    if (p_.log_decay.form != GateForm::plain) from_raw(g, subchunk, key);
#pragma unroll
    for (float& value : g.values) value *= std::numbers::log2e_v<float>;
    return g;
  }

 private:
  [[nodiscard]] QDELTA_DEVICE int size() const { return g_.dtype == DType::f32 ? 4 : 2; }
  /// Counted from this lane's first, as is the number of those that have its keys.
  QDELTA_DEVICE static int token(int subchunk, int e) { return 16 * subchunk + e / 2 * 4; }
  [[nodiscard]] QDELTA_DEVICE int tokens_with(int key) const {
    return key + LogDecays::key(0) < static_cast<int>(p_.shape.key_dim) ? tokens_ : 0;
  }

  QDELTA_DEVICE void from_raw(LogDecays& g, int subchunk, int key) const {
    const Gate& gate = p_.log_decay;
    const float a_log = gate.a_log ? read(gate.a_log, gate.a_log.offset(head_)) : 0;
    float dt_bias[2] = {};
#pragma unroll
    for (int e = 0; e < 2 && gate.dt_bias && tokens_with(key) > 0; ++e) {
      dt_bias[e] = read(gate.dt_bias, gate.dt_bias.offset(head_, key + LogDecays::key(e)));
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float value = log_decay_from(gate.form, g.values[e], a_log, dt_bias[e % 2],
                                         static_cast<float>(gate.lower_bound));
      g.values[e] = token(subchunk, e) < tokens_with(key) ? value : 0;
    }
  }

  const Problem& p_;
  const View& g_;
  const std::byte* first_;  ///< this lane's first element
  int tokens_;
  int head_;
};

}  // namespace qdelta::detail::gpu
