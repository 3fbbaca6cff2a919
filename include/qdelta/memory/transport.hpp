// How a token carries what is already in the state:  T = (I − β k xᵀ) Diag(α).
#pragma once

#include <map>

#include "qdelta/memory/terms.hpp"

namespace qdelta::detail {

/// At a boundary between tokens:  S = (S if `keeps`, else 0) + added.
struct StateEdit {
  bool keeps = true;
  memory::Matrix added;

  void apply(memory::Matrix& state) const {
    if (!keeps) state.setZero();
    state += added;
  }
};

/// By the number of tokens before the edit.
using StateEdits = std::map<Index, StateEdit>;

/// The transitions of one head, a token to a column. A residual write is only decayed.
class Transport {
 public:
  Transport(const reference::Head<double>& head, memory::Write write, const StateEdits& edits,
            const memory::Matrix& initial)
      : keys_(head.k.transpose()),
        alpha_(head.alpha.transpose()),
        edits_(edits),
        initial_(initial) {
    if (write == memory::Write::residual) return;
    keys_.array().rowwise() *= head.beta.transpose().array();
    x_ = head.x.transpose();
  }

  /// Takes `probe` back from after `tokens` tokens to the start, in O(tokens · K). Sets the weight
  /// in Sᵀprobe of each write that is still there, and returns the rest of Sᵀprobe.
  /// Edits at the boundary itself count if `after_edits`.
  memory::Vector sweep(memory::Vector probe, Index tokens, bool after_edits,
                       memory::Vector& weights) const {
    memory::Vector rest = memory::Vector::Zero(initial_.cols());
    weights.setZero();
    auto edit = std::make_reverse_iterator(edits_.lower_bound(after_edits ? tokens + 1 : tokens));
    for (Index t = tokens;; --t) {
      if (edit != edits_.rend() && edit->first == t) {
        rest += edit->second.added.transpose().lazyProduct(probe);
        if (!edit->second.keeps) return rest;
        ++edit;
      }
      if (t == 0) return rest + initial_.transpose().lazyProduct(probe);
      const double weight = weights(t - 1) = probe.dot(keys_.col(t - 1));  // w = β u·k
      if (erases()) probe -= weight * x_.col(t - 1);
      probe.array() *= alpha_.col(t - 1).array();  // u = Diag(α) (u − w x)
      flush(probe, t);
    }
  }

  /// The norm of what is left of one write's key after each token, in O(TK).
  [[nodiscard]] memory::Vector follow(Index write) const {
    memory::Vector norms = memory::Vector::Zero(keys_.cols());
    memory::Vector key = keys_.col(write);
    norms(write) = key.norm();
    for (Index t = write + 1; t < keys_.cols(); ++t) {
      if (const auto edit = edits_.find(t); edit != edits_.end() && !edit->second.keeps) break;
      key.array() *= alpha_.col(t).array();
      if (erases()) key -= key.dot(x_.col(t)) * keys_.col(t);
      flush(key, t);
      norms(t) = key.norm();
    }
    return norms;
  }

 private:
  [[nodiscard]] bool erases() const { return x_.size() > 0; }

  /// Decay would otherwise end in denormals, which never reach zero and are slow.
  static void flush(memory::Vector& vector, Index t) {
    if (t % 64 == 0) vector = (vector.array().abs() < 1e-290).select(0.0, vector);
  }

  memory::Matrix keys_;  ///< βk, or k
  memory::Matrix alpha_;
  memory::Matrix x_;
  const StateEdits& edits_;
  const memory::Matrix& initial_;
};

}  // namespace qdelta::detail
