// The token loop.
#pragma once

#include "qdelta/cpu/operands.hpp"
#include "qdelta/cpu/step.hpp"
#include "qdelta/simd/processor.hpp"

namespace qdelta::detail::cpu {

template <class S>
class RecurrentKernel {
  using Real = typename S::Real;
  using Vec = typename S::Vec;

 public:
  RecurrentKernel(const Problem& problem, const Task& task, Arena& arena)
      : problem_(problem),
        task_(task),
        callers_(problem, task),
        operands_(problem),
        width_(round_up(task.columns, S::kLanes)),
        decay_(operands_.key_width(), arena) {
    const Index keys = operands_.key_width();
    token_ = {.q = arena.take<Real>(keys),
              .k = arena.take<Real>(keys),
              .v = arena.take<Real>(width_),
              .decayed_x = problem.x_kind == XKind::none ? nullptr : arena.take<Real>(keys),
              .decayed_q = arena.take<Real>(keys),
              .k_dot_q = 0,
              .beta = 1,
              .scale = static_cast<Real>(problem.scale),
              .out = arena.take<Real>(width_)};
    spare_ = arena.take<Real>(keys);
    zeros_ = arena.take<Real>(state_width());
    if (task.kernel == Kernel::on_copy || problem.commit || !problem.final) {
      copy_ = arena.take_rows<Real>(state_rows(), state_width());
    }
  }

  void run(const Sequence& sequence) {
    const DType given = problem_.final ? problem_.final.dtype : problem_.initial.dtype;
    const DType stored = task_.kernel == Kernel::on_copy ? dtype_of<Real> : given;
    for (Index place = task_.first_place; place < task_.first_place + task_.heads; ++place) {
      const Index head = value_head_at(problem_, place);
      if (stored == dtype_of<Real>) {
        run_head(sequence, head, state_after(place));
      } else if constexpr (std::is_same_v<Real, float>) {
        stored == DType::bf16 ? run_single_token<bf16>(sequence, head, state_after(place))
                              : run_single_token<fp16>(sequence, head, state_after(place));
      }
    }
  }

 private:
  [[nodiscard]] bool by_value() const { return task_.kernel == Kernel::value_major; }
  [[nodiscard]] Index state_rows() const { return by_value() ? width_ : problem_.shape.key_dim; }
  [[nodiscard]] Index state_width() const { return by_value() ? problem_.shape.key_dim : width_; }

  /// A state of the caller's, as rows in this kernel's orientation.
  template <class Stored, class Void>
  [[nodiscard]] Rows<Stored> rows_of(const BasicBlock<Void>& state) const {
    return {static_cast<Stored*>(state.data), by_value() ? state.column_stride : state.row_stride};
  }

  /// Whether a step can write straight to it.
  [[nodiscard]] bool fits(const MutableBlock& state) const {
    return state && task_.kernel != Kernel::on_copy && state.dtype == dtype_of<Real> &&
           (by_value() ? state.row_stride : state.column_stride) == 1;
  }

  /// Zen 5 follows such rows by itself, and is only slowed by our prefetches.
  [[nodiscard]] bool hardware_fetches_states() const {
    return task_.kernel == Kernel::key_major && problem_.initial.dtype == DType::f32 &&
           amd_family<S>() >= kZen5Family;
  }

  /// The address of the state to fetch, which this thread will most likely want next, or 0.
  [[nodiscard]] Address state_after(Index place) const {
    if (hardware_fetches_states()) return 0;
    if (task_.is_last && place + 1 == task_.first_place + task_.heads) return 0;
    const bool wraps = place + 1 == problem_.shape.value_heads;
    const Index n = task_.sequence + (wraps ? 1 : 0);
    const Index slot = n < problem_.shape.sequences ? problem_.initial_slot(n) : -1;
    if (slot < 0) return 0;
    const Index head = value_head_at(problem_, wraps ? 0 : place + 1);
    return address_of(state_block(problem_.initial, slot, head).data);
  }

