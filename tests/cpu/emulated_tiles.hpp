// AMX's operations in plain C++, as Intel's manual defines them.
#pragma once

#include <cstring>

#include "qdelta/core/numbers.hpp"
#include "qdelta/simd/rows.hpp"

namespace qdelta::test {

template <class S>
class EmulatedTiles {
  using Vec = typename S::Vec;

 public:
  static Vec pair_up(Vec first, Vec second) {
    float lanes[2][S::kLanes];
    S::store(lanes[0], first);
    S::store(lanes[1], second);
    for (int lane = 0; lane < S::kLanes; ++lane) {
      const bf16 pair[] = {bf16(lanes[0][lane]), bf16(lanes[1][lane])};
      std::memcpy(&lanes[0][lane], pair, sizeof pair);
    }
    return S::load(lanes[0]);
  }

  template <int kTile>
  void zero() {
    std::memset(tiles_[kTile], 0, sizeof tiles_[kTile]);
  }

  template <int kTile>
  void load(detail::Rows<float> from) {
    for (int row = 0; row < 16; ++row) std::memcpy(tiles_[kTile][row], from[row], 64);
  }

  template <int kTile>
  void store(detail::Rows<float> to) {
    for (int row = 0; row < 16; ++row) std::memcpy(to[row], tiles_[kTile][row], 64);
  }

  template <int kSums, int kLeft, int kRight>
  void add_product() {
    for (int half = 0; half < 2; ++half) {
      float left[16][16], right[16][16];
      widen(tiles_[kLeft], half, left);
      widen(tiles_[kRight], half, right);
      for (int i = 0; i < 16; ++i) {
        for (int d = 0; d < 16; ++d) S::add(tiles_[kSums][i], left[i][d], right[d], 16);
      }
    }
  }

 private:
  /// The first or the second number of every pair.
  static void widen(const float (&pairs)[16][16], int half, float (&to)[16][16]) {
    for (int i = 0; i < 16; ++i) {
      for (int j = 0; j < 16; ++j) {
        const auto bits = detail::bits_as<std::uint32_t>(pairs[i][j]);
        to[i][j] = detail::bits_as<float>(half == 0 ? bits << 16 : bits & 0xffff0000U);
      }
    }
  }

  float tiles_[8][16][16];
};

}  // namespace qdelta::test
