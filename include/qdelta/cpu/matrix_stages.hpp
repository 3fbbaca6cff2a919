// The stages for the chunk loop with products in bf16 on a matrix unit.
#pragma once

#include "qdelta/cpu/matrix_panel.hpp"

namespace qdelta::detail::cpu {

/// Rounding a state and moving it through L1 take longer than its products on a matrix unit. So a
/// turn of the chunk loop has two chunks, which share that work if they can be joined.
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
    return problem.query_group_size() > 1 ? kMatrixChunk : 2 * kMatrixChunk;
  }

  MatrixStages(const Problem& problem, const Task& /*task*/, Arena& arena, Prefetcher& prefetcher)
      : problem_(with_matrix_chunks(problem)),
        prefetcher_(prefetcher),
        stages_(problem_, arena, products_, prefetcher),
        transposed_keys_(arena.take_rows<float>(panel_rows(problem.shape.key_dim), kMatrixChunk)),
        first_(problem_, arena, transposed_keys_),
        second_(problem_, arena, second_half(transposed_keys_)),
        joined_decay_(panel_rows(problem.shape.key_dim), arena) {}

  /// Products write whole blocks of rows.
  static Index panel_rows(Index keys) { return round_up(keys, kPairBlock); }

  /// The types of v and of the output that the stages work on in the caller's memory.
  static bool takes(DType dtype) { return dtype == DType::f32 || dtype == DType::bf16; }

  /// Comes before the first turn.
  void start() const {
    first_.packing.clear();
    second_.packing.clear();
  }

  /// The unit's work comes first, so that it sleeps only once.
  void prepare(Tokens tokens, Index head, Index query_in_group) {
    const Tokens early{tokens.row, tokens.first, min_of(tokens.count, kMatrixChunk)};
    const Tokens late{tokens.row, tokens.first + early.count, tokens.count - early.count};
    const Rows<float> right = stages_.spare_pairs();
    const Rows<float> sums = stages_.spare_sums();
    has_second_ = late.count > 0;
    // Joining would make the bits depend on whether a prompt is cut between the two.
    const bool may_join =
        has_second_ && !first_.chunk.per_key() && !problem_.options.batch_invariant;

    if (has_second_) second_.prepare_vectors(late, head, query_in_group, right, products_);
    if (first_.prepare_vectors(early, head, query_in_group, right, products_) && may_join) {
      second_.rounded.multiply_with_earlier_keys(late.count, right, sums, products_);
    }
    first_.prepare_weights(early, head, sums);
    if (has_second_) second_.prepare_weights(late, head, sums);

    joined_ = may_join && first_.chunk.total_log_decay > kStrongestJoinedLogDecay;
    if (!joined_) return;
    joined_decay_.set_for_all_keys(first_.chunk.total_log_decay + second_.chunk.total_log_decay);
    float* since_start = second_.chunk.since_start;
    S::scale(since_start, first_.chunk.state_decay.whole[0], since_start, kMatrixChunk);
  }

  /// Queues what the next `prepare` would read.
  void prefetch(Tokens tokens, Index head, bool after_neighbour) const {
    first_.chunk.prefetch(prefetcher_, first_.packing, tokens, head, 0, after_neighbour);
  }

  /// How often `run` steps the prefetcher.
  [[nodiscard]] Index prefetch_steps(Index /*tokens*/) const {
    if (joined_) return stages_.joined_prefetch_steps();
    return (has_second_ ? 2 : 1) * stages_.prefetch_steps();
  }

  /// Takes a panel through the chunks. `kept` serves the query heads that come without `v`.
  void run(Panel state, Panel /*next*/, const Block& v, Rows<float> kept, const MutableBlock& out,
           bool updates) {
    if (joined_) return stages_.run_joined(first_, second_, joined_decay_, state, v, out);
    const Rows<float> residuals = problem_.query_group_size() > 1 ? kept : stages_.own_residuals();
    stages_.run(first_, state, v, residuals, out, updates);
    if (!has_second_) return;
    stages_.run(second_, state, v.some_rows(kMatrixChunk, kMatrixChunk), residuals,
                out.some_rows(kMatrixChunk, kMatrixChunk), updates);
  }

 private:
  static Problem with_matrix_chunks(Problem problem) {
    problem.options.chunk = kMatrixChunk;
    return problem;
  }

  /// An arena that only measures gives no memory to point into.
  static Rows<float> second_half(Rows<float> keys) {
    return keys.data == nullptr ? keys : keys.from(0, kMatrixChunk / 2);
  }

  Products products_;
  Problem problem_;
  Prefetcher& prefetcher_;
  Stages stages_;
  Rows<float> transposed_keys_;  ///< K × C pairs: those of both chunks, side by side
  MatrixChunk<S, Products> first_;
  MatrixChunk<S, Products> second_;
  StateDecay<S> joined_decay_;
  bool has_second_ = false;
  bool joined_ = false;
};

}  // namespace qdelta::detail::cpu
