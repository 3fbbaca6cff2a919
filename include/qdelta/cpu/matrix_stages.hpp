// The stages for the chunk loop with products in bf16 on a matrix unit.
#pragma once

#include <optional>

#include "qdelta/cpu/matrix_panel.hpp"

namespace qdelta::detail::cpu {

/// Moving a state through L1 takes longer than its products on a matrix unit. So a turn of the
/// chunk loop has several chunks, and a panel goes through all of them before the next one starts.
///
/// `Products` has the members of `X86PairProducts`.
template <class S, class Products>
class MatrixStages {
  using Stages = MatrixPanelStages<S, Products>;
  using Panel = typename Stages::Panel;

 public:
  static constexpr int kPanelVectors = Panel::kWidth / S::kLanes;

  /// The size of the chunk loop's turns. Query heads that share a state read it between chunks.
  static Index tokens_in_turn(const Problem& problem) {
    return problem.query_group_size() > 1 ? kMatrixChunk : kMatrixChunksTogether * kMatrixChunk;
  }

  MatrixStages(const Problem& problem, const Task& /*task*/, Arena& arena, Prefetcher& prefetcher)
      : problem_(with_matrix_chunks(problem)),
        prefetcher_(prefetcher),
        stages_(problem_, arena, products_, prefetcher) {
    for (Index n = 0; n * kMatrixChunk < tokens_in_turn(problem); ++n) {
      chunks_[n].emplace(problem_, arena);
    }
  }

  /// Products write whole blocks of rows.
  static Index panel_rows(Index keys) { return round_up(keys, kPairBlock); }

  /// The types of v and of the output that the stages work on in the caller's memory.
  static bool takes(DType dtype) { return dtype == DType::f32 || dtype == DType::bf16; }

  /// Comes before the first turn.
  void start() const {
    for (const auto& chunk : chunks_) {
      if (chunk) chunk->packing.clear();
    }
  }

  /// The unit's work comes first, so that it sleeps only once.
  void prepare(Tokens tokens, Index head, Index query_in_group) {
    count_ = ceil_div(tokens.count, kMatrixChunk);
    const auto part = [&](Index n) {
      const Index done = n * kMatrixChunk;
      return Tokens{tokens.row, tokens.first + done, min_of(kMatrixChunk, tokens.count - done)};
    };
    for (Index n = 0; n < count_; ++n) {
      chunks_[n]->prepare_vectors(part(n), head, query_in_group, stages_.spare_pairs(), products_);
    }
    for (Index n = 0; n < count_; ++n)
      chunks_[n]->prepare_weights(part(n), head, stages_.spare_sums());
  }

  /// Queues what the next `prepare` would read.
  void prefetch(Tokens tokens, Index head, bool after_neighbour) const {
    const auto& first = *chunks_[0];
    first.chunk.prefetch(prefetcher_, first.packing, tokens, head, 0, after_neighbour);
  }

  /// How often `run` steps the prefetcher.
  [[nodiscard]] Index prefetch_steps(Index /*tokens*/) const {
    return count_ * stages_.prefetch_steps();
  }

  /// Takes a panel through the chunks. `kept` serves the query heads that come without `v`.
  void run(Panel state, Panel /*next*/, const Block& v, Rows<float> kept, const MutableBlock& out,
           bool updates) {
    const Rows<float> residuals = problem_.query_group_size() > 1 ? kept : stages_.own_residuals();
    for (Index n = 0; n < count_; ++n) {
      stages_.run(*chunks_[n], state, v.some_rows(n * kMatrixChunk, kMatrixChunk), residuals,
                  out.some_rows(n * kMatrixChunk, kMatrixChunk), updates);
    }
  }

 private:
  static Problem with_matrix_chunks(Problem problem) {
    problem.options.chunk = kMatrixChunk;
    return problem;
  }

  Products products_;
  Problem problem_;
  Prefetcher& prefetcher_;
  Stages stages_;
  std::optional<MatrixChunk<S, Products>> chunks_[kMatrixChunksTogether];
  Index count_ = 0;  ///< of the chunks that have been prepared
};

}  // namespace qdelta::detail::cpu
