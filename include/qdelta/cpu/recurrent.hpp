// The token loop.
#pragma once

#include "qdelta/cpu/choice.hpp"
#include "qdelta/cpu/operands.hpp"
#include "qdelta/cpu/step.hpp"

namespace qdelta::detail::cpu {

template <class S>
class RecurrentKernel {
  using Real = typename S::Real;
  using Vec = typename S::Vec;

 public:
  RecurrentKernel(const Problem& problem, const Task& task, Arena& arena, Kernel kernel)
      : problem_(problem),
        task_(task),
        operands_(problem),
        width_(round_up(task.columns, S::kLanes)),
        kernel_(kernel) {
    const Index keys = operands_.key_width();
    token_ = {.q = arena.take<Real>(keys),
              .k = arena.take<Real>(keys),
              .v = arena.take<Real>(width_),
              .alpha = arena.take<Real>(keys),
              .decayed_x = problem.x_kind == XKind::none ? nullptr : arena.take<Real>(keys),
              .decayed_q = arena.take<Real>(keys),
              .k_dot_q = 0,
              .beta = 1,
              .scale = static_cast<Real>(problem.scale),
              .out = arena.take<Real>(width_)};
    spare_ = arena.take<Real>(keys);
    if (kernel_ == Kernel::on_copy) copy_ = arena.take_rows<Real>(problem.shape.key_dim, width_);
  }

  void run(const Sequence& sequence) {
    for (Index place = task_.first_place; place < task_.first_place + task_.heads; ++place) {
      run_head(sequence, value_head_at(problem_, place), state_after(place));
    }
  }

 private:
  template <class Void>
  [[nodiscard]] BasicBlock<Void> own_columns(const BasicBlock<Void>& block) const {
    return block.some_columns(task_.first_column, task_.columns);
  }

  /// The address of the state that this thread will most likely want next, or 0.
  [[nodiscard]] Address state_after(Index place) const {
    if (task_.is_last && place + 1 == task_.first_place + task_.heads) return 0;
    const bool wraps = place + 1 == problem_.shape.value_heads;
    const Index n = task_.sequence + (wraps ? 1 : 0);
    const Index slot = n < problem_.shape.sequences ? problem_.sequence(n).slot : -1;
    if (slot < 0) return 0;
    const Index head = value_head_at(problem_, wraps ? 0 : place + 1);
    return address_of(state_block(problem_.initial, slot, head).data);
  }

  void run_head(const Sequence& sequence, Index head, Address next) {
    const Block initial = own_columns(state_block(problem_.initial, sequence.slot, head));
    const MutableBlock final = own_columns(state_block(problem_.final, sequence.slot, head));
    Rows<const Real> from{copy_.data, copy_.stride};
    Rows<Real> state = copy_;
    if (kernel_ != Kernel::on_copy) {
      const bool by_key = kernel_ == Kernel::key_major;
      from = {static_cast<const Real*>(initial.data),
              by_key ? initial.row_stride : initial.column_stride};
      state = {static_cast<Real*>(final.data), by_key ? final.row_stride : final.column_stride};
      // Only read from: Rows has no const form for the packer to take.
      if (sequence.length() == 0) save({const_cast<Real*>(from.data), from.stride}, final);
    } else if (initial) {
      Pack<S>::read(initial, state, width_);
    } else {
      Pack<S>::fill(state, problem_.shape.key_dim, width_, 0);
    }

    for (Index done = 1; done <= sequence.length(); ++done) {
      const Tokens token{sequence.row, sequence.begin + done - 1, 1};
      read_token(token, head);
      update_state(from, state, done == sequence.length() ? next : 0);
      from = {state.data, state.stride};
      write_outputs(token, head, state);
      if (problem_.snapshots && done % problem_.snapshot_every == 0) {
        const Index entry = done / problem_.snapshot_every - 1;
        save(state, own_columns(state_block(problem_.snapshots, task_.sequence, entry, head)));
      }
    }
    if (kernel_ == Kernel::on_copy) save(state, final);
  }

