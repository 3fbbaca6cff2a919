// The chunk loop.
#pragma once

#include <tuple>

#include "qdelta/cpu/panel.hpp"
#include "qdelta/cpu/shared_grams.hpp"

namespace qdelta::detail::cpu {

/// Takes a task's heads through each chunk together, so that they share its pages, q and k.
/// `Stages` is `FmaStages` or `MatrixStages`.
template <class S, class Stages>
class ChunkedKernel {
  using Real = typename S::Real;
  static constexpr int kVectors = Stages::kPanelVectors;
  using State = PanelState<S, kVectors>;
  static constexpr Index kPanel = kTileWidth<S, kVectors>;

 public:
  ChunkedKernel(const Problem& problem, const Task& task, Arena& arena)
      : problem_(problem),
        task_(task),
        callers_(problem, task),
        committed_(problem.committed(task.sequence)),
        width_(round_up(task.columns, kPanel)),
        grams_(task.shared_grams, task.slices, gram_bytes(problem)),
        packing_(problem, arena),
        chunk_(problem, arena),
        stages_(chunk_, problem, task.heads, arena, prefetcher_),
        z_(arena.take_rows<Real>(chunk_size(problem), width_)),
        out_(arena.take_rows<Real>(chunk_size(problem), width_)),
        states_(arena.take<Real>(
            task.heads * State::elements(Stages::panel_rows(problem.shape.key_dim), width_))) {}

  void run(const Sequence& sequence) {
    packing_.clear();
    for (Index member = 0; member < task_.heads; ++member) {
      state(member).read(callers_.initial(head(member)));
      save(0, member);
    }
    tokens_to_share_ = chunk_at(sequence, sequence.begin);
    for (Tokens tokens = tokens_to_share_; tokens.count > 0; ++chunks_done_) {
      if (task_.shared_grams != nullptr && chunks_done_ % task_.slices == 0) share_grams(sequence);
      const Tokens next = chunk_at(sequence, tokens.first + tokens.count);
      for (Index member = 0; member < task_.heads; ++member) {
        for (Index query_in_group = 0; query_in_group < problem_.query_group_size();
             ++query_in_group) {
          prepare(tokens, member, query_in_group);
          const bool last = member + 1 == task_.heads;
          if (query_in_group == 0) queue_prefetch(last ? next : tokens, last ? 0 : member + 1);
          run_chunk(tokens, member, query_in_group);
        }
        save(next.first - sequence.begin, member);
      }
      tokens = next;
    }
  }

 private:
  [[nodiscard]] Index head(Index member) const {
    return value_head_at(problem_, task_.first_place + member);
  }

  [[nodiscard]] State state(Index member) const {
    const Index keys = problem_.shape.key_dim;
    const Index rows = Stages::panel_rows(keys);
    return {states_ + member * State::elements(rows, width_), keys, width_, rows};
  }

  /// A chunk ends with its sequence, with the committed tokens, and where a snapshot is due.
  [[nodiscard]] Tokens chunk_at(const Sequence& sequence, Index first) const {
    const Index done = first - sequence.begin;
    Index count = min_of(chunk_size(problem_), sequence.end - first);
    if (done < committed_) count = min_of(count, committed_ - done);
    if (problem_.snapshots) {
      count = min_of(count, problem_.snapshot_every - done % problem_.snapshot_every);
    }
    return {sequence.row, first, count};
  }

  /// Writes the state after `done` tokens wherever the caller wants it.
  void save(Index done, Index member) {
    const auto write = [&](const MutableBlock& to) {
      if (!to) return;
      stages_.complete(state(member), width_, member);
      state(member).write(to);
    };
    if (done > 0) write(callers_.snapshot(done, head(member)));
    if (done == committed_) write(callers_.final(head(member)));
  }

  /// Forms up to two of this task's share of the Gram matrices, and so gets ahead of their use.
  void share_grams(const Sequence& sequence) {
    const auto skip = [&](Index chunks) {
      for (to_share_ += chunks; chunks > 0; --chunks) {
        tokens_to_share_ = chunk_at(sequence, tokens_to_share_.first + tokens_to_share_.count);
      }
    };
    if (chunks_done_ == 0) skip(task_.slice);
    const Index end = min_of(grams_.reach(task_.slice, chunks_done_), to_share_ + 2 * task_.slices);
    for (; to_share_ < end && tokens_to_share_.count > 0; skip(task_.slices)) {
      chunk_.prepare(packing_, tokens_to_share_, head(0), 0);
      std::memcpy(grams_.gram(to_share_), chunk_.gram.data, std::size_t(gram_bytes(problem_)));
      grams_.publish(to_share_);
      packing_.clear();
    }
  }

