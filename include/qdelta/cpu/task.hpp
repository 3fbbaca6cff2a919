// What the scheduler hands to a kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "qdelta/core/problem.hpp"
#include "qdelta/cpu/tuning.hpp"
#include "qdelta/simd/rows.hpp"

namespace qdelta::detail::cpu {

enum class Kernel : std::uint8_t {
  chunked,
  chunked_bf16,  ///< with the long products on a matrix unit
  key_major,     ///< the token loop, on the caller's state of K rows
  value_major,   ///< the token loop, on the caller's state of V rows
  on_copy,       ///< the token loop, on a padded copy of the state
  prepare,       ///< no more than `Chunk::prepare` on one chunk, for tasks of `chunked`
};

class Handover;
class PreparedChunks;

/// Some columns of the states of some heads, to the end of one sequence.
struct Task {
  Index sequence = 0;
  Index first_place = 0;  ///< in the order of `value_head_at`
  Index heads = 1;
  Index first_column = 0;
  Index columns = 0;
  Kernel kernel = Kernel::chunked;
  bool is_last = false;  ///< the task after it is another thread's
  Index slice = 0;       ///< which of the tasks that have these heads
  Index tokens_done = 0;
  void* given_states = nullptr;  ///< after those tokens, if it is part of another thread's task
  Handover* handover = nullptr;  ///< its thread's, if others may take parts of it
  const PreparedChunks* prepared = nullptr;  ///< if other threads prepare its chunks

  template <class Void>
  [[nodiscard]] QDELTA_CPU_INLINE BasicBlock<Void> own_columns(
      const BasicBlock<Void>& block) const {
    return block.some_columns(first_column, columns);
  }
};

/// One of `groups` sets of output heads that share no q or k with the rest, over one sequence.
/// One thread sums their gradients, in a fixed order.
struct BackwardTask {
  Index sequence = 0;
  Index group = 0;
  Index groups = 1;
};

/// Orders the value heads so that those which share a key head are neighbours.
QDELTA_CPU_INLINE Index value_head_at(const Problem& problem, Index place) {
  const Shape& shape = problem.shape;
  if (problem.head_map == HeadMap::interleaved) return place;
  const Index group = shape.value_heads / shape.key_heads;
  return problem.sharing_head(place / group, place % group, shape.value_heads, shape.key_heads);
}

QDELTA_CPU_INLINE Index chunk_size(const Problem& problem) {
  if (problem.options.method == Method::recurrent) return 1;
  return problem.options.chunk > 0 ? min_of(problem.options.chunk, kLargestChunk) : kDefaultChunk;
}

/// Of some columns of a state, in the type of the arithmetic.
QDELTA_CPU_INLINE Index state_bytes(const Problem& problem, Index columns) {
  return problem.shape.key_dim * columns * (problem.options.precision == Precision::f64 ? 8 : 4);
}

/// Consecutive tokens of one row of the batch.
struct Tokens {
  Index row;
  Index first;
  Index count;
};

/// The chunk that follows `done` tokens of sequence n. It ends with the sequence, with the
/// committed tokens, and where a snapshot is due.
QDELTA_CPU_INLINE Tokens chunk_after(const Problem& problem, Index n, Index done) {
  const Sequence sequence = problem.sequence(n);
  const Index committed = problem.committed(n);
  Index count = min_of(chunk_size(problem), sequence.length() - done);
  if (done < committed) count = min_of(count, committed - done);
  if (problem.snapshots) {
    count = min_of(count, problem.snapshot_every - done % problem.snapshot_every);
  }
  return {sequence.row, sequence.begin + done, count};
}

/// The tokens × D block of one head in a [B, T, H, D] tensor.
template <class Void>
QDELTA_CPU_INLINE BasicBlock<Void> token_block(const BasicView<Void>& tensor, Tokens tokens,
                                               Index head) {
  return block_at(tensor, tensor.offset(tokens.row, tokens.first, head), tokens.count,
                  tensor.shape[3], tensor.strides[1], tensor.strides[3]);
}

/// The 1 × tokens block of one head in a [B, T, H] tensor.
template <class Void>
QDELTA_CPU_INLINE BasicBlock<Void> gate_block(const BasicView<Void>& tensor, Tokens tokens,
                                              Index head) {
  return block_at(tensor, tensor.offset(tokens.row, tokens.first, head), 1, tokens.count, 0,
                  tensor.strides[1]);
}

/// The K × V block at the given leading indices of a tensor of states.
template <class Void, class... Indices>
QDELTA_CPU_INLINE BasicBlock<Void> state_block(const BasicView<Void>& states, Indices... index) {
  constexpr int kAxis = sizeof...(index);
  return block_at(states, states.offset(index...), states.shape[kAxis], states.shape[kAxis + 1],
                  states.strides[kAxis], states.strides[kAxis + 1]);
}

/// A task's columns of the states that its sequence reads and writes. Each may be absent.
/// It is a template on the kernel's `Simd`, so that no two instruction sets share its code.
template <class S>
class TaskStates {
 public:
  QDELTA_CPU_INLINE TaskStates(const Problem& problem, const Task& task)
      : problem_(problem), task_(task) {}

  [[nodiscard]] QDELTA_NEVER_INLINE Block initial(Index head) const {
    const Index slot = problem_.initial_slot(task_.sequence);
    return slot < 0 ? Block{} : task_.own_columns(state_block(problem_.initial, slot, head));
  }

  /// For the state after `Problem::committed` tokens.
  [[nodiscard]] QDELTA_NEVER_INLINE MutableBlock final(Index head) const {
    const Index slot = problem_.final_slot(task_.sequence);
    return slot < 0 ? MutableBlock{} : task_.own_columns(state_block(problem_.final, slot, head));
  }

  /// For the state after `done` tokens, 1 or more.
  [[nodiscard]] QDELTA_NEVER_INLINE MutableBlock snapshot(Index done, Index head) const {
    if (!problem_.snapshots || done % problem_.snapshot_every != 0) return {};
    const Index entry = problem_.snapshot_entry(task_.sequence, done / problem_.snapshot_every - 1);
    if (entry < 0) return {};
    return task_.own_columns(state_block(problem_.snapshots, task_.sequence, entry, head));
  }

 private:
  const Problem& problem_;
  const Task& task_;
};

/// A bump allocator over one thread's scratch memory. With no memory, it only measures: a kernel's
/// constructor is thus the one statement of what it needs.
class Arena {
 public:
  static constexpr Index kLine = 64;

  QDELTA_CPU_INLINE explicit Arena(std::byte* memory = nullptr) : memory_(memory) {}

  template <class Real>
  QDELTA_CPU_INLINE Real* take(Index count) {
    const Index start = used_;
    used_ += round_up(count * Index{sizeof(Real)}, kLine);
    return memory_ == nullptr ? nullptr : reinterpret_cast<Real*>(memory_ + start);
  }

  /// Rows start on cache lines, an odd number apart, so that a column spreads over the cache's
  /// sets.
  template <class Real>
  QDELTA_CPU_INLINE Rows<Real> take_rows(Index rows, Index width) {
    constexpr Index kPerLine = kLine / Index{sizeof(Real)};
    const Index stride = (ceil_div(width, kPerLine) | 1) * kPerLine;
    return {take<Real>(rows * stride), stride};
  }

  [[nodiscard]] QDELTA_CPU_INLINE Index used() const { return used_; }

 private:
  std::byte* memory_;
  Index used_ = 0;
};

}  // namespace qdelta::detail::cpu
