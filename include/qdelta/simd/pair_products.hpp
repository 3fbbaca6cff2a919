// Matrix products of pairs of bf16, with sums in f32: on a matrix unit, or in vector registers.
//
// A row of `left` has `depth` pairs of neighbouring terms, and row d of `right` has terms 2d and
// 2d + 1 of each of 32 columns. `multiply` sets up to 32 rows of sums to left · right.
// `multiply_lower` does so for a `left` that is the sum of `parts` lower triangular blocks of 32
// rows, one below the other. Both may write all 32 rows. `add_shallow_product` adds one of a depth
// of 16 pairs to any number of rows, which it may round up to whole blocks.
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
QDELTA_CPU_INLINE void zero_block(Tiles& tiles) {
  tiles.template zero<0>();
  tiles.template zero<1>();
  tiles.template zero<2>();
  tiles.template zero<3>();
}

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
  zero_block(tiles);
  for (Index d = 0; d < depth; d += kPairTile) {
    tiles.template load_once<4>(left.from(0, d));
    tiles.template load<6>(right.from(d, 0));
    tiles.template add_product<0, 4, 6>();
    tiles.template load<7>(right.from(d, kPairTile));
    tiles.template add_product<1, 4, 7>();
    tiles.template load_once<5>(left.from(kPairTile, d));
    tiles.template add_product<2, 5, 6>();
    tiles.template add_product<3, 5, 7>();
  }
  store_block(tiles, to);
}

template <class Tiles>
QDELTA_CPU_INLINE void multiply_lower_on_tiles(Tiles& tiles, Rows<float> left, Index parts,
                                               Rows<float> right, Rows<float> to) {
  zero_block(tiles);
  tiles.template load<6>(right);
  tiles.template load<7>(right.from(0, kPairTile));
  for (Index row = 0; row < parts * kPairBlock; row += kPairBlock) {
    tiles.template load_once<4>(left.from(row));
    tiles.template add_product<0, 4, 6>();
    tiles.template add_product<1, 4, 7>();
    tiles.template load_once<5>(left.from(row + kPairTile));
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
    tiles.template load_once<4>(left.from(row));
    tiles.template load<0>(to.from(row));
    tiles.template add_product<0, 4, 6>();
    tiles.template load<1>(to.from(row, kPairTile));
    tiles.template add_product<1, 4, 7>();
    tiles.template load_once<5>(left.from(row + kPairTile));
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
  static void multiply(Rows<float> left, Rows<float> right, Index rows, Index depth,
                       Rows<float> to) {
    multiply_parts(left, 1, right, rows, to, [depth](Index) { return depth; });
  }

  static void multiply_lower(Rows<float> left, Index parts, Rows<float> right, Rows<float> to) {
    multiply_parts(left, parts, right, kPairBlock, to, [](Index row) { return (row + kRows) / 2; });
  }

  static void add_shallow_product(Rows<float> left, Rows<float> right, Index rows, Rows<float> to) {
    multiply_parts(
        left, 1, right, rows, to, [](Index) { return kPairTile; }, true);
  }

  static void keep_awake() {}

 private:
  using Vec = typename S::Vec;
  static constexpr int kRows = 8;

  template <class Depth>
  static QDELTA_CPU_INLINE void multiply_parts(Rows<float> left, Index parts, Rows<float> right,
                                               Index rows, Rows<float> to, const Depth& depth_at,
                                               bool adds = false) {
    for (Index column = 0; column < kPairBlock; column += kTileWidth<S>) {
      for (Index row = 0; row < rows; row += kRows) {
        Tile<S, kRows> tile;
        if (adds) tile.load(to.from(row, column));
        for (Index part = 0; part < parts; ++part) {
          tile.add_product(
              as_left(left.from(part * kPairBlock + row)), right.from(0, column), depth_at(row),
              [](Vec a, Vec b, Vec sum) QDELTA_INLINE_LAMBDA { return Pairs::add_dot(a, b, sum); });
        }
        tile.store(to.from(row, column));
      }
    }
  }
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

  QDELTA_CPU_INLINE void multiply_lower(Rows<float> left, Index parts, Rows<float> right,
                                        Rows<float> to) {
    if (tiles_) return multiply_lower_on_tiles(*tiles_, left, parts, right, to);
    InRegisters::multiply_lower(left, parts, right, to);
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
