// The chunk loop.
#pragma once

#include "qdelta/cpu/handover.hpp"
#include "qdelta/cpu/prefetch.hpp"
#include "qdelta/cpu/state.hpp"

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
        callers_(problem, task_),
        committed_(problem.committed(task.sequence)),
        width_(round_up(task.columns, kPanel)),
        stages_(problem, task_, arena, prefetcher_),
        z_(arena.take_rows<Real>(chunk_size(problem), width_)),
        out_(arena.take_rows<Real>(chunk_size(problem), width_)),
        states_(arena.take<Real>(
            task.heads * State::elements(Stages::panel_rows(problem.shape.key_dim), width_))) {}

  void run(const Sequence& sequence) {
    stages_.start();
    offer_half(sequence);
    for (Index member = 0; member < task_.heads; ++member) {
      const bool taken_over = task_.given_states != nullptr;
      state(member).read(taken_over ? given_state<const void>(task_, member)
                                    : callers_.initial(head(member)));
      if (!taken_over) save(member);
    }
    for (Tokens tokens = next_chunk(); tokens.count > 0;) {
      task_.tokens_done += tokens.count;
      const Tokens next = next_chunk();
      for (Index member = 0; member < task_.heads; ++member) {
        for (Index query_in_group = 0; query_in_group < problem_.query_group_size();
             ++query_in_group) {
          stages_.prepare(tokens, head(member), query_in_group);
          const bool last = member + 1 == task_.heads;
          if (query_in_group == 0) queue_prefetch(last ? next : tokens, last ? 0 : member + 1);
          run_chunk(tokens, member, query_in_group);
        }
        save(member);
      }
      give_half_if_asked(sequence);
      offer_half(sequence);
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

  [[nodiscard]] Tokens next_chunk() const {
    return chunk_after(problem_, task_.sequence, task_.tokens_done);
  }

  /// Writes the state wherever the caller wants it after the tokens so far.
  void save(Index member) const {
    const Index done = task_.tokens_done;
    if (done > 0) state(member).write(callers_.snapshot(done, head(member)));
    if (done == committed_) state(member).write(callers_.final(head(member)));
  }

  template <class Void>
  [[nodiscard]] BasicBlock<Void> given_state(const Task& part, Index member) const {
    const Index keys = problem_.shape.key_dim;
    Real* data = static_cast<Real*>(part.given_states) + member * keys * part.columns;
    return {data, dtype_of<Real>, keys, part.columns, part.columns, 1};
  }

  [[nodiscard]] bool can_divide(const Sequence& sequence) const {
    return task_.handover != nullptr && task_.heads * width_ > kPanel &&
           sequence.length() - task_.tokens_done >= kFewestTokensToHandOver;
  }

  void offer_half(const Sequence& sequence) const {
    if (task_.handover == nullptr) return;
    const Index work = (sequence.length() - task_.tokens_done) * task_.heads * width_;
    task_.handover->offer(can_divide(sequence) ? work : 0);
  }

  /// Half of the heads, or of the last head's panels.
  void give_half_if_asked(const Sequence& sequence) {
    Handover* taker = can_divide(sequence) ? task_.handover->accept_request() : nullptr;
    if (taker == nullptr) return;

    Task part = task_;
    part.given_states = taker->states();
    const bool by_heads = task_.heads > 1;
    const Index first_member = by_heads ? ceil_div(task_.heads, 2) : 0;
    const Index first_column = by_heads ? 0 : round_up(width_ / 2, kPanel);
    part.first_place += first_member;
    part.heads -= first_member;
    part.first_column += first_column;
    part.columns -= first_column;
    for (Index member = first_member; member < task_.heads; ++member) {
      state(member).from_column(first_column).write(given_state<void>(part, member - first_member));
    }
    taker->give(part);
    if (by_heads) {
      task_.heads = first_member;
    } else {
      task_.columns = width_ = first_column;
    }
  }

  void queue_prefetch(Tokens tokens, Index member) {
    prefetcher_.clear();
    if (tokens.count == 0) return;
    const Index h = head(member);
    stages_.prefetch(tokens, h, member > 0);
    prefetcher_.add(task_.own_columns(token_block(problem_.v, tokens, h)));
    prefetcher_.add(task_.own_columns(token_block(problem_.out, tokens, problem_.output_head(h))));
    prefetcher_.spread_over(width_ / kPanel * stages_.prefetch_steps(tokens.count));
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
    if (fits_tiles(v)) return v;
    Pack<S>::read(v, z_, width_);
    return block_of<const void>(z_, tokens);
  }

  /// The first query head of a group takes v, and leaves in `z_` what the others need of it. The
  /// last updates the state.
  void run_chunk(Tokens tokens, Index member, Index query_in_group) {
    const Index h = head(member);
    const Block v = query_in_group == 0 ? values(tokens, h) : Block{};
    const MutableBlock target = task_.own_columns(
        token_block(problem_.out, tokens, problem_.output_head(h, query_in_group)));
    const bool direct = fits_tiles(target);
    const MutableBlock out = direct ? target : block_of<void>(out_, tokens);
    const bool updates = query_in_group + 1 == problem_.query_group_size();
    const auto after_last = state(member + 1 < task_.heads ? member + 1 : 0).panel(0);
    for (Index column = 0; column < width_; column += kPanel) {
      const auto next =
          column + kPanel < width_ ? state(member).panel(column + kPanel) : after_last;
      stages_.run(state(member).panel(column), next, v.some_columns(column, kPanel),
                  z_.from(0, column), out.some_columns(column, kPanel), updates);
    }
    if (!direct) Pack<S>::write(out_, target);
  }

  const Problem& problem_;
  Task task_;  ///< what is left of it
  TaskStates<S> callers_;
  Index committed_;
  Index width_;
  Prefetcher prefetcher_;
  Stages stages_;
  Rows<Real> z_;
  Rows<Real> out_;
  Real* states_;
};

}  // namespace qdelta::detail::cpu
