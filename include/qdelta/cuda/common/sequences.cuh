// The sequences of a call, and which kernel takes each.
#pragma once

#include <cstdint>
#include <limits>

#include "qdelta/core/problem.hpp"
#include "qdelta/cuda/arch/tuning.hpp"
#include "qdelta/cuda/arch/warp.cuh"

namespace qdelta::detail::gpu {

/// Sequence n, or for n = N the padding after the last packed sequence.
QDELTA_DEVICE Sequence sequence_or_padding(const Problem& p, Index n) {
  return n < p.shape.sequences ? p.sequence(n) : p.trailing_padding();
}
/// How many of those there are.
QDELTA_INLINE Index sequences_with_padding(const Problem& p) {
  return p.shape.sequences + (p.cu_seqlens ? 1 : 0);
}

/// By one warp, for some columns of the outputs of a state: those of padding are zero.
QDELTA_DEVICE void write_zero_outputs(const Problem& p, const Sequence& padding, Index head,
                                      Index first_column, Index columns) {
  const Index end = min_of(first_column + columns, p.shape.value_dim);
  for (Index member = 0; member < p.query_group_size(); ++member) {
    const Index out_head = p.output_head(head, member);
    for (Index t = padding.begin + lane_id(); t < padding.end; t += kWarp) {
#pragma unroll 1
      for (Index column = first_column; column < end; ++column) {
        p.out.set(0.0F, padding.row, t, out_head, column);
      }
    }
  }
}

/// Which sequences the chunked kernels take. A token loop runs after them, and does all the others.
struct Routing {
  Index shortest_chunked = (std::numeric_limits<Index>::max)();
  /// [N, Hv, column groups]: set where the token loop has to do those columns again. That is mainly
  /// where the chunked kernels met a number that is not finite, which a matrix product spreads to
  /// earlier tokens.
  std::uint8_t* needs_token_loop = nullptr;

  /// A chunk cannot stop partway, so a sequence that commits only some tokens takes the token loop.
  [[nodiscard]] QDELTA_DEVICE bool chunked(Index length, Index committed) const {
    return length >= shortest_chunked && committed == length;
  }
  [[nodiscard]] QDELTA_DEVICE bool chunked(const Problem& p, Index n) const {
    const Sequence sequence = p.sequence(n);
    return sequence.slot >= 0 && chunked(sequence.length(), p.committed(n));
  }
};

/// `Problem::snapshot_entry` for the chunked kernels. The token loop may have to start again from
/// the initial state, so a snapshot that replaces that state is left to it.
QDELTA_DEVICE Index chunked_snapshot_entry(const Problem& p, Index n, Index m) {
  const Index entry = p.snapshot_entry(n, m);
  const bool in_place = p.snapshot_slots && p.initial.data == p.final.data;
  return in_place && entry == p.initial_slot(n) ? -1 : entry;
}

/// By one warp: whether sequence n has such a snapshot.
QDELTA_DEVICE bool leaves_a_snapshot(const Problem& p, Index n) {
  if (!p.snapshot_slots) return false;
  bool left = false;
  for (Index m = lane_id(); (m + 1) * p.snapshot_every <= p.sequence(n).length(); m += kWarp) {
    left = left || chunked_snapshot_entry(p, n, m) != p.snapshot_entry(n, m);
  }
  return __any_sync(kAllLanes, left) != 0;
}

/// Into how many groups of `kWarpColumns` the columns of a state fall.
QDELTA_INLINE Index column_groups(const Shape& shape) {
  return ceil_div(shape.value_dim, kWarpColumns);
}

}  // namespace qdelta::detail::gpu