  void prepare(Tokens tokens, Index member, Index query_in_group) {
    if (task_.shared_grams == nullptr || !grams_.has(chunks_done_)) {
      return stages_.prepare(packing_, tokens, head(member), query_in_group, member);
    }
    Packing<S> with_gram = packing_;
    with_gram.gram.data = static_cast<Real*>(grams_.gram(chunks_done_));
    std::ignore = with_gram.update(problem_, tokens, head(member), query_in_group);
    chunk_.prepare_around_gram(with_gram, tokens, head(member));
  }

  void queue_prefetch(Tokens tokens, Index member) {
    prefetcher_.clear();
    if (tokens.count == 0) return;
    const Index h = head(member);
    if (task_.shared_grams != nullptr) {
      prefetcher_.add(grams_.entry(chunks_done_ + 1), grams_.entry_bytes());
      if ((chunks_done_ + 1) % task_.slices == 0) {
        packing_.prefetch(prefetcher_, problem_, tokens_to_share_, h, 0);
      }
    }
    chunk_.prefetch(prefetcher_, packing_, tokens, h, 0, member > 0);
    prefetcher_.add(task_.own_columns(token_block(problem_.v, tokens, h)));
    prefetcher_.add(task_.own_columns(token_block(problem_.out, tokens, problem_.output_head(h))));
    prefetcher_.spread_over(width_ / kPanel * stages_.prefetch_steps(2 * tokens.count));
  }

  /// Tiles can work on the caller's memory itself if it has their type and width.
  template <class Void>
  [[nodiscard]] bool fits_tiles(const BasicBlock<Void>& block) const {
    return Stages::takes(block.dtype) && block.column_stride == 1 && block.columns == width_;
  }

  template <class Void>
  [[nodiscard]] BasicBlock<Void> block_of(Rows<Real> scratch, Tokens tokens) const {
    return {scratch.data, dtype_of<Real>, tokens.count, width_, scratch.stride, 1};
  }

  Block values(Tokens tokens, Index h) const {
    const Block v = task_.own_columns(token_block(problem_.v, tokens, h));
    if (chunk_.erases() && fits_tiles(v)) return v;
    Pack<S>::read(v, z_, width_);
    // With x = 0 there is nothing to solve: Z = Diag(β) V.
    if (!chunk_.erases() && problem_.beta) {
      for (Index i = 0; i < tokens.count; ++i) S::scale(z_[i], chunk_.beta[i], z_[i], width_);
    }
    return block_of<const void>(z_, tokens);
  }

  /// The first query head of a group solves for Z on the way, and the last updates the state.
  void run_chunk(Tokens tokens, Index member, Index query_in_group) {
    const Index h = head(member);
    const Block v = query_in_group == 0 ? values(tokens, h) : Block{};
    const MutableBlock target = task_.own_columns(
        token_block(problem_.out, tokens, problem_.output_head(h, query_in_group)));
    const bool direct = fits_tiles(target);
    const MutableBlock out = direct ? target : block_of<void>(out_, tokens);
    for (Index column = 0; column < width_; column += kPanel) {
      const Panel<S, kVectors> panel = state(member).panel(column);
      const Rows<Real> z = z_.from(0, column);
      if (query_in_group == 0 && chunk_.erases()) {
        stages_.solve_and_read(panel, v.some_columns(column, kPanel), z,
                               out.some_columns(column, kPanel));
      } else {
        stages_.read(panel, z, out.some_columns(column, kPanel));
      }
      if (query_in_group + 1 == problem_.query_group_size()) stages_.update_state(panel, z);
    }
    if (!direct) Pack<S>::write(out_, target);
  }

  const Problem& problem_;
  const Task& task_;
  TaskStates<S> callers_;
  Index committed_;
  Index width_;
  SharedGrams grams_;
  Index chunks_done_ = 0;
  Index to_share_ = 0;  ///< the next chunk whose Gram matrix this task forms for the others
  Tokens tokens_to_share_{};
  Prefetcher prefetcher_;
  Packing<S> packing_;
  Chunk<S> chunk_;
  Stages stages_;
  Rows<Real> z_;
  Rows<Real> out_;
  Real* states_;
};

}  // namespace qdelta::detail::cpu
