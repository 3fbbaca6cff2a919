// Chunk indices: how the sequences of a call are cut into chunks and segments, and how those are
// numbered.
#pragma once

#include "qdelta/cuda/arch/launch.cuh"
#include "qdelta/cuda/common/sequences.cuh"

namespace qdelta::detail::gpu {

/// The `index`-th chunk or segment of a sequence.
struct ChunkIndex {
  int sequence;  ///< negative for none
  int index;
  int first_chunk;  ///< the number of the sequence's first chunk among all
};

/// The chunks, or the segments, of all sequences.
struct ChunkIndices {
  Index tokens;       ///< in each but a sequence's last
  Index count;        ///< for packed sequences, an upper bound
  ChunkIndex* table;  ///< for packed sequences

  [[nodiscard]] QDELTA_DEVICE ChunkIndex at(const Problem& p, unsigned number) const {
    if (p.cu_seqlens) return table[number];
    const unsigned each = static_cast<unsigned>(count) / static_cast<unsigned>(p.shape.sequences);
    const auto n = static_cast<int>(number / each);
    return {n, static_cast<int>(number % each),
            n * static_cast<int>(ceil_div(p.shape.tokens, kChunk))};
  }

  /// How many segments a sequence has. An empty one has one too, which copies its state.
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
inline ChunkIndices take_chunk_indices(Arena& arena, const Problem& p, Index tokens,
                                       Index shortest) {
  const Shape& s = p.shape;
  if (!p.cu_seqlens) return {tokens, s.sequences * ceil_div(s.tokens, tokens), nullptr};
  const Index sequences = shortest > 0 ? min_of(s.sequences, s.tokens / shortest) : s.sequences;
  const Index count = max_of(s.tokens - 1, 0) / tokens + sequences;
  return {tokens, count, arena.take<ChunkIndex>(count)};
}

/// The chunk and the head that an entry of a [chunks, heads] array is for. A negative slot means
/// that there is none.
struct ChunkJob {
  Sequence chunk{0, 0, 0, -1};
  int head;

  QDELTA_DEVICE ChunkJob(const Problem& p, const ChunkIndices& chunks, Index all_heads,
                         unsigned chunk_head) {
    const auto heads = static_cast<unsigned>(all_heads);
    head = static_cast<int>(chunk_head % heads);
    if (chunk_head / heads >= chunks.count) return;
    const ChunkIndex entry = chunks.at(p, chunk_head / heads);
    if (entry.sequence >= 0) chunk = chunks.cut(clamped_sequence(p, entry.sequence), entry.index);
  }
};

/// Fills the tables for packed sequences, whose lengths only the device knows. It takes one block,
/// and lists the sequences in any order.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    chunk_indices_kernel(const __grid_constant__ Problem p, Index shortest, ChunkIndices all_chunks,
                         ChunkIndices all_segments) {
  __shared__ unsigned long long chunks_listed, segments_listed;
  ptx::wait_for_previous_grid();
  if (threadIdx.x == 0) chunks_listed = segments_listed = 0;
  for (Index i = threadIdx.x; i < all_chunks.count; i += kThreads) all_chunks.table[i] = {-1};
  for (Index i = threadIdx.x; i < all_segments.count; i += kThreads) all_segments.table[i] = {-1};
  __syncthreads();
  for (auto n = static_cast<int>(threadIdx.x); n < p.shape.sequences; n += kThreads) {
    const Sequence sequence = clamped_sequence(p, n);
    if (!Routing{shortest}.chunked(sequence)) continue;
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

inline void launch_chunk_indices(const Queue& queue, const Problem& p, Index shortest,
                                 const ChunkIndices& chunks, const ChunkIndices& segments) {
  constexpr int kThreads = 256;
  if (p.cu_seqlens)
    launch(queue, chunk_indices_kernel<kThreads>, {1, kThreads}, p, shortest, chunks, segments);
}

}  // namespace qdelta::detail::gpu
