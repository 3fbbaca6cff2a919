// A random step of a serving engine, judged against its sequences, each run alone by a plain call.
#pragma once

#include <array>
#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "properties/cases.hpp"

namespace qdelta::test {

inline std::array<Tensor*, 7> token_tensors(Case& c) {
  return {&c.q, &c.k, &c.v, &c.log_decay, &c.beta, &c.lambda, &c.x};
}

/// Ends cu_seqlens before the last sequence, and fills the tokens of that with NaN.
inline detail::Sequence make_last_sequence_padding(Case& c) {
  const detail::Sequence last = sequences_of(c).back();
  for (Tensor* tensor : token_tensors(c)) fill(tensor->view().slice(1, last.begin, last.end), NAN);
  c.cu_seqlens = Tensor(c.cu_seqlens.view().slice(0, 0, last.slot + 1));
  c.initial_state = Tensor(c.initial_state.view().slice(0, 0, last.slot));
  return last;
}

class EngineStep {
 public:
  explicit EngineStep(Trial& trial) : trial_(trial), random_(trial.random) {
    draw_tokens();
    const auto count = static_cast<Index>(sequences_.size());
    Index longest = 0;
    for (const auto& sequence : sequences_) longest = std::max(longest, sequence.length());
    every_ = longest <= 8 ? random_.pick<Index>({1, 1, 2}) : random_.pick<Index>({20, 64, 64});
    make_pool(count * (longest / every_ + 2) + 2);

    slots_ = indices({count});
    if (random_.chance(0.6)) initial_slots_ = indices({count});
    if (random_.chance(0.6)) commit_ = indices({count});
    if (random_.chance(0.4)) snapshot_slots_ = indices({count, longest / every_ + 1});
    want_out_ = Tensor(c_.shape().output(), DType::f64);
    for (Index n = 0; n < count; ++n) draw_sequence(n);
  }

  template <class Forward>
  void check(const Forward& forward) {
    // Rows of a separate final pool start as NaN, so a kernel that read them would show.
    const bool in_place = random_.chance(0.75);
    Tensor pool = in_place ? pool_ : poisoned(pool_.shape(), pool_.dtype());
    const Tensor before = pool;
    Tensor out = poisoned(want_out_.shape(), trial_.result_type());
    forward(c_.inputs(),
            States{.initial = in_place ? pool : pool_,
                   .final = pool,
                   .layout = c_.state_layout,
                   .slots = slots_,
                   .snapshot_every = every_,
                   .initial_slots = initial_slots_,
                   .snapshot_slots = snapshot_slots_,
                   .commit = commit_,
                   .padding_slot = padding_slot_},
            MutableView(out), trial_.options);

    INFO(trial_.describe());
    const bool initial_slots{initial_slots_}, commit{commit_}, snapshot_slots{snapshot_slots_};
    CAPTURE(in_place, initial_slots, commit, snapshot_slots, every_);
    for (Index row = 0; row < pool.shape()[0]; ++row) {
      if (written_[static_cast<std::size_t>(row)]) continue;
      CAPTURE(row);
      CHECK(same_bits(pool.view().select(0, row), before.view().select(0, row)));
      fill(pool.view().select(0, row), 0);
    }
    for (const detail::Sequence& sequence : padding_) {
      const View tokens = tokens_of(out, sequence);
      CHECK(relative_error(tokens, Tensor(tokens.shape)) == 0);
    }
    trial_.check_close({out, pool}, {want_out_, want_pool_});
  }

 private:
  /// Prompts, or decode steps with or without drafts.
  void draw_tokens() {
    Recipe& recipe = trial_.recipe;
    recipe.initial_state = true;
    // Few tokens may be left once some are padding, and the error of a handful of numbers is luck.
    recipe.key_dim = std::max<Index>(recipe.key_dim, 8);
    recipe.value_dim = std::max<Index>(recipe.value_dim, 16);
    recipe.batch = 1;
    if (random_.chance()) {
      recipe.batch = 5;
      recipe.tokens = random_.pick<Index>({1, 1, 2, 4, 5, 8});
      if (random_.chance()) {
        for (Index n = 0; n < recipe.batch; ++n) {
          recipe.lengths.push_back(random_.chance() ? recipe.tokens
                                                    : random_.integer(0, recipe.tokens));
        }
      }
    } else {
      trial_.pack_sequences();
    }
    const bool trailing = !recipe.lengths.empty() && random_.chance();
    if (trailing) recipe.lengths.push_back(random_.pick<Index>({1, 3, 70}));
    c_ = generate(recipe);
    if (trailing) padding_.push_back(make_last_sequence_padding(c_));
    sequences_ = sequences_of(c_);
  }

