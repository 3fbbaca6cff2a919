// A diagonal plus low-rank (DPLR) transition, which RWKV-7 has too:
//
//     S = Diag(α) S + b (Sᵀa)ᵀ + k vᵀ,    o = scale · Sᵀq
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>

#include "qdelta/rules/rewrite.hpp"

namespace qdelta {

/// v is [B, T, H, V], and the others are [B, T, H, K]. RWKV-7 calls q and log_decay r and w.
struct DplrInputs {
  View q{};
  View k{};
  View v{};
  View a{};
  View b{};
  View log_decay{};
  std::optional<double> scale{};  ///< by default K^-½ for `dplr`, and 1 for `rwkv7`
};

/// Each is shaped like its input. Those that are given are overwritten.
struct DplrGradients {
  MutableView q{};
  MutableView k{};
  MutableView v{};
  MutableView a{};
  MutableView b{};
  MutableView log_decay{};
  MutableView initial_state{};
};

namespace detail {

/// The one recurrence reads the state after its decay, and this rule before. So each token takes
/// three steps, on a state with one more row. With e the unit key of that row:
enum class DplrStep : std::uint8_t {
  store,       ///< key e and x = −a put u = Sᵀa in the row, whose own decay is 0
  transition,  ///< after the decay α, key b and x = −e add b uᵀ
  write,       ///< key k and x = 0 add k vᵀ, and q reads
};

/// A tensor of [B, 3 T, H, n + extra], from the shape [B, T, H, n]. It starts as zeros.
class ThreeSteps {
 public:
  ThreeSteps(const Dims& shape, Index extra, DType type)
      : size_(shape[3]), values_({shape[0], shape[1], 3, shape[2], shape[3] + extra}, type) {}

  [[nodiscard]] MutableView at(DplrStep step) { return whole(step).slice(3, 0, size_); }
  [[nodiscard]] MutableView extra_at(DplrStep step) { return whole(step).select(3, size_); }
  [[nodiscard]] MutableView all() {
    const Dims& shape = values_.shape();
    return values_.view().reshaped({shape[0], 3 * shape[1], shape[3], shape[4]});
  }

 private:
  MutableView whole(DplrStep step) { return values_.view().select(2, static_cast<Index>(step)); }

  Index size_;
  Tensor values_;
};

/// The inputs of the one recurrence, or their gradients.
struct DplrSteps {
  DplrSteps(const DplrInputs& in, DType type)
      : q(in.k.shape, 1, type), k(q), v(in.v.shape, 0, type), log_decay(q), x(q) {}

  ThreeSteps q, k, v, log_decay, x;
};

inline void copy_negated(const View& from, const MutableView& to) {
  for_each_entry(to.shape, [&](auto... at) { to.set(-from.get(at...), at...); });
}

inline Inputs spread_over(DplrSteps& steps, const DplrInputs& in) {
  fill(steps.log_decay.extra_at(DplrStep::store), -std::numeric_limits<double>::infinity());
  fill(steps.k.extra_at(DplrStep::store), 1);
  copy_negated(in.a, steps.x.at(DplrStep::store));
  copy(in.log_decay, steps.log_decay.at(DplrStep::transition));
  copy(in.b, steps.k.at(DplrStep::transition));
  fill(steps.x.extra_at(DplrStep::transition), -1);
  copy(in.k, steps.k.at(DplrStep::write));
  copy(in.v, steps.v.at(DplrStep::write));
  copy(in.q, steps.q.at(DplrStep::write));
  return {.q = steps.q.all(),
          .k = steps.k.all(),
          .v = steps.v.all(),
          .log_decay = steps.log_decay.all(),
          .x = steps.x.all(),
          .scale = in.scale.value_or(1 / std::sqrt(static_cast<double>(in.k.shape[3])))};
}

inline void collect(DplrSteps& found, const DplrGradients& wanted) {
  if (wanted.a) copy_negated(found.x.at(DplrStep::store), wanted.a);
  copy_if_wanted(found.log_decay.at(DplrStep::transition), wanted.log_decay);
  copy_if_wanted(found.k.at(DplrStep::transition), wanted.b);
  copy_if_wanted(found.k.at(DplrStep::write), wanted.k);
  copy_if_wanted(found.v.at(DplrStep::write), wanted.v);
  copy_if_wanted(found.q.at(DplrStep::write), wanted.q);
}

/// A state with the extra row, or its gradient: [B, H, K + 1, V]. It starts as `first`, or zeros.
class LongerState {
 public:
  LongerState(const DplrInputs& in, DType type, StateLayout layout, const View& first = {})
      : values_({in.v.shape[0], in.v.shape[2], in.k.shape[3] + 1, in.v.shape[3]}, type),
        layout_(layout) {
    if (first) copy(key_first(first, layout_), own_rows());
  }

  [[nodiscard]] MutableView view() { return values_.view(); }
  void copy_to(const MutableView& to) {
    if (to) copy(own_rows(), key_first(to, layout_));
  }

 private:
  MutableView own_rows() { return values_.view().slice(2, 0, values_.shape()[2] - 1); }

