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

/// Hands out the entries of a table to the blocks of a persistent kernel. It is zero between
/// kernels.
struct WorkCounter {
  unsigned taken, blocks_finished;

  /// Each block starts with the entry of its own number.
  QDELTA_DEVICE unsigned next() { return gridDim.x + atomicAdd(&taken, 1); }
  QDELTA_DEVICE void finish() {
    if (atomicInc(&blocks_finished, gridDim.x - 1) == gridDim.x - 1) taken = 0;
  }
};

/// The chunks, or the segments, of all sequences. A sequence is cut into periods, and each period
/// into parts. A period has several only where snapshots fall between multiples of a chunk.
struct ChunkIndices {
  unsigned tokens;      ///< in each part but the last of a period or a sequence
  unsigned period;      ///< in tokens
  unsigned per_period;  ///< parts
  unsigned per_row;     ///< parts in a row of the batch
  unsigned chunks_per_row;
  Index count;           ///< for packed sequences, an upper bound
  ChunkIndex* table;     ///< for packed sequences
  WorkCounter* counter;  ///< of that table

  [[nodiscard]] QDELTA_DEVICE ChunkIndex at(const Problem& p, unsigned number) const {
    if (p.cu_seqlens) return table[number];
    const unsigned n = number / per_row;
    return {static_cast<int>(n), static_cast<int>(number % per_row),
            static_cast<int>(n * chunks_per_row)};
  }

  /// How many parts that many tokens make.
  [[nodiscard]] QDELTA_INLINE int count_in(Index length) const {
    const auto all = static_cast<unsigned>(length);
    if (period == kChunk && tokens == kChunk)
      return static_cast<int>((all + kChunk - 1) / kChunk);  // without a division
    return static_cast<int>(all / period * per_period + (all % period + tokens - 1) / tokens);
  }

  [[nodiscard]] QDELTA_DEVICE Sequence cut(Sequence sequence, unsigned index) const {
    const unsigned periods = per_period == 1 ? index : index / per_period;
    const unsigned begin = periods * period + (index - periods * per_period) * tokens;
    const unsigned end = min(begin + tokens, (periods + 1) * period);
    sequence.end = min_of(sequence.end, sequence.begin + end);
    sequence.begin += begin;
    return sequence;
  }
};

/// Parts of `tokens` within periods of `period`, for the sequences that have at least `shortest`
/// tokens. An empty sequence has one segment, which copies its state.
inline ChunkIndices take_chunk_indices(Arena& arena, const Problem& p, Index tokens, Index period,
                                       Index shortest) {
  const Shape& s = p.shape;
  ChunkIndices indices{static_cast<unsigned>(tokens), static_cast<unsigned>(period),
                       static_cast<unsigned>(ceil_div(period, tokens))};
  indices.per_row = indices.chunks_per_row = indices.count_in(s.tokens);
  indices.count = s.sequences * indices.per_row;
  if (!p.cu_seqlens) return indices;
  const Index sequences = shortest > 0 ? min_of(s.sequences, s.tokens / shortest) : s.sequences;
  indices.count = max_of(s.tokens * indices.per_period - 1, 0) / period + sequences;
  indices.table = arena.take<ChunkIndex>(indices.count);
  indices.counter = arena.take<WorkCounter>(1);
  return indices;
}

/// Segments of `tokens`, which is a whole number of the chunks' periods, or all of a sequence.
inline ChunkIndices take_segment_indices(Arena& arena, const Problem& p, const ChunkIndices& chunks,
                                         Index tokens, Index shortest) {
  ChunkIndices segments = take_chunk_indices(arena, p, tokens, tokens, shortest);
  segments.chunks_per_row = chunks.per_row;
  return segments;
}

inline Routing take_routing(Arena& arena, const Shape& s, Index shortest) {
  return {shortest, arena.take<std::uint8_t>(s.sequences * s.value_heads * column_groups(s))};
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
    if (entry.sequence >= 0) chunk = chunks.cut(p.sequence(entry.sequence), entry.index);
  }
};

/// Fills the tables for packed sequences, whose lengths only the device knows. It takes one block.
/// The segments of long sequences come first, so that short ones even out the end of a kernel.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    chunk_indices_kernel(const __grid_constant__ Problem p, Index shortest, ChunkIndices all_chunks,
                         ChunkIndices all_segments) {
  constexpr int kClasses = 4 * 32;  // of length, four to each power of two
  __shared__ unsigned long long chunks_listed;
  __shared__ unsigned in_class[kClasses], listed_in_class[kClasses];
  const auto for_each_chunked = [&](auto visit) {
    for (auto n = static_cast<int>(threadIdx.x); n < p.shape.sequences; n += kThreads) {
      if (!Routing{shortest}.chunked(p, n)) continue;
      const Index length = p.sequence(n).length();
      const auto size_class = static_cast<int>(4 * __log2f(static_cast<float>(length + 1)));
      visit(n, size_class, all_chunks.count_in(length), all_segments.count_in(max_of(length, 1)));
    }
  };
  if (threadIdx.x < kClasses) in_class[threadIdx.x] = 0;
  ptx::wait_for_previous_grid();
  if (threadIdx.x == 0) chunks_listed = 0, *all_segments.counter = {};
  for (Index i = threadIdx.x; i < all_chunks.count; i += kThreads) all_chunks.table[i] = {-1};
  for (Index i = threadIdx.x; i < all_segments.count; i += kThreads) all_segments.table[i] = {-1};
  __syncthreads();
  for_each_chunked(
      [&](int, int size_class, int, int segments) { atomicAdd(&in_class[size_class], segments); });
  __syncthreads();
  if (threadIdx.x < kClasses) {
    unsigned longer = 0;
#pragma unroll 32
    for (unsigned c = 0; c < kClasses; ++c) longer += c > threadIdx.x ? in_class[c] : 0;
    listed_in_class[threadIdx.x] = longer;
  }
  __syncthreads();
  for_each_chunked([&](int n, int size_class, int chunks, int segments) {
    const auto chunk = static_cast<Index>(atomicAdd(&chunks_listed, chunks));
    const Index segment = atomicAdd(&listed_in_class[size_class], segments);
    // Only bounds that go backwards can give more than there is room for.
    if (chunk + chunks > all_chunks.count || segment + segments > all_segments.count) return;
    const auto first = static_cast<int>(chunk);
    for (int i = 0; i < chunks; ++i) all_chunks.table[chunk + i] = {n, i, first};
    for (int i = 0; i < segments; ++i) all_segments.table[segment + i] = {n, i, first};
  });
}

inline void launch_chunk_indices(const Queue& queue, const Problem& p, Index shortest,
                                 const ChunkIndices& chunks, const ChunkIndices& segments) {
  constexpr int kThreads = 256;
  if (!p.cu_seqlens) return;
  launch(queue, chunk_indices_kernel<kThreads>, {1, kThreads}, p, shortest, chunks, segments);
}

}  // namespace qdelta::detail::gpu