  /// Rows hold NaN until a sequence's state is put there.
  void make_pool(Index rows) {
    Dims shape = state_shape(c_.shape(), c_.state_layout);
    shape[0] = rows;
    pool_ = poisoned(shape, trial_.result_type());
    want_pool_ = Tensor(shape, DType::f64);
    written_.resize(static_cast<std::size_t>(rows));
    free_rows_.resize(written_.size());
    std::iota(free_rows_.begin(), free_rows_.end(), 0);
    if (random_.chance()) {
      padding_slot_ = 0;
      free_rows_.erase(free_rows_.begin());
    }
  }

  /// Entries that are never set lie outside the pool, and have to be ignored.
  [[nodiscard]] Tensor indices(const Dims& shape) const {
    Tensor made(shape, random_.pick({DType::i32, DType::i64}));
    fill(made, 1 << 30);
    return made;
  }

  Index take_row() {
    const auto at = free_rows_.begin() + random_.integer(0, std::ssize(free_rows_) - 1);
    const Index row = *at;
    free_rows_.erase(at);
    return row;
  }

  [[nodiscard]] Index no_slot() const {
    return random_.pick<Index>({-1, -7, padding_slot_.value_or(-1), padding_slot_.value_or(-1)});
  }

  [[nodiscard]] MutableView start_of(Index n) { return c_.initial_state.view().select(0, n); }

  /// Picks where sequence n starts. Returns that row if it alone reads it, and else −1.
  Index draw_start(Index n, Index slot) {
    const Index way = initial_slots_ ? random_.integer(0, 3) : 0;
    Index row = slot;
    if (way == 1) {
      row = take_row();
    } else if (way == 2) {  // a cached prefix
      if (!prefix_row_) prefix_row_ = take_row();
      if (prefix_owner_ < 0) prefix_owner_ = n;
      if (prefix_owner_ != n) copy(start_of(prefix_owner_), start_of(n));
      row = *prefix_row_;
    } else if (way == 3) {
      row = no_slot();
      fill(start_of(n), 0);
    }
    if (way != 3) copy(start_of(n), pool_.view().select(0, row));
    if (initial_slots_) initial_slots_.view().set(row, n);
    return way <= 1 ? row : -1;
  }

  void expect_state(Index row, Index n, Index tokens) {
    const Results alone = expected(sequence_alone(c_, n, tokens));
    copy(alone.final_state.view().select(0, 0), want_pool_.view().select(0, row));
    written_[static_cast<std::size_t>(row)] = true;
  }

  void draw_sequence(Index n) {
    const detail::Sequence& sequence = sequences_[static_cast<std::size_t>(n)];
    if (random_.chance(0.15)) {
      slots_.view().set(no_slot(), n);
      padding_.push_back(sequence);
      return;
    }
    const Index slot = take_row();
    slots_.view().set(slot, n);
    Index own_start = draw_start(n, slot);
    copy(expected(sequence_alone(c_, n)).out, want_out_.view()
                                                  .slice(0, sequence.row, sequence.row + 1)
                                                  .slice(1, sequence.begin, sequence.end));

    const Index length = sequence.length();
    Index kept = length;
    if (commit_) {
      const Index some = random_.integer(0, length);
      kept = random_.pick<Index>({0, some, some, length / 64 * 64, length});
      commit_.view().set(kept, n);
    }
    if (!commit_ || kept > 0) {
      expect_state(slot, n, kept);
      if (own_start == slot) own_start = -1;
    }
    for (Index m = 0; snapshot_slots_ && m < length / every_; ++m) {
      if (random_.chance(0.25)) {
        snapshot_slots_.view().set(no_slot(), n, m);
        continue;
      }
      // As in vLLM's speculation, a snapshot may replace the state that the sequence started from.
      const Index row =
          own_start >= 0 && random_.chance() ? std::exchange(own_start, -1) : take_row();
      snapshot_slots_.view().set(row, n, m);
      expect_state(row, n, (m + 1) * every_);
    }
  }

  Trial& trial_;
  Random& random_;
  Case c_;
  std::vector<detail::Sequence> sequences_, padding_;
  Tensor pool_, slots_, initial_slots_, snapshot_slots_, commit_;
  Index every_ = 1;
  std::optional<Index> padding_slot_, prefix_row_;
  Index prefix_owner_ = -1;
  std::vector<Index> free_rows_;
  Tensor want_out_, want_pool_;
  std::vector<bool> written_;
};

}  // namespace qdelta::test
