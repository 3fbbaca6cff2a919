// The vocabulary of the tensor-core kernels: 16 × 16 blocks in a warp's registers, tiles in shared
// memory, and their products.
#pragma once

#include "qdelta/cuda/access.cuh"
#include "qdelta/cuda/ptx.cuh"
#include "qdelta/cuda/tuning.hpp"

namespace qdelta::detail::gpu {

using ptx::Word;

inline constexpr int kRowBytes = 2 * kPanel;
inline constexpr int kPanelBytes = kChunk * kRowBytes;
inline constexpr int kWarpgroup = 4 * kWarp;

/// 16 × 16 floats, as tensor cores accumulate them: eight to a lane.
struct Block {
  float values[8];

  QDELTA_DEVICE float& operator[](int e) { return values[e]; }
  QDELTA_DEVICE float operator[](int e) const { return values[e]; }

  /// Where this lane's element e lies.
  QDELTA_DEVICE static int row(int e) { return lane_id() / 4 + (e & 2) * 4; }
  QDELTA_DEVICE static int column(int e) { return lane_id() % 4 * 2 + (e & 1) + (e & 4) * 2; }

  /// The block whose element e is `make(e)`.
  template <class Make>
  QDELTA_DEVICE static Block of(Make make) {
    Block block;
#pragma unroll
    for (int e = 0; e < 8; ++e) block[e] = make(e);
    return block;
  }

  /// Sixteen numbers, repeated in each row.
  QDELTA_DEVICE static Block by_column(const float* numbers) {
    const float2 left = *reinterpret_cast<const float2*>(numbers + column(0));
    const float2 right = *reinterpret_cast<const float2*>(numbers + column(4));
    return {{left.x, left.y, left.x, left.y, right.x, right.y, right.x, right.y}};
  }

  /// The same, repeated in each column.
  QDELTA_DEVICE static Block by_row(const float* numbers) {
    return of([&](int e) { return numbers[row(e)]; });
  }

  /// Writes the sixteen numbers on the diagonal, or adds them to what is there.
  QDELTA_DEVICE void put_diagonal(float* numbers, bool add = false) const {
    if (row(0) / 2 != column(0) / 2) return;
    const bool odd = row(0) % 2 != 0;
    numbers[row(0)] = (add ? numbers[row(0)] : 0) + (odd ? values[1] : values[0]);
    numbers[row(6)] = (add ? numbers[row(6)] : 0) + (odd ? values[7] : values[6]);
  }

  /// The sums of this lane's two rows, `row(0)` and `row(2)`.
  [[nodiscard]] QDELTA_DEVICE float2 row_sums() const {
    float2 sums{values[0] + values[1] + values[4] + values[5],
                values[2] + values[3] + values[6] + values[7]};
#pragma unroll
    for (int step = 1; step < 4; step *= 2) {
      sums.x += __shfl_xor_sync(kAllLanes, sums.x, step);
      sums.y += __shfl_xor_sync(kAllLanes, sums.y, step);
    }
    return sums;
  }
  /// Writes the sums of the sixteen rows, or of the columns.
  QDELTA_DEVICE void put_row_sums(float* numbers) const {
    const float2 sums = row_sums();
    if (column(0) == 0) numbers[row(0)] = sums.x, numbers[row(2)] = sums.y;
  }
  QDELTA_DEVICE void put_column_sums(float* numbers) const {
#pragma unroll
    for (const int e : {0, 1, 4, 5}) {
      float sum = values[e] + values[e + 2];
#pragma unroll
      for (int step = 4; step < kWarp; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
      if (row(0) == 0) numbers[column(e)] = sum;
    }
  }

  QDELTA_DEVICE Block operator+(const Block& other) const {
    return of([&](int e) { return values[e] + other[e]; });
  }
  QDELTA_DEVICE Block operator-(const Block& other) const {
    return of([&](int e) { return values[e] - other[e]; });
  }
  QDELTA_DEVICE Block operator*(float factor) const {
    return of([&](int e) { return values[e] * factor; });
  }
  QDELTA_DEVICE Block operator*(const Block& other) const {
    return of([&](int e) { return values[e] * other[e]; });
  }
};

/// The same in bf16 or fp16, as tensor cores take their operands.
template <class T>
struct Fragment {
  Word words[4];

  Fragment() = default;
  QDELTA_DEVICE explicit Fragment(const Block& block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = pack<T>(block[2 * i], block[2 * i + 1]);
  }

