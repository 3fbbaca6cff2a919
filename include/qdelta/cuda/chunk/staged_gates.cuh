// A builder of the fused kernel takes a per-key g through shared memory, 16 keys at a time. That
// needs fewer registers and addresses than loading it in the layout of `LogDecays`.
#pragma once

#include "qdelta/cuda/chunk/key_gates.cuh"

namespace qdelta::detail::gpu {

/// Whether g can be copied 16 bytes at a time.
inline bool has_aligned_gates(const View& g) {
  return g.strides[3] == 1 && reinterpret_cast<std::uintptr_t>(g.data) % 16 == 0 &&
         (g.strides[0] | g.strides[1] | g.strides[2]) * size_of(g.dtype) % 16 == 0;
}

/// One head's g in a chunk. Tokens that do not exist have α = 1, and keys that do not exist have
/// that or the α of another key.
class StagedGates {
 public:
  /// The buffer has `kRowStep` bytes for each token.
  QDELTA_DEVICE StagedGates(const Problem& p, const Sequence& chunk, int head, std::byte* buffer)
      : g_(p.log_decay.values), buffer_(buffer) {
    const int key = lane_id() % 4 * 16 / size();
    tokens_ = key < 16 ? static_cast<int>(chunk.length()) - Block::row(0) : 0;
    keys_ = static_cast<int>(p.shape.key_dim) - key;
    next_ = static_cast<const std::byte*>(g_.data) +
            size() * g_.offset(chunk.row, chunk.begin + Block::row(0), head, key);
#pragma unroll
    for (int row = 0; row < kFusedChunk; row += 8) *reinterpret_cast<uint4*>(own_vector(row)) = {};
    copy(0);
  }

  /// Of both subchunks, for one block of keys after another.
  QDELTA_DEVICE void take(int key, LogDecays (&g)[2]) {
    ptx::cp_async_wait_all();
    __syncwarp();
    if (__builtin_expect(size() == 4, true)) {
      read<float2>(g, [](float2 pair) { return pair; });
    } else {
      read<Bits>(g, [&](Bits pair) {
        return float2{widen(pair, g_.dtype), widen(pair >> 16, g_.dtype)};
      });
    }
    __syncwarp();
    copy(key + 16);
  }

 private:
  static constexpr int kRowStep = 16 * sizeof(float);

  [[nodiscard]] QDELTA_DEVICE int size() const { return g_.dtype == DType::f32 ? 4 : 2; }

  /// Every other pair of tokens has its vectors swapped, which avoids bank conflicts.
  [[nodiscard]] QDELTA_DEVICE std::byte* at(int row, int token, int byte) const {
    return buffer_ + row * kRowStep + (token * kRowStep + (byte ^ (token & 2) * 8));
  }
  [[nodiscard]] QDELTA_DEVICE std::byte* own_vector(int row) const {
    return at(row, Block::row(0), lane_id() % 4 * 16);
  }

  QDELTA_DEVICE void copy(int key) {
    const int tokens = key < keys_ ? tokens_ : 0;
    const std::byte* from = next_;
#pragma unroll
    for (int row = 0; row < kFusedChunk; row += 8, from += 8 * size() * g_.strides[1]) {
      ptx::cp_async_if(row < tokens, own_vector(row), from);
    }
    next_ += 16 * size();
  }

  template <class Pair, class Widen>
  QDELTA_DEVICE void read(LogDecays (&g)[2], Widen widened) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const std::byte* pair = at(4 * i, LogDecays::token(0), LogDecays::key(0) * sizeof(Pair) / 2);
      const float2 both = widened(*reinterpret_cast<const Pair*>(pair));
      g[i / 4].values[i % 4 * 2] = std::numbers::log2e_v<float> * both.x;
      g[i / 4].values[i % 4 * 2 + 1] = std::numbers::log2e_v<float> * both.y;
    }
  }

  const View& g_;
  std::byte* buffer_;
  const std::byte* next_;  ///< this lane's first vector of the block that is copied next
  int tokens_, keys_;      ///< that exist, counted from this lane's first
};

}  // namespace qdelta::detail::gpu