  void save(Rows<Real> state, const MutableBlock& to) const {
    Pack<S>::write(state, kernel_ == Kernel::value_major ? to.transposed() : to);
  }

  /// `next` is a state to fetch meanwhile, or 0.
  void update_state(Rows<const Real> from, Rows<Real> to, Address next) const {
    const Index keys = problem_.shape.key_dim;
    Step<S> step(token_, keys, width_,
                 next != 0 ? StateFetcher(next, keys * width_ * Index{sizeof(Real)})
                           : StateFetcher(address_of(token_.k), 0));
    if (kernel_ == Kernel::value_major) return step.value_major(from, to);
    step.key_major(from, to);
  }

  void read_query(Tokens token, Index head, Index query_in_group) {
    const Index query_head = problem_.query_head(problem_.output_head(head, query_in_group));
    operands_.read_normalised(problem_.q, token, query_head, {token_.q, 0});
  }

  static Real gate_or(const Gate& gate, Tokens token, Index head, Real if_absent) {
    return gate ? gate.at<Real>(token.row, token.first, head) : if_absent;
  }

  void read_token(Tokens token, Index head) {
    const Index keys = operands_.key_width();
    read_query(token, head, 0);
    operands_.read_normalised(problem_.k, token, problem_.key_head(head), {token_.k, 0});
    Pack<S>::read(own_columns(token_block(problem_.v, token, head)), {token_.v, 0}, width_);
    token_.beta = gate_or(problem_.beta, token, head, 1);
    if (problem_.decay == Decay::per_key) {
      operands_.read_key_gates(token, head, {token_.alpha, 0}, spare_);
      Operands<S>::exponentiate(token_.alpha, keys);
    } else {
      const double g = gate_or(problem_.log_decay, token, head, 0);
      Pack<S>::fill({token_.alpha, 0}, 1, keys, static_cast<Real>(__builtin_exp(g)));
    }
    token_.k_dot_q = S::dot(token_.k, token_.q, keys);
    for (Index d = 0; d < keys; d += S::kLanes) {
      S::store(token_.decayed_q + d, S::load(token_.q + d) * S::load(token_.alpha + d));
    }
    if (problem_.x_kind == XKind::none) return;

    const Real* x = token_.k;
    if (problem_.x_kind == XKind::given) {
      operands_.read_plain(problem_.x, token, problem_.x_head(head), {spare_, 0});
      x = spare_;
    }
    const Vec lambda(gate_or(problem_.lambda, token, head, 0));
    for (Index d = 0; d < keys; d += S::kLanes) {
      Vec entry = S::load(x + d);
      if (problem_.lambda) entry = S::fma(lambda, S::load(token_.q + d), entry);  // x = k + λq
      S::store(token_.decayed_x + d, entry * S::load(token_.alpha + d));
    }
  }

  /// The step left the output of the group's first query head. The others read the new state.
  void write_outputs(Tokens token, Index head, Rows<Real> state) {
    for (Index query_in_group = 0; query_in_group < problem_.query_group_size(); ++query_in_group) {
      if (query_in_group > 0) {
        read_query(token, head, query_in_group);
        S::scale(token_.q, token_.scale, token_.q, operands_.key_width());
        multiply<S>(Rows<Real>{token_.q, 0}, state, 1, width_, problem_.shape.key_dim,
                    Rows<Real>{token_.out, 0});
      }
      const Index out_head = problem_.output_head(head, query_in_group);
      Pack<S>::write({token_.out, 0}, own_columns(token_block(problem_.out, token, out_head)));
    }
  }

  const Problem& problem_;
  const Task& task_;
  Operands<S> operands_;
  Index width_;
  Kernel kernel_;
  Token<Real> token_;
  Real* spare_;
  Rows<Real> copy_;
};

}  // namespace qdelta::detail::cpu
