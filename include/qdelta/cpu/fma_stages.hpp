// A chunk's stages for the chunk loop, with every product on vector FMAs.
#pragma once

#include <new>

#include "qdelta/cpu/panel.hpp"
#include "qdelta/cpu/prepared_chunks.hpp"
#include "qdelta/simd/processor.hpp"

namespace qdelta::detail::cpu {

/// Prepares the task's next chunk for other threads, in memory that starts with the `Chunk`.
/// Returns the bytes that this needs, and does nothing else if `memory` is null.
template <class S>
Index prepare_for_others(const Problem& problem, const Task& task, std::byte* memory) {
  Arena arena(memory);
  auto* place = arena.take<Chunk<S>>(1);
  const Packing<S> packing(problem, arena);
  Chunk<S> chunk(problem, arena);
  if (memory != nullptr) {
    packing.clear();
    chunk.prepare(packing, chunk_after(problem, task.sequence, task.tokens_done),
                  value_head_at(problem, task.first_place), 0);
    new (place) Chunk<S>(chunk);
  }
  return arena.used();
}

template <class S, int kVectors>
class FmaStages {
  using Real = typename S::Real;
  using Panel = cpu::Panel<S, kVectors>;
  using Stages = PanelStages<S, kVectors>;

 public:
  static constexpr int kPanelVectors = kVectors;

  FmaStages(const Problem& problem, const Task& task, Arena& arena, Prefetcher& prefetcher)
      : problem_(problem),
        task_(task),
        prefetcher_(prefetcher),
        packing_(problem, arena),
        own_(problem, arena),
        spare_{arena.take<Real>(chunk_size(problem) * Panel::kWidth)} {}

  static Index panel_rows(Index keys) { return keys; }

  /// The types of v and of the output that the stages work on in the caller's memory.
  static bool takes(DType dtype) { return dtype == dtype_of<Real>; }

  /// Comes before the first chunk.
  void start() const { packing_.clear(); }

  void prepare(Tokens tokens, Index head, Index query_in_group) {
    if (task_.prepared != nullptr && chunks_started_ % kChunksPerReport == 0) {
      task_.prepared->reach(task_.slice, chunks_started_);
    }
    chunk_ = from_helper(chunks_started_++);
    if (chunk_ != nullptr) return;
    own_.prepare(packing_, tokens, head, query_in_group);
    chunk_ = &own_;
  }

  /// Queues what the next `prepare` would read, or what a helper has made of that.
  void prefetch(Tokens tokens, Index head, bool after_neighbour) const {
    if (task_.prepared != nullptr) {
      prefetcher_.add(task_.prepared->entry(chunks_started_ + 1), Arena::kLine + sizeof own_);
    }
    if (const Chunk<S>* next = from_helper(chunks_started_))
      return next->prefetch_results(prefetcher_);
    own_.prefetch(prefetcher_, packing_, tokens, head, 0, after_neighbour);
  }

  /// How often `run` steps the prefetcher.
  [[nodiscard]] Index prefetch_steps(Index tokens) const {
    return Stages(own_, problem_, prefetcher_).prefetch_steps(2 * tokens);
  }

  /// Takes a panel through the chunk, and fetches the `next`. Without `v`, Z is known.
  void run(Panel state, Panel next, const Block& v, Rows<Real> z, const MutableBlock& out,
           bool updates) const {
    const Stages stages(*chunk_, problem_, prefetcher_);
    if (v && chunk_->erases()) {
      stages.solve_and_read(state, v.as<const Real>(), z, out.as<Real>());
    } else {
      // With x = 0 there is nothing to solve: Z = Diag(β) V.
      for (Index i = 0; v && i < v.rows; ++i) {
        S::scale(z[i], chunk_->beta[i], v.as<const Real>()[i], Panel::kWidth);
      }
      stages.read(state, z, out.as<Real>());
    }
    if (!updates) return;
    stages.update_state(state, z, state, spare_, states_stay_in_l2_ ? 0 : address_of(next.data));
  }

 private:
  /// Null if no helper has prepared that chunk yet.
  [[nodiscard]] const Chunk<S>* from_helper(Index number) const {
    if (task_.prepared == nullptr || !task_.prepared->has(number)) return nullptr;
    return std::launder(reinterpret_cast<const Chunk<S>*>(task_.prepared->memory_of(number)));
  }

  const Problem& problem_;
  const Task& task_;
  Prefetcher& prefetcher_;
  Packing<S> packing_;
  Chunk<S> own_;
  Panel spare_;
  const Chunk<S>* chunk_ = nullptr;  ///< the one that has been prepared
  Index chunks_started_ = 0;
  /// Intel's processors with AVX-512 have room for them beside the inputs.
  bool states_stay_in_l2_ = sizeof(typename S::Vec) == 64 && amd_family<S>() == 0;
};

}  // namespace qdelta::detail::cpu
