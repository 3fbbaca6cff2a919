// One head's run over one sequence: to take apart, and to change.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "qdelta/core/validate.hpp"
#include "qdelta/memory/transport.hpp"
#include "qdelta/reference/gather.hpp"

namespace qdelta::memory {

/// Which state of a call.
struct Place {
  Index sequence = 0;
  Index head = 0;  ///< a value head
};

/// A copy, in double, of what one state meets in a call. Every reading reflects the interventions
/// made before it. Where several query heads read the state, `reader` counts among them.
class Head {
 public:
  Head(const Inputs& in, const States& states, const Place& place)
      : Head(detail::validate_inputs(in, states), place) {}

  Head(const detail::Problem& problem, const Place& place) {
    detail::require_index("sequence", place.sequence, problem.shape.sequences);
    detail::require_index("head", place.head, problem.shape.value_heads);
    const detail::Sequence sequence = problem.sequence(place.sequence);
    if (sequence.slot < 0) QDELTA_FAIL("sequence", "one with a state", "padding");
    tokens_ = detail::gather_head(problem, sequence, place.head);
    initial_ = detail::gather_state(problem, problem.initial, problem.initial_slot(place.sequence),
                                    place.head);
    for (Index reader = 0; reader < problem.query_group_size(); ++reader) {
      const Index head = problem.query_head(problem.output_head(place.head, reader));
      const View queries = detail::head_rows(problem.q, sequence, head);
      readers_.push_back({detail::gather_normalised(problem, queries)});
    }
    x_holds_key_ =
        problem.x_kind == detail::XKind::key || problem.x_kind == detail::XKind::key_and_query;
  }

  [[nodiscard]] Index length() const { return tokens_.length(); }
  [[nodiscard]] Index readers() const { return std::ssize(readers_); }
  [[nodiscard]] double scale() const { return tokens_.scale; }

  /// T × K, after any normalisation.
  [[nodiscard]] const Matrix& keys() const { return tokens_.k; }

  /// The K × V state after the first `tokens` tokens, and after any edit of it there.
  [[nodiscard]] Matrix state(Index tokens) const {
    require_boundary(tokens);
    return replay(tokens, [](Index, const Matrix&, const Matrix&) {});
  }

  /// T × V.
  [[nodiscard]] Matrix outputs(Index reader = 0) const {
    const Reader& r = reader_at(reader);
    Matrix out(length(), initial_.cols());
    replay(length(), [&](Index t, const Matrix& state, const Matrix&) {
      out.row(t) = scale() * (r.queries.row(t) * state);
    });
    for (const auto& [t, patch] : r.patches) out.row(t) = patch;
    return out;
  }

  /// T × V: what each token writes, v or z.
  [[nodiscard]] Matrix contents(Write write = Write::value) const {
    if (write == Write::value) return tokens_.v;
    Matrix residuals(length(), initial_.cols());
    replay(length(), [&](Index t, const Matrix&, const Matrix& z) { residuals.row(t) = z; });
    return residuals;
  }

  /// Each write's part in the output of one query. O(TK).
  [[nodiscard]] Access access(Index query, Write write = Write::value, Index reader = 0) const {
    detail::require_index("query", query, length());
    Access found;
    for_each_access({query, query + 1}, write, reader, [&](Index, const Access& a) { found = a; });
    return found;
  }

  /// Calls `visit(query, access)` for each of the queries.
  template <class Visit>
  void for_each_access(const Span& queries, Write write, Index reader, const Visit& visit) const {
    detail::require_span("queries", queries, length());
    const Reader& r = reader_at(reader);
    const detail::Transport transport(tokens_, write, edits_, initial_);
    Access found{Vector(length()), {}};
    for (Index t = queries.begin; t < queries.end; ++t) {
      if (const auto patch = r.patches.find(t); patch != r.patches.end()) {
        found = {Vector::Zero(length()), patch->second};
      } else {
        found.rest = scale() * transport.sweep(r.queries.row(t), t + 1, false, found.weights);
      }
      visit(t, found);
    }
  }

