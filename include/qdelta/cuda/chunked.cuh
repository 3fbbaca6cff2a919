// Which calls the tensor cores take, the workspace that they need, and the order of their kernels.
#pragma once

#include "qdelta/cuda/compose.cuh"
#include "qdelta/cuda/decay.cuh"
#include "qdelta/cuda/prepare.cuh"
#include "qdelta/cuda/repack.cuh"
#include "qdelta/cuda/sweep.cuh"

namespace qdelta::detail::gpu {

inline Index shortest_chunked(const Problem& p) {
  return p.options.method == Method::chunked ? 1 : kShortestChunked;
}

/// They round operands to 16 bits, so only a call whose vectors and outputs are rounded that far.
inline bool can_chunk(const Gpu& gpu, const Problem& p) {
  const Shape& s = p.shape;
  const DType type = p.v.dtype;
  const bool rounded = size_of(type) == 2 && p.q.dtype == type && p.k.dtype == type &&
                       p.out.dtype == type && (!p.x || p.x.dtype == type);
  const bool fits = s.key_dim <= kMaxKeys && s.key_dim % 8 == 0 && s.value_dim % 8 == 0 &&
                    s.tokens < std::numeric_limits<int>::max() && stages_that_fit(gpu, p, 1) > 0;
  return rounded && fits && p.options.method != Method::recurrent && s.sequences > 0 &&
         s.tokens >= shortest_chunked(p) && (!p.snapshots || p.snapshot_every % kChunk == 0);
}

inline MutableView take_tensor(Arena& arena, const Dims& shape, DType type) {
  return {arena.take<std::byte>(element_count(shape) * size_of(type)), type, shape,
          row_major_strides(shape), Device::cuda};
}

inline Pieces take_pieces(Arena& arena, const Problem& p, Index tokens) {
  const Shape& s = p.shape;
  if (!p.cu_seqlens) return {tokens, s.sequences * ceil_div(s.tokens, tokens), nullptr};
  const Index sequences = min_of(s.sequences, s.tokens / shortest_chunked(p));
  const Index count = (s.tokens - 1) / tokens + sequences;
  return {tokens, count, arena.take<Piece>(count)};
}

inline Plan make_plan(const Queue& queue, const Problem& p, Arena& arena) {
  const Shape& s = p.shape;
  const bool per_key = p.decay == Decay::per_key;
  Plan plan{};
  plan.key_panels = static_cast<int>(ceil_div(s.key_dim, kPanel));
  plan.value_panels = static_cast<int>(ceil_div(s.value_dim, kPanel));
  plan.division = {shortest_chunked(p),
                   arena.take<std::uint8_t>(s.sequences * s.value_heads * strips_of(s))};

  // The lengths of packed sequences are on the device. Plan for the worst: one has all the tokens.
  const Index chunks = ceil_div(s.tokens, kChunk);
  const Index segments = plan_segments(sweep_capacity(queue, p), s.batch * s.value_heads,
                                       plan.key_panels, plan.value_panels, chunks);
  plan.chunks = take_pieces(arena, p, kChunk);
  plan.segments = take_pieces(arena, p, kChunk * ceil_div(chunks, segments));

  const Index records = plan.chunks.count * s.value_heads;
  plan.record_bytes =
      static_cast<int>(offsetof(Record, gamma) + sizeof(float) * kPanel * plan.key_panels);
  plan.records = arena.take<std::byte>(records * plan.record_bytes);
  plan.refinements = arena.take<Refinement>(records);
  plan.grams = arena.take<StoredGram>(per_key ? records : 0);
  for (MutableView* decayed : {&plan.decayed_x, &plan.decayed_q, &plan.decayed_k}) {
    if (!per_key) break;
    *decayed = take_tensor(arena, {s.batch, s.tokens, s.value_heads, s.key_dim}, p.v.dtype);
  }
  if (plan.segments.tokens < s.tokens) {
    const Dims shape{s.batch * s.tokens / plan.segments.tokens, s.value_heads,
                     kPanel * (2 * plan.value_panels + plan.key_panels), kPanel * plan.key_panels};
    plan.maps = take_tensor(arena, shape, DType::f32).transposed(2, 3);
  }
  return plan;
}

/// The call, with room in the workspace for each tensor whose rows are not aligned.
inline Problem with_aligned_rows(Problem p, Arena& arena) {
  for (View* input : {&p.q, &p.k, &p.v, &p.x}) {
    if (*input && !has_aligned_rows(*input))
      *input = take_tensor(arena, input->shape, input->dtype);
  }
  if (!has_aligned_rows(p.out)) p.out = take_tensor(arena, p.out.shape, p.out.dtype);
  return p;
}

/// Fills that room. The output too, because tokens outside all sequences have to stay as they are.
inline void launch_alignment(const Queue& queue, const Problem& given, const Problem& aligned) {
  const auto align = [&](const View& from, const View& to) {
    if (from.data == to.data) return;
    launch_repack(queue, from, {const_cast<void*>(to.data), to.dtype, to.shape, to.strides});
  };
  for (const auto input : {&Problem::q, &Problem::k, &Problem::v, &Problem::x}) {
    align(given.*input, aligned.*input);
  }
  if (given.cu_seqlens) align(given.out, aligned.out);
}

template <class T>
void launch_chunked(const Queue& queue, const Problem& p, Plan plan) {
  constexpr int kListThreads = 256;
  if (p.cu_seqlens) launch(queue, list_kernel<kListThreads>, {1, kListThreads}, p, plan);
  for (; plan.reader < p.readers(); ++plan.reader) {
    plan.keeps_states = plan.reader == p.readers() - 1;
    if (p.decay == Decay::per_key) launch_decay<T>(queue, p, plan);
    launch_prepare<T>(queue, p, plan);
    if (plan.maps) {
      launch_sweep<T>(queue, p, plan, true);
      launch_compose(queue, p, plan);
    }
    launch_sweep<T>(queue, p, plan, false);
  }
}

}  // namespace qdelta::detail::gpu