  /// What rounding takes from a block.
  QDELTA_DEVICE static Fragment rest_of(const Block& block) {
    const Block rounded = Fragment(block).widened();
    return Fragment(Block::of([&](int e) { return block[e] - rounded[e]; }));
  }

  [[nodiscard]] QDELTA_DEVICE Fragment transposed() const {
    Fragment turned;
#pragma unroll
    for (int i = 0; i < 4; ++i) turned.words[i] = ptx::transposed(words[i / 2 + i % 2 * 2]);
    return turned;
  }

  [[nodiscard]] QDELTA_DEVICE Block widened() const {
    return Block::of([&](int e) { return unpack<T>(words[e / 2], e % 2); });
  }
};

/// c += a bᵀ
template <class T>
QDELTA_DEVICE void multiply_add(Block& c, const Fragment<T>& a, const Fragment<T>& b) {
  ptx::mma<T>(c.values, a.words, b.words[0], b.words[2]);
  ptx::mma<T>(c.values + 4, a.words, b.words[1], b.words[3]);
}

/// 64 rows of 16-bit numbers in shared memory, in panels of 64 columns. The 16-byte pieces of a
/// row are permuted as the copy engine's 128-byte swizzle has it, which avoids bank conflicts.
template <class T>
struct Tile {
  std::byte* base;
  int panel_stride = kPanelBytes;

  /// Element (i, j) of the block whose corner is (row, column), both multiples of 8. The bits of j
  /// and of the column must not overlap.
  [[nodiscard]] QDELTA_DEVICE std::byte* at(int row, unsigned column, unsigned i,
                                            unsigned j) const {
    const unsigned within = (i * kRowBytes + 2 * j) ^ (i % 8 * 16);
    return base + column / kPanel * panel_stride + row * kRowBytes +
           (within ^ (column % kPanel * 2));
  }

  /// The block whose corner is (row, column).
  [[nodiscard]] QDELTA_DEVICE Fragment<T> load(int row, int column) const {
    Fragment<T> fragment;
    ptx::load_matrices(fragment.words, plain_row(row, column));
    return fragment;
  }
  /// The same, into the pairs of registers that the right operand of a product needs.
  [[nodiscard]] QDELTA_DEVICE Fragment<T> load_right(int row, int column) const {
    Fragment<T> fragment;
    ptx::load_matrices(fragment.words, transposed_row(row, column));
    const Word second = fragment.words[2];
    fragment.words[2] = fragment.words[1];
    fragment.words[1] = second;
    return fragment;
  }
  [[nodiscard]] QDELTA_DEVICE Fragment<T> load_transposed(int row, int column) const {
    Fragment<T> fragment;
    ptx::load_transposed(fragment.words, transposed_row(row, column));
    return fragment;
  }

  QDELTA_DEVICE void store(int row, int column, const Fragment<T>& fragment) const {
#if __CUDA_ARCH__ >= 900
    ptx::store_matrices(fragment.words, plain_row(row, column));
#else
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      *reinterpret_cast<Word*>(at(row + i % 2 * 8, column + i / 2 * 8, Block::row(0),
                                  Block::column(0))) = fragment.words[i];
    }
#endif
  }
  QDELTA_DEVICE void store_transposed(int row, int column, const Fragment<T>& fragment) const {
#if __CUDA_ARCH__ >= 900
    ptx::store_transposed(fragment.words, transposed_row(row, column));
#else
    store(row, column, fragment.transposed());
#endif
  }

 private:
  [[nodiscard]] QDELTA_DEVICE std::byte* plain_row(int row, int column) const {
    return at(row, column, lane_id() % 16, lane_id() / 16 * 8);
  }
  [[nodiscard]] QDELTA_DEVICE std::byte* transposed_row(int row, int column) const {
    return at(row, column, lane_id() % 8 + lane_id() / 16 * 8, lane_id() & 8);
  }
};

/// 64 × 64 numbers in the order of the fragments that make them up, so that a warp can store its
/// registers straight to device memory, 128 bytes at a time.
template <class T>
struct Sheet {
  static constexpr int kMatrixBytes = 4 * kWarp;  ///< of 8 × 8 numbers, one word of a fragment
  std::byte* base;

  [[nodiscard]] QDELTA_DEVICE std::byte* block(int row, int column) const {
    return base + row * kRowBytes + column / 16 * 4 * kMatrixBytes;
  }

