// Matrix products of pairs of bf16, with sums in f32: on a matrix unit, or in vector registers.
//
// A row of `left` has `depth` pairs of neighbouring terms, and row d of `right` has terms 2d and
// 2d + 1 of each of 32 columns. `multiply` sets up to 32 rows of sums to left · right.
// `multiply_lower` does so for a `left` that is the sum of `parts` lower triangular blocks of 32
// rows, one below the other. `add_product` adds left · right to any number of rows. All may round
// the rows up to whole blocks.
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

template <class Tiles>
QDELTA_CPU_INLINE void load_block(Tiles& tiles, Rows<float> from) {
  tiles.template load<0>(from);
  tiles.template load<1>(from.from(0, kPairTile));
  tiles.template load<2>(from.from(kPairTile, 0));
  tiles.template load<3>(from.from(kPairTile, kPairTile));
}

/// Adds a product of one tile's depth. Without `loads_right`, that operand is the last one again.
template <class Tiles>
QDELTA_CPU_INLINE void add_to_block(Tiles& tiles, Rows<float> left, Rows<float> right,
                                    bool loads_right) {
  tiles.template load_once<4>(left);
  if (loads_right) tiles.template load<6>(right);
  tiles.template add_product<0, 4, 6>();
  if (loads_right) tiles.template load<7>(right.from(0, kPairTile));
  tiles.template add_product<1, 4, 7>();
  tiles.template load_once<5>(left.from(kPairTile));
  tiles.template add_product<2, 5, 6>();
  tiles.template add_product<3, 5, 7>();
}

/// `Tiles` has the members of `AmxTiles`. The operands are padded with zeros to a depth of whole
/// tiles.
template <class Tiles>
QDELTA_CPU_INLINE void multiply_on_tiles(Tiles& tiles, Rows<float> left, Rows<float> right,
                                         Index depth, Rows<float> to) {
  zero_block(tiles);
  for (Index d = 0; d < depth; d += kPairTile) {
    add_to_block(tiles, left.from(0, d), right.from(d), true);
  }
  store_block(tiles, to);
}

template <class Tiles>
QDELTA_CPU_INLINE void multiply_lower_on_tiles(Tiles& tiles, Rows<float> left, Index parts,
                                               Rows<float> right, Rows<float> to) {
  zero_block(tiles);
  for (Index part = 0; part < parts; ++part) {
    add_to_block(tiles, left.from(part * kPairBlock), right, part == 0);
  }
  store_block(tiles, to);
}

template <class Tiles>
QDELTA_CPU_INLINE void add_product_on_tiles(Tiles& tiles, Rows<float> left, Rows<float> right,
                                            Index rows, Index depth, Rows<float> to) {
  for (Index row = 0; row < rows; row += kPairBlock) {
    load_block(tiles, to.from(row));
    for (Index d = 0; d < depth; d += kPairTile) {
      add_to_block(tiles, left.from(row, d), right.from(d), row == 0 || depth > kPairTile);
    }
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

  static void add_product(Rows<float> left, Rows<float> right, Index rows, Index depth,
                          Rows<float> to) {
    multiply_parts(
        left, 1, right, rows, to, [depth](Index) { return depth; }, true);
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

  QDELTA_CPU_INLINE void add_product(Rows<float> left, Rows<float> right, Index rows, Index depth,
                                     Rows<float> to) {
    if (tiles_) return add_product_on_tiles(*tiles_, left, right, rows, depth, to);
    InRegisters::add_product(left, right, rows, depth, to);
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
