// From the caller's arguments to a Problem, or to an Error.
#pragma once

#include <array>
#include <cmath>
#include <string>

#include "qdelta/core/problem.hpp"
#include "qdelta/core/require.hpp"
#include "qdelta/core/state.hpp"

namespace qdelta::detail {

/// The tensors of numbers in `Inputs`.
inline std::array<Named, 13> floating_inputs(const Inputs& in) {
  return {{{"q", in.q},
           {"k", in.k},
           {"v", in.v},
           {"log_decay", in.log_decay},
           {"beta", in.beta},
           {"lambda", in.lambda},
           {"x", in.x},
           {"raw.decay", in.raw.decay},
           {"raw.a", in.raw.a},
           {"raw.a_log", in.raw.a_log},
           {"raw.dt_bias", in.raw.dt_bias},
           {"raw.beta_logit", in.raw.beta_logit},
           {"raw.lambda_logit", in.raw.lambda_logit}}};
}

inline void require_heads(const Inputs& in, const Shape& s) {
  for (const Named& argument : {Named{"q", in.q}, Named{"k", in.k}, Named{"v", in.v}}) {
    if (argument.tensor.shape[2] < 1 || argument.tensor.shape[3] < 1) {
      throw Error(argument.name, "at least one head, of size 1 or more", describe(argument.tensor));
    }
  }
  require_shape({"k", in.k}, "[B, T, Hk, K]", {s.batch, s.tokens, s.key_heads, s.key_dim});
  require_shape({"v", in.v}, "[B, T, Hv, V]", {s.batch, s.tokens, s.value_heads, s.value_dim});
  const auto value_heads = [&] { return "v's " + std::to_string(s.value_heads); };
  if (s.value_heads % s.key_heads != 0) {
    throw Error("k", "a number of heads that divides " + value_heads(), describe(in.k));
  }
  if (s.value_heads % s.query_heads != 0 && s.query_heads % s.value_heads != 0) {
    throw Error("q", "a number of heads that divides or is a multiple of " + value_heads(),
                describe(in.q));
  }
  if (in.x) {
    const bool per_key_head = in.x.rank() == 4 && in.x.shape[2] == s.key_heads;
    require_shape({"x", in.x}, "[B, T, Hk or Hv, K]",
                  {s.batch, s.tokens, per_key_head ? s.key_heads : s.value_heads, s.key_dim});
  }
}

/// A gate under the name of the form that the caller chose.
struct NamedGate {
  const char* name;
  Gate gate;

