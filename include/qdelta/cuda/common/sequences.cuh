// The sequences of a call, and which kernel takes each.
#pragma once

#include <cstdint>
#include <limits>

#include "qdelta/core/problem.hpp"
#include "qdelta/cuda/arch/ptx.cuh"
#include "qdelta/cuda/arch/tuning.hpp"

namespace qdelta::detail::gpu {

/// Finds a call's sequences. Nobody has validated indices in device memory, so bounds are clamped
/// to the tokens, and a slot past the end of the pool is padding.
class Bounds {
 public:
  QDELTA_INLINE explicit Bounds(const Problem& p)
      : cu_seqlens_(p.cu_seqlens),
        slots_(p.slots),
        tokens_(p.shape.tokens),
        pool_(p.initial ? p.initial.shape[0] : p.final.shape[0]) {}

  [[nodiscard]] QDELTA_DEVICE Sequence sequence(Index n) const {
    if (cu_seqlens_.data == nullptr && slots_.data == nullptr) return {n, 0, tokens_, n};
    const Index slot = slots_.at(n, n);
    const Index first = cu_seqlens_.at(n, 0);
    const Index last = cu_seqlens_.at(n + 1, tokens_);
    const Index begin = min_of(max_of(first, 0), tokens_);
    return {cu_seqlens_.data == nullptr ? n : 0, begin, min_of(max_of(last, begin), tokens_),
            slots_.data == nullptr || slot < pool_ ? slot : -1};
  }

 private:
  struct Indices {
    const void* data;
    Index stride;
    bool narrow;

    QDELTA_INLINE explicit Indices(const View& v)
        : data(v ? v.data : nullptr), stride(v.strides[0]), narrow(v.dtype == DType::i32) {}

    [[nodiscard]] QDELTA_DEVICE Index at(Index n, Index if_absent) const {
      if (data == nullptr) return if_absent;
      return narrow ? static_cast<const std::int32_t*>(data)[n * stride]
                    : static_cast<const Index*>(data)[n * stride];
    }
  };

  Indices cu_seqlens_, slots_;
  Index tokens_, pool_;
};

QDELTA_DEVICE Sequence clamped_sequence(const Problem& p, Index n) { return Bounds(p).sequence(n); }

/// Which sequences the chunked kernels take. A token loop runs after them, and does all the others.
struct Routing {
  Index shortest_chunked = std::numeric_limits<Index>::max();
  /// [N, Hv, column groups]: set where the chunked kernels met a number that is not finite. In a
  /// matrix product it reaches earlier tokens too, so the token loop does those columns again.
  std::uint8_t* needs_token_loop = nullptr;

  [[nodiscard]] QDELTA_DEVICE bool chunked(const Sequence& sequence) const {
    return sequence.slot >= 0 && sequence.length() >= shortest_chunked;
  }
};

/// Into how many groups of `kWarpColumns` the columns of a state fall.
QDELTA_INLINE Index column_groups(const Shape& shape) {
  return ceil_div(shape.value_dim, kWarpColumns);
}

}  // namespace qdelta::detail::gpu
