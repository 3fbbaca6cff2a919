// The operations of AMX and of AVX-512 BF16 in plain C++, as Intel's manual defines them.
#pragma once

#include <cstring>

#include "qdelta/core/numbers.hpp"
#include "qdelta/simd/pair_products.hpp"

namespace qdelta::test {

/// The first or the second number of a pair of bf16.
inline float half_of(float pair, int half) {
  const auto bits = detail::bits_as<std::uint32_t>(pair);
  return detail::bits_as<float>(half == 0 ? bits << 16 : bits & 0xffff0000U);
}

/// Has the members of `Avx512Bf16`.
template <class S>
struct EmulatedPairs {
  using Vec = typename S::Vec;
  static constexpr int kLanes = S::kLanes;

  static Vec pair_neighbours(Vec first, Vec second) {
    float numbers[2 * kLanes];
    S::store(numbers, first);
    S::store(numbers + kLanes, second);
    bf16 rounded[2 * kLanes];
    for (int at = 0; at < 2 * kLanes; ++at) rounded[at] = bf16(numbers[at]);
    std::memcpy(numbers, rounded, sizeof rounded);
    return S::load(numbers);
  }

  static Vec pair_lanes(Vec first, Vec second) {
    S::interleave(first, second);
    return pair_neighbours(first, second);
  }

  static void split_pairs(Vec& a, Vec& b) {
    const Vec firsts = pair_neighbours(widen(a, 0), widen(b, 0));
    b = pair_neighbours(widen(a, 1), widen(b, 1));
    a = firsts;
  }

  static Vec add_dot(Vec a, Vec b, Vec sum) {
    for (const int half : {1, 0}) sum = S::fma(widen(a, half), widen(b, half), sum);
    return sum;
  }

 private:
  static Vec widen(Vec pairs, int half) {
    float lanes[kLanes];
    S::store(lanes, pairs);
    for (float& lane : lanes) lane = half_of(lane, half);
    return S::load(lanes);
  }
};

/// Has the members of `AmxTiles`.
template <class S>
class EmulatedTiles {
 public:
  template <int kTile>
  void zero() {
    std::memset(tiles_[kTile], 0, sizeof tiles_[kTile]);
  }

  template <int kTile>
  void load(detail::Rows<float> from) {
    for (int row = 0; row < 16; ++row) std::memcpy(tiles_[kTile][row], from[row], 64);
  }

  template <int kTile>
  void load_once(detail::Rows<float> from) {
    load<kTile>(from);
  }

  template <int kTile>
  void store(detail::Rows<float> to) {
    for (int row = 0; row < 16; ++row) std::memcpy(to[row], tiles_[kTile][row], 64);
  }

  template <int kSums, int kLeft, int kRight>
  void add_product() {
    for (int half = 0; half < 2; ++half) {
      for (int d = 0; d < 16; ++d) {
        float right[16];
        for (int j = 0; j < 16; ++j) right[j] = half_of(tiles_[kRight][d][j], half);
        for (int i = 0; i < 16; ++i) {
          S::add(tiles_[kSums][i], half_of(tiles_[kLeft][i][d], half), right, 16);
        }
      }
    }
  }

 private:
  float tiles_[8][16][16];
};

/// Has the members of `X86PairProducts`.
template <class S>
class EmulatedProducts : public EmulatedPairs<S> {
 public:
  /// Which of the two units this thread stands in for.
  static inline thread_local bool on_tiles = true;

  void multiply(detail::Rows<float> left, detail::Rows<float> right, Index rows, Index depth,
                detail::Rows<float> to) {
    if (on_tiles) return detail::multiply_on_tiles(tiles_, left, right, depth, to);
    InRegisters::multiply(left, right, rows, depth, to);
  }

  void multiply_lower(detail::Rows<float> left, Index parts, detail::Rows<float> right,
                      detail::Rows<float> to) {
    if (on_tiles) return detail::multiply_lower_on_tiles(tiles_, left, parts, right, to);
    InRegisters::multiply_lower(left, parts, right, to);
  }

  void add_product(detail::Rows<float> left, detail::Rows<float> right, Index rows, Index depth,
                   detail::Rows<float> to) {
    if (on_tiles) return detail::add_product_on_tiles(tiles_, left, right, rows, depth, to);
    InRegisters::add_product(left, right, rows, depth, to);
  }

  static void keep_awake() {}

 private:
  using InRegisters = detail::RegisterProducts<S, EmulatedPairs<S>>;

  EmulatedTiles<S> tiles_;
};

}  // namespace qdelta::test