  /// T × T: the weights, by query and then by write. O(T²K).
  [[nodiscard]] Matrix access_map(Write write = Write::value, Index reader = 0) const {
    Matrix map(length(), length());
    for_each_access({0, length()}, write, reader,
                    [&](Index t, const Access& found) { map.row(t) = found.weights; });
    return map;
  }

  /// Each write's part in `state(tokens)`. O(TK²).
  [[nodiscard]] Retention retention(Index tokens, Write write = Write::value) const {
    require_boundary(tokens);
    const detail::Transport transport(tokens_, write, edits_, initial_);
    const Index key_dim = initial_.rows();
    Retention found{Matrix(tokens, key_dim), contents(write).topRows(tokens), initial_};
    Vector weights(tokens);
    // A row of the state is the answer to a unit query.
    for (Index key = 0; key < key_dim; ++key) {
      found.rest.row(key) = transport.sweep(Vector::Unit(key_dim, key), tokens, true, weights);
      found.keys.col(key) = weights;
    }
    return found;
  }

  /// T: the Frobenius norm of what is left of one token's write, after each token.
  [[nodiscard]] Vector fading(Index token, Write write = Write::value) const {
    detail::require_index("token", token, length());
    const detail::Transport transport(tokens_, write, edits_, initial_);
    return transport.follow(token) * contents(write).row(token).norm();
  }

  /// Takes the tokens' writes away. Their decay stays, and under `Write::value` their erasure.
  void block(const Span& tokens, Write write) {
    touch(tokens);
    if (write == Write::value) {
      tokens_.v.middleRows(tokens.begin, tokens.size()).setZero();
    } else {
      tokens_.beta.segment(tokens.begin, tokens.size()).setZero();
    }
  }

  /// Gives the tokens the k, v, β and x that the donor has at the same positions.
  void replace_writes(const Span& tokens, const Head& donor) {
    replace_writes(tokens, donor, tokens.begin);
  }

  /// Or those that it has from token `from` on. The decay stays the recipient's.
  void replace_writes(const Span& tokens, const Head& donor, Index from) {
    detail::require_span("tokens", tokens, length());
    detail::require_size("donor", donor.initial_, {initial_.rows(), initial_.cols()});
    detail::require_index("from", from, donor.length() + 1);
    detail::require_span("donor", {from, from + tokens.size()}, donor.length());
    const reference::Head<double> given = donor.tokens_.tokens(from, from + tokens.size());
    touch(tokens);
    tokens_.k.middleRows(tokens.begin, tokens.size()) = given.k;
    tokens_.v.middleRows(tokens.begin, tokens.size()) = given.v;
    tokens_.x.middleRows(tokens.begin, tokens.size()) = given.x;
    tokens_.beta.segment(tokens.begin, tokens.size()) = given.beta;
  }

  /// Turns each token's key through `amount` (0 to 1) of its angle to `toward`, and keeps its norm.
  /// x moves with the key, unless the caller gave it.
  void turn_keys(const Span& tokens, const Vector& toward, double amount = 1) {
    detail::require_span("tokens", tokens, length());
    detail::require_size("toward", toward, {initial_.rows(), 1});
    if (!(amount >= 0 && amount <= 1)) QDELTA_FAIL("amount", "0 to 1", std::to_string(amount));
    const Vector target = detail::direction_of("toward", toward);
    if (amount == 0) return;
    const Matrix before = tokens_.k.middleRows(tokens.begin, tokens.size());
    Matrix after = before;
    for (auto key : after.rowwise()) key = turned(key, target, amount);
    touch(tokens);
    tokens_.k.middleRows(tokens.begin, tokens.size()) = after;
    if (x_holds_key_) tokens_.x.middleRows(tokens.begin, tokens.size()) += after - before;
  }