  [[nodiscard]] Named named() const { return {name, gate.values}; }
};

/// The one form of a gate that is given; or, if none is, the first.
inline NamedGate given_form(std::initializer_list<NamedGate> forms) {
  const NamedGate* chosen = forms.begin();
  for (const NamedGate& form : forms) {
    if (!form.gate || &form == chosen) continue;
    if (chosen->gate) {
      throw Error(form.name, std::string("none beside ") + chosen->name,
                  describe(form.gate.values));
    }
    chosen = &form;
  }
  return *chosen;
}

/// β or λ, as [B, T, Hv].
inline Gate head_gate(const NamedGate& form, const Shape& s) {
  Gate gate = form.gate;
  if (!gate) return gate;
  if (gate.values.shape == Dims{s.batch, s.tokens, 1}) {
    gate.values.shape[2] = s.value_heads;
    gate.values.strides[2] = 0;
  }
  require_shape({form.name, gate.values}, "[B, T, 1] or [B, T, Hv]",
                {s.batch, s.tokens, s.value_heads});
  return gate;
}

inline Gate decay_gate(const NamedGate& form, const RawGates& raw, const Shape& s) {
  const bool per_key = form.gate.values.rank() == 4;
  if (per_key) {
    require_shape(form.named(), "[B, T, Hv, K]", {s.batch, s.tokens, s.value_heads, s.key_dim});
  } else if (form.gate) {
    require_shape(form.named(), "[B, T, Hv, K] or [B, T, Hv]", {s.batch, s.tokens, s.value_heads});
  }
  const Named a_log{"raw.a_log", raw.a_log};
  const Named dt_bias{"raw.dt_bias", raw.dt_bias};
  if (!raw.a) {
    require_absent(a_log, "raw.a is not given");
    require_absent(dt_bias, "raw.a is not given");
    return form.gate;
  }
  require_shape(a_log, "[Hv]", {s.value_heads});
  if (per_key && raw.dt_bias.rank() == 2) {
    require_shape(dt_bias, "[Hv, K]", {s.value_heads, s.key_dim});
  } else if (raw.dt_bias) {
    require_shape(dt_bias, "[Hv]", {s.value_heads});
  }
  return form.gate;
}

/// Decides what x is, and checks that the gates given are those of the rule.
inline XKind x_kind_of(const Inputs& in, const Shape& s, const Named& decay, const Named& beta,
                       const Named& lambda) {
  Rule rule = in.rule;
  if (rule == Rule::automatic) {
    const Rule delta = decay.tensor ? Rule::gdn : Rule::deltanet;
    rule = lambda.tensor ? Rule::qdelta : (beta.tensor ? delta : Rule::linear);
  }
  const auto require_given = [&](const Named& gate) {
    if (gate.tensor) return;
    throw Error(gate.name,
                "[B, T, Hv] = " + to_string(Dims{s.batch, s.tokens, s.value_heads}) +
                    " for the rule " + name_of(rule),
                "none");
  };
  if (rule != Rule::linear) require_given(beta);
  if (rule == Rule::gdn) require_given(decay);
  if (rule == Rule::deltanet) require_absent(decay, "deltanet has no decay (gdn has)");
  if (rule != Rule::qdelta) require_absent(lambda, "only the rule qdelta has a lambda");
  if (in.x) {
    require_absent(lambda, "x is given");
    return XKind::given;
  }
  if (rule != Rule::qdelta) return rule == Rule::linear ? XKind::none : XKind::key;
  require_given(lambda);
  if (s.query_heads > s.value_heads) {
    throw Error("q",
                "at most v's " + std::to_string(s.value_heads) +
                    " heads, because the rule qdelta needs one query for each state",
                describe(in.q));
  }
  return XKind::key_and_query;
}

inline void set_gates(Problem& problem, const Inputs& in) {
  const RawGates& raw = in.raw;
  const NamedGate decay =
      given_form({{"log_decay", {in.log_decay}},
                  {"raw.decay", {raw.decay, GateForm::linear_decay}},
                  {"raw.a", {raw.a, GateForm::softplus_decay, raw.a_log, raw.dt_bias}}});
  const NamedGate beta =
      given_form({{"beta", {in.beta}},
                  {"raw.beta_logit",
                   {.values = raw.beta_logit, .form = GateForm::logit, .ceiling = raw.beta_max}}});
  const NamedGate lambda = given_form(
      {{"lambda", {in.lambda}}, {"raw.lambda_logit", {raw.lambda_logit, GateForm::logit}}});
  if (!std::isfinite(raw.beta_max) || (raw.beta_max != 1.0 && !raw.beta_logit)) {
    throw Error("raw.beta_max", raw.beta_logit ? "a finite number" : "1 without raw.beta_logit",
                std::to_string(raw.beta_max));
  }
  problem.log_decay = decay_gate(decay, raw, problem.shape);
  problem.beta = head_gate(beta, problem.shape);
  problem.lambda = head_gate(lambda, problem.shape);
  problem.x_kind = x_kind_of(in, problem.shape, decay.named(), beta.named(), lambda.named());
  if (decay.gate) problem.decay = decay.gate.values.rank() == 4 ? Decay::per_key : Decay::per_head;
}

/// A state, or a stack of them, with K before V.
template <class Void>
BasicView<Void> key_first(const BasicView<Void>& state, StateLayout layout) {
  return layout == StateLayout::kv ? state : state.transposed(state.rank() - 2, state.rank() - 1);
}

inline void require_state(const Named& state, const Shape& s, StateLayout layout) {
  if (!state.tensor) return;
  require_shape(state, layout == StateLayout::kv ? "[N, Hv, K, V]" : "[N, Hv, V, K]",
                state_shape(s, layout));
}

inline void set_states(Problem& problem, const States& states, Device device) {
  Shape pool = problem.shape;
  if (states.slots) {
    require_usable({"slots", states.slots}, device, false);
    require_shape({"slots", states.slots}, "[N]", {problem.shape.sequences});
    if (!states.initial && !states.final) throw Error("slots", "a pool of states to index", "none");
    pool.sequences = states.initial ? states.initial.shape[0] : states.final.shape[0];
  }
  require_state({"initial_state", states.initial}, pool, states.layout);
  require_state({"final_state", states.final}, pool, states.layout);
  if (states.slots && device == Device::cpu) require_slots(states.slots, pool.sequences);
  problem.slots = states.slots;
  problem.initial = key_first(states.initial, states.layout);
  problem.final = key_first(states.final, states.layout);
}

inline void set_snapshots(Problem& problem, const States& states, Device device) {
  if (!states.snapshots) return;
  if (states.snapshot_every < 1) {
    throw Error("snapshot_every", "1 or more", std::to_string(states.snapshot_every));
  }
  Index longest = problem.cu_seqlens ? 0 : problem.shape.tokens;
  if (problem.cu_seqlens && device == Device::cpu) {
    for (Index n = 0; n < problem.shape.sequences; ++n) {
      const Sequence sequence = problem.sequence(n);
      if (sequence.slot >= 0) longest = max_of(longest, sequence.length());
    }
  }
  const Index count = max_of(states.snapshots.shape[1], longest / states.snapshot_every);
  require_shape({"snapshots", states.snapshots},
                states.layout == StateLayout::kv ? "[N, M, Hv, K, V]" : "[N, M, Hv, V, K]",
                state_shape(problem.shape, states.layout).with(1, count));
  problem.snapshots = key_first(states.snapshots, states.layout);
  problem.snapshot_every = states.snapshot_every;
}

/// Checks that each tensor can be used, and widens an automatic precision to f64 if one is f64.
inline void admit(Problem& problem, std::span<const Named> tensors, const Options& options,
                  Device device) {
  for (const Named& argument : tensors) {
    require_usable(argument, device);
    const bool wide = argument.tensor && argument.tensor.dtype == DType::f64;
    if (wide && options.precision == Precision::automatic) {
      problem.options.precision = Precision::f64;
    }
  }
}

/// Everything but the output: for code that only reads a call's inputs.
inline Problem validate_inputs(const Inputs& in, const States& states = {},
                               const Options& options = {}, Device device = Device::cpu) {
  Problem problem{.shape = in.shape(),
                  .head_map = in.head_map,
                  .l2norm = in.l2norm,
                  .options = options,
                  .q = in.q,
                  .k = in.k,
                  .v = in.v,
                  .x = in.x,
                  .cu_seqlens = in.cu_seqlens};
  if (options.precision == Precision::automatic) problem.options.precision = Precision::f32;
  if (options.chunk < 0) throw Error("chunk", "0 or more", std::to_string(options.chunk));
  const Named held[] = {{"initial_state", states.initial},
                        {"final_state", states.final},
                        {"snapshots", states.snapshots}};
  admit(problem, floating_inputs(in), options, device);
  admit(problem, held, options, device);
  require_heads(in, problem.shape);
  set_gates(problem, in);

  problem.scale = in.scale.value_or(1.0 / std::sqrt(static_cast<double>(problem.shape.key_dim)));
  if (!std::isfinite(problem.scale)) {
    throw Error("scale", "a finite number", std::to_string(problem.scale));
  }
  if (in.cu_seqlens) {
    require_usable({"cu_seqlens", in.cu_seqlens}, device, false);
    if (problem.shape.batch != 1) throw Error("cu_seqlens", "B = 1", "q of " + describe(in.q));
    if (device == Device::cpu) require_bounds(in.cu_seqlens, problem.shape.tokens);
  }
  set_states(problem, states, device);
  set_snapshots(problem, states, device);
  return problem;
}

inline void require_inputs_untouched(std::span<const Named> written, const Inputs& in,
                                     const States& states) {
  const Named indices[] = {{"cu_seqlens", in.cu_seqlens}, {"slots", states.slots}};
  require_writable(written, floating_inputs(in));
  for (const Named& target : written) {
    for (const Named& source : indices) require_apart(target, source);
  }
}

inline Problem validate(const Inputs& in, const States& states, const MutableView& out,
                        const Options& options = {}, Device device = Device::cpu) {
  Problem problem = validate_inputs(in, states, options, device);
  const Named output{"out", out};
  const Named snapshots{"snapshots", states.snapshots};
  const Named initial{"initial_state", states.initial};
  const Named final{"final_state", states.final};
  admit(problem, std::span(&output, 1), options, device);
  require_shape(output, "[B, T, max(Hq, Hv), V]", problem.shape.output());
  require_inputs_untouched(std::array{output, snapshots, final}, in, states);
  require_apart(output, initial);
  require_apart(snapshots, initial);
  if (!same_elements(states.initial, states.final)) require_apart(final, initial);
  problem.out = out;
  return problem;
}

}  // namespace qdelta::detail