  Tensor values_;
  StateLayout layout_;
};

inline DType dplr_type(const DplrInputs& in, const States& states, const Options& options) {
  return working_type(options, {in.q, in.k, in.v, in.a, in.b, in.log_decay, states.initial});
}

inline void require_dplr(const DplrInputs& in, const States& states, const View& grad_out,
                         std::initializer_list<Named> like_states,
                         std::initializer_list<Named> written) {
  require_plain_states(states);
  require_rank({"k", in.k}, "[B, T, H, K]", 4);
  require_rank({"v", in.v}, "[B, T, H, V]", 4);
  const Named q{"q", in.q}, a{"a", in.a}, b{"b", in.b}, log_decay{"log_decay", in.log_decay};
  for (const Named& like_k : {q, a, b, log_decay})
    require_shape(like_k, "[B, T, H, K]", in.k.shape);
  require_shape({"v", in.v}, "[B, T, H, V]", in.k.shape.without(3).with(3, in.v.shape[3]));
  require_shape_if_given({"grad_out", grad_out}, "[B, T, H, V]", in.v.shape);
  const Shape shape = Inputs{.q = in.q, .k = in.k, .v = in.v}.shape();
  for (const Named& state : like_states) {
    require_usable(state, Device::cpu);
    if (state.tensor) require_state(state, shape, states.layout);
  }
  require_sound({q, {"k", in.k}, {"v", in.v}, a, b, log_decay, {"grad_out", grad_out}}, written);
}

}  // namespace detail

/// Writes `out`, [B, T, H, V], and `states.final`. It takes copies of three times the inputs' size.
template <HostExecutor Where>
void dplr(Where&& executor, const DplrInputs& in, const States& states, const MutableView& out,
          const Options& options = {}) {
  const detail::Named final_state{"final_state", states.final};
  detail::require_dplr(in, states, {}, {{"initial_state", states.initial}, final_state},
                       {{"out", out}, final_state});
  detail::require_shape({"out", out}, "[B, T, H, V]", in.v.shape);

  const DType type = detail::dplr_type(in, states, options);
  detail::DplrSteps steps(in, type);
  detail::ThreeSteps outputs(in.v.shape, 0, type);
  detail::LongerState state(in, type, states.layout, states.initial);
  qdelta::forward(executor, detail::spread_over(steps, in), {state.view(), state.view()},
                  outputs.all(), options);
  copy(outputs.at(detail::DplrStep::write), out);
  state.copy_to(states.final);
}

template <HostExecutor Where>
void dplr_backward(Where&& executor, const DplrInputs& in, const States& states,
                   const OutputGradients& given, const DplrGradients& wanted,
                   const Options& options = {}) {
  const detail::Named q{"grad_q", wanted.q}, k{"grad_k", wanted.k}, v{"grad_v", wanted.v};
  const detail::Named a{"grad_a", wanted.a}, b{"grad_b", wanted.b};
  const detail::Named log_decay{"grad_log_decay", wanted.log_decay};
  const detail::Named initial{"grad_initial_state", wanted.initial_state};
  detail::require_dplr(
      in, states, given.out,
      {{"initial_state", states.initial}, {"grad_final_state", given.final_state}, initial},
      {q, k, v, a, b, log_decay, initial});
  for (const detail::Named& like_k : {q, k, a, b, log_decay}) {
    detail::require_shape_if_given(like_k, "[B, T, H, K]", in.k.shape);
  }
  detail::require_shape_if_given(v, "[B, T, H, V]", in.v.shape);

  const DType type = detail::dplr_type(in, states, options);
  detail::DplrSteps steps(in, type), found(in, type);
  detail::ThreeSteps grad_out(in.v.shape, 0, type);
  if (given.out) copy(given.out, grad_out.at(detail::DplrStep::write));
  detail::LongerState state(in, type, states.layout, states.initial);
  detail::LongerState grad_final(in, type, states.layout, given.final_state);
  detail::LongerState grad_initial(in, type, states.layout);
  qdelta::backward(executor, detail::spread_over(steps, in), {state.view()},
                   {grad_out.all(), grad_final.view()},
                   {.q = found.q.all(),
                    .k = found.k.all(),
                    .v = found.v.all(),
                    .log_decay = found.log_decay.all(),
                    .x = found.x.all(),
                    .initial_state = grad_initial.view()},
                   options);
  detail::collect(found, wanted);
  grad_initial.copy_to(wanted.initial_state);
}

/// RWKV-7 is `dplr` with a scale of 1.
template <HostExecutor Where>
void rwkv7(Where&& executor, DplrInputs in, const States& states, const MutableView& out,
           const Options& options = {}) {
  in.scale = in.scale.value_or(1);
  qdelta::dplr(executor, in, states, out, options);
}

template <HostExecutor Where>
void rwkv7_backward(Where&& executor, DplrInputs in, const States& states,
                    const OutputGradients& given, const DplrGradients& wanted,
                    const Options& options = {}) {
  in.scale = in.scale.value_or(1);
  qdelta::dplr_backward(executor, in, states, given, wanted, options);
}

}  // namespace qdelta
