// Matrix products of pairs of bf16, with sums in f32: on a matrix unit, or in vector registers.
//
// A row of `left` has `depth` pairs of neighbouring terms, and row d of `right` has terms 2d and
// 2d + 1 of each of 32 columns. `multiply` sets up to 32 rows of sums to left · right.
// `add_shallow_product` adds that to any number of rows, for a depth of 16. Both may write as far
// as the next multiple of 32 rows.
#pragma once

#include <optional>

#include "qdelta/simd/amx.hpp"
#include "qdelta/simd/avx512_bf16.hpp"
#include "qdelta/simd/tile.hpp"

namespace qdelta::detail {

/// The rows and the columns of a block, which is two tiles each way.
inline constexpr Index kPairBlock = 32;
inline constexpr Index kPairTile = kPairBlock / 2;

template <class Tiles>
QDELTA_CPU_INLINE void store_block(Tiles& tiles, Rows<float> to) {
  tiles.template store<0>(to);
  tiles.template store<1>(to.from(0, kPairTile));
  tiles.template store<2>(to.from(kPairTile, 0));
  tiles.template store<3>(to.from(kPairTile, kPairTile));
}

/// `Tiles` has the members of `AmxTiles`. The operands are padded with zeros to a depth of whole
/// tiles.
template <class Tiles>
QDELTA_CPU_INLINE void multiply_on_tiles(Tiles& tiles, Rows<float> left, Rows<float> right,
                                         Index depth, Rows<float> to) {
  tiles.template zero<0>();
  tiles.template zero<1>();
  tiles.template zero<2>();
  tiles.template zero<3>();
  for (Index d = 0; d < depth; d += kPairTile) {
    tiles.template load<4>(left.from(0, d));
    tiles.template load<6>(right.from(d, 0));
    tiles.template add_product<0, 4, 6>();
    tiles.template load<7>(right.from(d, kPairTile));
    tiles.template add_product<1, 4, 7>();
    tiles.template load<5>(left.from(kPairTile, d));
    tiles.template add_product<2, 5, 6>();
    tiles.template add_product<3, 5, 7>();
  }
  store_block(tiles, to);
}

template <class Tiles>
QDELTA_CPU_INLINE void add_shallow_product_on_tiles(Tiles& tiles, Rows<float> left,
                                                    Rows<float> right, Index rows, Rows<float> to) {
  tiles.template load<6>(right);
  tiles.template load<7>(right.from(0, kPairTile));
  for (Index row = 0; row < rows; row += kPairBlock) {
    tiles.template load<4>(left.from(row));
    tiles.template load<0>(to.from(row));
    tiles.template add_product<0, 4, 6>();
    tiles.template load<1>(to.from(row, kPairTile));
    tiles.template add_product<1, 4, 7>();
    tiles.template load<5>(left.from(row + kPairTile));
    tiles.template load<2>(to.from(row + kPairTile));
    tiles.template add_product<2, 5, 6>();
    tiles.template load<3>(to.from(row + kPairTile, kPairTile));
    tiles.template add_product<3, 5, 7>();
    store_block(tiles, to.from(row));
  }
}

/// `Pairs` has the members of `Avx512Bf16`.
template <class S, class Pairs>
struct RegisterProducts : Pairs {
  static void multiply(Rows<float> left, Rows<float> right, Index rows, Index depth, Rows<float> to,
                       bool adds = false) {
    using Vec = typename S::Vec;
    constexpr int kRows = 8;
    for (Index column = 0; column < kPairBlock; column += kTileWidth<S>) {
      for (Index row = 0; row < rows; row += kRows) {
        Tile<S, kRows> tile;
        if (adds) tile.load(to.from(row, column));
        tile.add_product(as_left(left.from(row)), right.from(0, column), depth,
                         [](Vec a, Vec b, Vec sum)
                             QDELTA_INLINE_LAMBDA { return Pairs::add_dot(a, b, sum); });
        tile.store(to.from(row, column));
      }
    }
  }

  static void add_shallow_product(Rows<float> left, Rows<float> right, Index rows, Rows<float> to) {
    multiply(left, right, rows, kPairTile, to, true);
  }

  static void keep_awake() {}
};

#ifdef QDELTA_HAS_AVX512_BF16
/// The fastest products that an x86 processor has. One class serves both kinds, so that the kernel
/// around it is compiled once.
template <class S>
class X86PairProducts : public Avx512Bf16<S> {
 public:
  static bool available() { return AmxTiles<S>::available() || Avx512Bf16<S>::beats_fma(); }

  X86PairProducts() {
    if (AmxTiles<S>::available()) tiles_.emplace();
  }

  QDELTA_CPU_INLINE void multiply(Rows<float> left, Rows<float> right, Index rows, Index depth,
                                  Rows<float> to) {
    if (tiles_) return multiply_on_tiles(*tiles_, left, right, depth, to);
    InRegisters::multiply(left, right, rows, depth, to);
  }

  QDELTA_CPU_INLINE void add_shallow_product(Rows<float> left, Rows<float> right, Index rows,
                                             Rows<float> to) {
    if (tiles_) return add_shallow_product_on_tiles(*tiles_, left, right, rows, to);
    InRegisters::add_shallow_product(left, right, rows, to);
  }

  /// Some 1,000 cycles after its last product the unit sleeps, and waking it takes 750. A product
  /// of whatever the tiles hold prevents that.
  QDELTA_CPU_INLINE void keep_awake() {
    if (tiles_) tiles_->template add_product<0, 4, 6>();
  }

 private:
  using InRegisters = RegisterProducts<S, Avx512Bf16<S>>;

  std::optional<AmxTiles<S>> tiles_;
};
#endif

}  // namespace qdelta::detail
