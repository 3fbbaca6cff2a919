// Reads a call's vectors and gates into scratch rows, as the recurrence wants them.
#pragma once

#include <cmath>

#include "qdelta/cpu/task.hpp"
#include "qdelta/simd/pack.hpp"

namespace qdelta::detail::cpu {

template <class S>
class Operands {
  using Real = typename S::Real;
  using Vec = typename S::Vec;

 public:
  explicit Operands(const Problem& problem)
      : problem_(problem), key_width_(round_up(problem.shape.key_dim, S::kLanes)) {}

  /// K, padded to whole vectors.
  [[nodiscard]] Index key_width() const { return key_width_; }

  /// Rows of q or k. `factors`, if given, gets what normalisation multiplied each by.
  void read_normalised(const View& tensor, Tokens tokens, Index head, Rows<Real> to,
                       Real* factors = nullptr) const {
    read_plain(tensor, tokens, head, to);
    if (!problem_.l2norm) return;
    for (Index t = 0; t < tokens.count; ++t) {
      const auto factor = Real(1 / std::sqrt(squared_norm(to[t]) + kL2Epsilon));
      S::scale(to[t], factor, to[t], key_width_);
      if (factors != nullptr) factors[t] = factor;
    }
  }

  void read_plain(const View& tensor, Tokens tokens, Index head, Rows<Real> to) const {
    Pack<S>::read(token_block(tensor, tokens, head), to, key_width_);
  }

  /// β, λ, or g per head: one number for each token.
  static void read_gate(const Gate& gate, Tokens tokens, Index head, Real if_absent, Real* to) {
    const Index width = round_up(tokens.count, S::kLanes);
    if (!gate) return Pack<S>::fill({to, 0}, 1, width, if_absent);
    Pack<S>::read(gate_block(gate.values, tokens, head), {to, 0}, width);
    for (Index t = 0; gate.form != GateForm::plain && t < tokens.count; ++t) {
      to[t] = gate.at<Real>(tokens.row, tokens.first + t, head);
    }
  }

  /// g per key. `spare` is a row of scratch.
  void read_key_gates(Tokens tokens, Index head, Rows<Real> to, Real* spare) const {
    const Gate& gate = problem_.log_decay;
    read_plain(gate.values, tokens, head, to);
    if (gate.form == GateForm::plain) return;
    if (gate.a_log && gate.a_log.get(head) > 40) {  // exp(a_log) or softplus may leave Real's range
      for (Index t = 0; t < tokens.count; ++t) {
        for (Index d = 0; d < problem_.shape.key_dim; ++d) {
          to[t][d] = gate.at<Real>(tokens.row, tokens.first + t, head, d);
        }
      }
      return;
    }
    Vec rate = S::zero();
    if (gate.form != GateForm::linear_decay) {
      rate = Vec(gate.a_log ? Real(-std::exp(gate.a_log.get(head))) : Real(-1));
      const View& bias = gate.dt_bias;
      Pack<S>::fill({spare, 0}, 1, key_width_, 0);
      Pack<S>::read(
          block_at(bias, bias.offset(head), 1, problem_.shape.key_dim, 0, bias.strides[1]),
          {spare, 0}, key_width_);
    }
    for (Index t = 0; t < tokens.count; ++t) {
      for (Index d = 0; d < key_width_; d += S::kLanes) {
        const Vec stored = S::load(to[t] + d);
        if (gate.form == GateForm::linear_decay) {
          S::store(to[t] + d, lanewise::log(stored));
          continue;
        }
        const Vec a = stored + S::load(spare + d);
        S::store(to[t] + d, gate.form == GateForm::bounded_decay
                                ? Vec(Real(gate.lower_bound)) / (Vec(Real(1)) + S::exp(rate * a))
                                : rate * softplus(a));
      }
      for (Index d = problem_.shape.key_dim; d < key_width_; ++d) to[t][d] = 0;
    }
  }

  /// In place, over whole vectors.
  static void exponentiate(Real* values, Index count) {
    for (Index at = 0; at < count; at += S::kLanes) {
      S::store(values + at, S::exp(S::load(values + at)));
    }
  }

 private:
  [[nodiscard]] double squared_norm(const Real* row) const {
    double total = S::dot(row, row, key_width_);
    if (total < HUGE_VAL) return total;
    total = 0;  // the squares overflow a float, though the norm may not
    for (Index d = 0; d < key_width_; ++d) total += double{row[d]} * double{row[d]};
    return total;
  }

  static Vec softplus(Vec a) {
    return lanewise::select(a < S::zero(), S::zero(), a) +
           lanewise::log1p(S::exp(-lanewise::abs(a)));
  }

  const Problem& problem_;
  Index key_width_;
};

}  // namespace qdelta::detail::cpu