  /// Where the first token reads the state.
  template <class Stored>
  [[nodiscard]] Rows<const Stored> first_state(Index head) const {
    const Block initial = callers_.initial(head);
    if (!initial) {
      Pack<S>::fill({zeros_, 0}, 1, state_width(), 0);
      return {reinterpret_cast<const Stored*>(zeros_), 0};
    }
    if (task_.kernel != Kernel::on_copy) return rows_of<const Stored>(initial);
    Pack<S>::read(initial, copy_, width_);
    return {reinterpret_cast<const Stored*>(copy_.data), copy_.stride};
  }

  /// Each step writes where its state is wanted, so that it need not be copied there.
  void run_head(const Sequence& sequence, Index head, Address next) {
    const Index committed = problem_.committed(task_.sequence);
    const MutableBlock final = callers_.final(head);
    Rows<const Real> from = first_state<Real>(head);
    // Only read from: Rows has no const form for the packer to take.
    if (committed == 0) save({const_cast<Real*>(from.data), from.stride}, final);

    for (Index done = 1; done <= sequence.length(); ++done) {
      const Tokens token{sequence.row, sequence.begin + done - 1, 1};
      const MutableBlock snapshot = callers_.snapshot(done, head);
      const bool last = done == sequence.length();
      Rows<Real> to = copy_;
      if (fits(snapshot)) {
        to = rows_of<Real>(snapshot);
      } else if (done <= committed && fits(final)) {
        to = rows_of<Real>(final);
      } else if (last && (done > committed || !final) && !snapshot &&
                 problem_.query_group_size() == 1) {
        to = {};  // nothing reads this state
      }
      read_token(token, head);
      step(from, to, last ? next : 0);
      from = {to.data, to.stride};
      write_outputs(token, head, to);
      if (snapshot.data != to.data) save(to, snapshot);
      if (done == committed && final.data != to.data) save(to, final);
    }
  }

  /// On a state of 16 bits, which is widened and rounded in registers.
  template <class Stored>
  void run_single_token(const Sequence& sequence, Index head, Address next) {
    const Tokens token{sequence.row, sequence.begin, 1};
    read_token(token, head);
    step(first_state<Stored>(head), rows_of<Stored>(callers_.final(head)), next);
    write_outputs(token, head, {});
  }

  void save(Rows<Real> state, const MutableBlock& to) const {
    if (to) Pack<S>::write(state, by_value() ? to.transposed() : to);
  }

  /// `next` is a state to fetch meanwhile, or 0.
  template <class Stored>
  void step(Rows<const Stored> from, Rows<Stored> to, Address next) const {
    const Index keys = problem_.shape.key_dim;
    const Index element =
        task_.kernel == Kernel::on_copy ? size_of(problem_.initial.dtype) : Index{sizeof(Stored)};
    Step<S, Stored> step(token_, decay_, keys, width_,
                         next != 0 ? StateFetcher(next, keys * width_ * element)
                                   : StateFetcher(address_of(token_.k), 0));
    if (by_value()) return step.value_major(from, to);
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
    Pack<S>::read(task_.own_columns(token_block(problem_.v, token, head)), {token_.v, 0}, width_);
    token_.beta = gate_or(problem_.beta, token, head, 1);
    if (problem_.decay == Decay::per_key) {
      operands_.read_key_gates(token, head, {decay_.whole, 0}, spare_);
      decay_.exponentiate();
    } else {
      decay_.set_for_all_keys(gate_or(problem_.log_decay, token, head, 0));
    }
    token_.k_dot_q = S::dot(token_.k, token_.q, keys);
    for (Index d = 0; d < keys; d += S::kLanes) {
      S::store(token_.decayed_q + d, S::load(token_.q + d) * S::load(decay_.whole + d));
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
      S::store(token_.decayed_x + d, entry * S::load(decay_.whole + d));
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
      Pack<S>::write({token_.out, 0},
                     task_.own_columns(token_block(problem_.out, token, out_head)));
    }
  }

  const Problem& problem_;
  const Task& task_;
  TaskStates<S> callers_;
  Operands<S> operands_;
  Index width_;
  StateDecay<S> decay_;
  Token<Real> token_;
  Real* spare_;
  Real* zeros_;  ///< every row of a state that starts from zero
  Rows<Real> copy_;
};

}  // namespace qdelta::detail::cpu
