// From the forms in which a caller gives the gates to those of a Problem.
#pragma once

#include <cmath>
#include <string>

#include "qdelta/core/problem.hpp"
#include "qdelta/core/require.hpp"

namespace qdelta::detail {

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
      QDELTA_FAIL(form.name, Phrase{"none beside ", chosen->name},
                  Phrase{describe(form.gate.values)});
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
  Gate gate = form.gate;
  if (!raw.a) {
    require_beside(a_log, "raw.a", raw.a);
    require_beside(dt_bias, "raw.a", raw.a);
    return gate;
  }
  if (raw.lower_bound) {
    gate.form = GateForm::bounded_decay;
    gate.lower_bound = *raw.lower_bound;
  }
  if (raw.a_log.shape == Dims{1, 1, s.value_heads, 1}) {  // as KDA's checkpoints hold it
    gate.a_log = raw.a_log.select(3, 0).select(0, 0).select(0, 0);
  } else if (raw.a_log || !raw.lower_bound) {
    require_shape(a_log, "[Hv]", {s.value_heads});
  }
  if (per_key && raw.dt_bias.rank() == 2) {
    require_shape(dt_bias, "[Hv, K]", {s.value_heads, s.key_dim});
  } else if (raw.dt_bias) {
    require_shape(dt_bias, "[Hv]", {s.value_heads});
  }
  return gate;
}

inline void require_gate_options(const RawGates& raw) {
  if (raw.beta_max != 1.0 && !raw.beta_logit) {
    QDELTA_FAIL("raw.beta_max", Phrase{"1 without ", "raw.beta_logit"},
                Phrase{std::to_string(raw.beta_max)});
  }
  if (!std::isfinite(raw.beta_max)) {
    QDELTA_FAIL("raw.beta_max", "a finite number", std::to_string(raw.beta_max));
  }
  if (!raw.lower_bound) return;
  const double bound = *raw.lower_bound;
  if (!raw.a) {
    QDELTA_FAIL("raw.lower_bound", Phrase{"none, because ", "raw.a", " is not given"},
                Phrase{std::to_string(bound)});
  }
  if (!std::isfinite(bound) || bound >= 0) {
    QDELTA_FAIL("raw.lower_bound", "a finite, negative number", std::to_string(bound));
  }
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
    QDELTA_FAIL(gate.name,
                "[B, T, Hv] = " + to_string(Dims{s.batch, s.tokens, s.value_heads}) +
                    " for the rule " + name_of(rule),
                "none");
  };
  if (rule != Rule::linear) require_given(beta);
  if (rule == Rule::gdn) require_given(decay);
  if (rule == Rule::deltanet) require_absent(decay, "deltanet has no decay (gdn has)");
  if (rule != Rule::qdelta) require_absent(lambda, "only the rule qdelta takes it");
  if (in.x) {
    require_absent(lambda, "x is given");
    return XKind::given;
  }
  if (rule != Rule::qdelta) return rule == Rule::linear ? XKind::none : XKind::key;
  require_given(lambda);
  if (s.query_heads > s.value_heads) {
    QDELTA_FAIL("q",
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
  require_gate_options(raw);
  problem.log_decay = decay_gate(decay, raw, problem.shape);
  problem.beta = head_gate(beta, problem.shape);
  problem.lambda = head_gate(lambda, problem.shape);
  problem.x_kind = x_kind_of(in, problem.shape, decay.named(), beta.named(), lambda.named());
  if (decay.gate) problem.decay = decay.gate.values.rank() == 4 ? Decay::per_key : Decay::per_head;
}

}  // namespace qdelta::detail
