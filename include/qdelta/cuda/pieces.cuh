// How the sequences of a call are cut into chunks and segments, and how those are numbered.
#pragma once

#include "qdelta/cuda/access.cuh"
#include "qdelta/cuda/launch.cuh"
#include "qdelta/cuda/tuning.hpp"

namespace qdelta::detail::gpu {

/// The `index`-th chunk or segment of a sequence.
struct Piece {
  int sequence;  ///< negative for none
  int index;
  int first_chunk;  ///< the number of the sequence's first chunk among all
};

/// The chunks, or the segments, of all sequences.
struct Pieces {
  Index tokens;  ///< in each but a sequence's last
  Index count;   ///< for packed sequences, an upper bound
  Piece* table;  ///< for packed sequences

  [[nodiscard]] QDELTA_DEVICE Piece at(const Problem& p, unsigned number) const {
    if (p.cu_seqlens) return table[number];
    const unsigned each = static_cast<unsigned>(count) / static_cast<unsigned>(p.shape.sequences);
    const auto n = static_cast<int>(number / each);
    return {n, static_cast<int>(number % each),
            n * static_cast<int>(ceil_div(p.shape.tokens, kChunk))};
  }

  /// How many segments a sequence has. An empty one has one too, which hands its state on.
  [[nodiscard]] QDELTA_DEVICE Index in(const Sequence& sequence) const {
    return max_of(1, ceil_div(sequence.length(), tokens));
  }

  [[nodiscard]] QDELTA_DEVICE Sequence cut(Sequence sequence, int index) const {
    sequence.begin += index * tokens;
    sequence.end = min_of(sequence.end, sequence.begin + tokens);
    return sequence;
  }
};

/// For the sequences that have at least `shortest` tokens.
inline Pieces take_pieces(Arena& arena, const Problem& p, Index tokens, Index shortest) {
  const Shape& s = p.shape;
  if (!p.cu_seqlens) return {tokens, s.sequences * ceil_div(s.tokens, tokens), nullptr};
  const Index sequences = shortest > 0 ? min_of(s.sequences, s.tokens / shortest) : s.sequences;
  const Index count = max_of(s.tokens - 1, 0) / tokens + sequences;
  return {tokens, count, arena.take<Piece>(count)};
}

/// The chunk and the head that an entry of a [chunks, heads] array is for. A negative slot means
/// that there is none.
struct ChunkJob {
  Sequence chunk{0, 0, 0, -1};
  int head;

  QDELTA_DEVICE ChunkJob(const Problem& p, const Pieces& chunks, Index all_heads, unsigned entry) {
    const auto heads = static_cast<unsigned>(all_heads);
    head = static_cast<int>(entry % heads);
    if (entry / heads >= chunks.count) return;
    const Piece piece = chunks.at(p, entry / heads);
    if (piece.sequence >= 0) chunk = chunks.cut(guarded_sequence(p, piece.sequence), piece.index);
  }
};

/// Lists the pieces of packed sequences, in any order. One block does it all.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    list_kernel(const __grid_constant__ Problem p, Index shortest, Pieces all_chunks,
                Pieces all_segments) {
  __shared__ unsigned long long chunks_listed, segments_listed;
  ptx::follow_previous_kernel();
  if (threadIdx.x == 0) chunks_listed = segments_listed = 0;
  for (Index i = threadIdx.x; i < all_chunks.count; i += kThreads) all_chunks.table[i] = {-1};
  for (Index i = threadIdx.x; i < all_segments.count; i += kThreads) all_segments.table[i] = {-1};
  __syncthreads();
  for (auto n = static_cast<int>(threadIdx.x); n < p.shape.sequences; n += kThreads) {
    const Sequence sequence = guarded_sequence(p, n);
    if (!Division{shortest}.chunked(sequence)) continue;
    const Index chunks = ceil_div(sequence.length(), kChunk);
    const Index segments = all_segments.in(sequence);
    const auto chunk = static_cast<Index>(atomicAdd(&chunks_listed, chunks));
    const auto segment = static_cast<Index>(atomicAdd(&segments_listed, segments));
    // Only bounds that go backwards can give more than there is room for.
    if (chunk + chunks > all_chunks.count || segment + segments > all_segments.count) continue;
    const auto first = static_cast<int>(chunk);
    for (int i = 0; i < chunks; ++i) all_chunks.table[chunk + i] = {n, i, first};
    for (int i = 0; i < segments; ++i) all_segments.table[segment + i] = {n, i, first};
  }
}

inline void launch_list(const Queue& queue, const Problem& p, Index shortest, const Pieces& chunks,
                        const Pieces& segments) {
  constexpr int kThreads = 256;
  if (p.cu_seqlens)
    launch(queue, list_kernel<kThreads>, {1, kThreads}, p, shortest, chunks, segments);
}

}  // namespace qdelta::detail::gpu