  /// Sets the state after the first `tokens` tokens: to a donor's, to a neutral run's, or to zero.
  void set_state(Index tokens, const Matrix& state) {
    admit_state("state", tokens, state);
    edits_[tokens] = {.keeps = false, .added = state};
  }

  void add_to_state(Index tokens, const Matrix& edit) {
    admit_state("edit", tokens, edit);
    const auto [at, is_new] = edits_.try_emplace(tokens, detail::StateEdit{.added = edit});
    if (!is_new) at->second.added += edit;
  }

  /// Fixes the outputs of the tokens, a row each. The rows of a clean run restore them.
  void patch_outputs(const Span& tokens, const Matrix& outputs, Index reader = 0) {
    detail::require_span("tokens", tokens, length());
    detail::require_size("outputs", outputs, {tokens.size(), initial_.cols()});
    detail::require_index("reader", reader, readers());
    for (Index t = tokens.begin; t < tokens.end; ++t) {
      readers_[static_cast<std::size_t>(reader)].patches[t] = outputs.row(t - tokens.begin);
    }
  }

  /// Whether an intervention reaches the final state.
  [[nodiscard]] bool changes_state() const { return first_change_ <= length(); }

  /// Whether one reaches the output of a token.
  [[nodiscard]] bool changes_output(Index token, Index reader = 0) const {
    return token >= first_change_ || reader_at(reader).patches.contains(token);
  }

 private:
  struct Reader {
    Matrix queries;
    std::map<Index, Vector> patches{};
  };

  [[nodiscard]] const Reader& reader_at(Index reader) const {
    detail::require_index("reader", reader, readers());
    return readers_[static_cast<std::size_t>(reader)];
  }

  void require_boundary(Index tokens) const {
    detail::require_index("tokens", tokens, length() + 1);
  }

  void touch(const Span& tokens) {
    detail::require_span("tokens", tokens, length());
    if (tokens.size() > 0) first_change_ = (std::min)(first_change_, tokens.begin);
  }

  void admit_state(const char* name, Index tokens, const Matrix& state) {
    require_boundary(tokens);
    detail::require_size(name, state, {initial_.rows(), initial_.cols()});
    first_change_ = (std::min)(first_change_, tokens);
  }

  /// Runs the first `tokens` tokens, with `visit(t, S, z)` after each, and returns the state.
  template <class Visit>
  Matrix replay(Index tokens, const Visit& visit) const {
    Matrix state = initial_;
    for (Index t = 0;; ++t) {
      if (const auto edit = edits_.find(t); edit != edits_.end()) edit->second.apply(state);
      if (t == tokens) return state;
      const Matrix z = reference::step(tokens_, t, state);
      visit(t, state, z);
    }
  }

  /// A rotation in the plane of the key and the unit vector `target`.
  static Vector turned(const Vector& key, const Vector& target, double amount) {
    const double along = key.dot(target);
    const Vector across = key - along * target;
    if (amount < 1 && along < 0 && across.norm() <= 1e-12 * -along) {
      QDELTA_FAIL("toward", "a direction that spans a plane with each key", "the opposite of one");
    }
    const double left = (1 - amount) * std::atan2(across.norm(), along);
    return key.norm() * (std::cos(left) * target + std::sin(left) * across.normalized());
  }

  reference::Head<double> tokens_;
  Matrix initial_;
  std::vector<Reader> readers_;
  detail::StateEdits edits_;
  bool x_holds_key_ = false;
  Index first_change_ = (std::numeric_limits<Index>::max)();
};

/// Exchanges the states of two runs after their first `tokens` tokens.
inline void swap_states(Head& first, Head& second, Index tokens) {
  const Matrix kept = first.state(tokens);
  first.set_state(tokens, second.state(tokens));
  second.set_state(tokens, kept);
}

}  // namespace qdelta::memory