  QDELTA_DEVICE void store(int row, int column, const Fragment<T>& fragment) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reinterpret_cast<Word*>(block(row, column))[i * kWarp + lane_id()] = fragment.words[i];
    }
  }
  /// From shared memory.
  [[nodiscard]] QDELTA_DEVICE Fragment<T> load_transposed(int row, int column) const {
    const int matrix = lane_id() / 16 + (lane_id() & 8) / 4;
    Fragment<T> fragment;
    ptx::load_transposed(fragment.words,
                         block(row, column) + matrix * kMatrixBytes + lane_id() % 8 * 16);
    return fragment;
  }
};

/// Products by four warps, each with its own rows of a and c, and all with the same b. On Hopper
/// they run in the background, from `begin` until `finish`. Elsewhere each warp does its own at
/// once: the registers are laid out alike.
namespace warpgroup {

/// Has a value computed by this point, and not used before it.
QDELTA_DEVICE void pin(Block& block) {
#pragma unroll
  for (float& value : block.values) ptx::pin(value);
}
template <class T>
QDELTA_DEVICE void pin(Fragment<T>& fragment) {
#pragma unroll
  for (Word& word : fragment.words) ptx::pin(word);
}
template <class Registers, int kCount>
QDELTA_DEVICE void pin(Registers (&all)[kCount]) {
#pragma unroll
  for (Registers& one : all) pin(one);
}

/// Opens a batch of products. Name the registers that were written for it.
template <class... Registers>
QDELTA_DEVICE void begin([[maybe_unused]] Registers&... registers) {
#if QDELTA_HOPPER
  (pin(registers), ...);
  ptx::wgmma_fence();
#endif
}

QDELTA_DEVICE void end() {
#if QDELTA_HOPPER
  ptx::wgmma_commit();
#endif
}

/// Waits for all batches but the last `kPending`. Name the results that are about to be read.
template <int kPending = 0, class... Registers>
QDELTA_DEVICE void finish([[maybe_unused]] Registers&... registers) {
#if QDELTA_HOPPER
  ptx::wgmma_wait<kPending>();
  (pin(registers), ...);
#endif
}

/// Which axis of b a product sums over.
enum class Over : bool { columns, rows };

/// c[0 … kBlocks) = a bᵀ or a b, plus c if `add`, with the part of b that starts at (row, column).
template <int kBlocks, Over kOver, class T>
QDELTA_DEVICE void multiply(Block* c, const Fragment<T>& a, Tile<T> b, int row, int column,
                            bool add = true) {
#if QDELTA_HOPPER
  // In units of 16 bytes: the address, the step to the next panel, and that to the next 8 rows.
  constexpr std::uint64_t kSwizzled = 1ULL << 62 | 64ULL << 32;
  const Word offset = column / kPanel * b.panel_stride + row * kRowBytes + column % kPanel * 2;
  const std::uint64_t descriptor = kSwizzled | (ptx::shared_address(b.base) / 16 % (1 << 14) +
                                                (b.panel_stride / 16 << 16) + offset / 16);
  if (add) {
    ptx::wgmma<T, kBlocks, true, kOver == Over::rows>(c, a.words, descriptor);
  } else {
    ptx::wgmma<T, kBlocks, false, kOver == Over::rows>(c, a.words, descriptor);
  }
#else
#pragma unroll
  for (int n = 0; n < kBlocks; ++n) {
    if (!add) c[n] = {};
    multiply_add(c[n], a,
                 kOver == Over::rows ? b.load_transposed(row, column + 16 * n)
                                     : b.load_right(row + 16 * n, column));
  }
#endif
}

/// c += a b, with 16 rows of a sheet.
template <class T>
QDELTA_DEVICE void multiply(Block (&c)[4], const Fragment<T>& a, Sheet<T> b, int row) {
#if QDELTA_HOPPER
  // Not swizzled. In units of 16 bytes: the address, and the steps to the next 8 rows and columns.
  constexpr std::uint64_t kMatrix = Sheet<T>::kMatrixBytes / 16;
  const std::uint64_t address = ptx::shared_address(b.block(row, 0)) / 16 % (1 << 14);
  ptx::wgmma<T, 4, true, true>(c, a.words, address | kMatrix << 16 | 2 * kMatrix << 32);
#else
#pragma unroll
  for (int n = 0; n < 4; ++n) multiply_add(c[n], a, b.load_transposed(row, 16 * n));
#endif
}

}  // namespace warpgroup
}  // namespace qdelta::detail::gpu
