// Where no known mistake fits: the term of the chunk equations along which the error lies.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "qdelta/check/detail/pattern.hpp"
#include "qdelta/check/detail/sample.hpp"

namespace qdelta::detail::checker {

/// The share of the squared error that `change` explains, if each row may take it any number of
/// times. Rows count in units of their noise.
inline double explained_share(const Sample& sample, const Sample::Run& exact, const Mat& got_state,
                              const Sample::Run& change) {
  double total = 0;
  double explained = 0;
  const auto add_row = [&](const Mat& error, const Mat& direction, double weight) {
    if (weight == 0) return;
    const double factor = best_factor(elements(direction), elements(error));
    total += std::pow(weight * error.norm(), 2);
    if (std::isfinite(factor)) explained += std::pow(weight * factor * direction.norm(), 2);
  };
  for (Index t = 0; t < sample.out().rows(); ++t) {
    add_row(sample.out().row(t) - exact.out.row(t), change.out.row(t), sample.out_weight(t));
  }
  if (got_state.size() > 0)
    add_row(got_state - exact.state, change.state, sample.state_weight(got_state));
  return explained / total;
}

/// The terms that could be at fault alone, given which results are wrong, and from where on.
struct Suspects {
  bool output = true;  ///< QS and P, which do not reach the state
  bool writes = true;  ///< A, W and U
  bool update = true;  ///< KZ and carry, which reach only later chunks and the final state
};

inline Suspects suspects_of(const Observed& observed, const Differences& diffs) {
  if (!observed.got.out || !observed.got.final_state) return {.output = bool(observed.got.out)};
  if (diffs.out.ok) return {.output = false, .writes = false};
  const std::vector<Location> all = locations(diffs.out, observed.problem);
  Index first = observed.problem.shape.tokens;
  bool to_the_end = false;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!diffs.out.rows[i].bad) continue;
    first = min_of(first, all[i].token);
    to_the_end |= all[i].token + 1 == observed.problem.sequence(all[i].sequence).length();
  }
  constexpr Index kSmallestChunk = 8;
  const bool at_a_chunk = first >= kSmallestChunk && first % kSmallestChunk <= kOnset;
  if (!diffs.state.ok) return {.output = false, .update = at_a_chunk};
  // An error in the writes of early tokens may have decayed from the final state.
  const bool spares_state = to_the_end && diffs.state.relative(diffs.state.error) <
                                              diffs.out.relative(diffs.out.error) / 10;
  return {.writes = !spares_state, .update = !spares_state};
}

/// Each term is made a little larger in turn, and the error is compared with what that changes.
inline void attribute_to_term(const Observed& observed, const Hypothesis& base,
                              const Differences& diffs, Report& report) {
  constexpr Index kFewestColumns = 6;  // with fewer, a row lies along any direction by chance
  const Sample sample(observed, base, diffs, 4 * Sample::kFewColumns);
  const Difference& wrong = diffs.out.ok ? diffs.state : diffs.out;
  if (sample.empty() || base.problem.shape.value_dim < kFewestColumns ||
      wrong.relative(wrong.error) > 0.95) {
    return;
  }
  const auto [output, writes, update] = suspects_of(observed, diffs);
  const std::tuple<const char*, Operand ChunkForm::*, bool> terms[] = {
      {"QS", &ChunkForm::q_bar, output},   {"P", &ChunkForm::p_rows, output},
      {"A", &ChunkForm::a_rows, writes},   {"W", &ChunkForm::w, writes},
      {"U", &ChunkForm::u, writes},        {"KZ", &ChunkForm::k_hat, update},
      {"carry", &ChunkForm::gamma, update}};
  const Mat got_state = sample.final_state(base);
  double best = 0.6;
  std::string note;
  for (const Index size : {observed.options.chunk, Index{64}, Index{32}, Index{16}}) {
    if (size == 0) continue;
    Hypothesis chunked = base;
    chunked.chunked.size = size;
    const Sample::Run exact = sample.run(chunked);
    for (const auto& [symbol, field, suspected] : terms) {
      if (!suspected) continue;
      Hypothesis larger = chunked;
      (larger.chunked.earlier.*field).factor = (larger.chunked.last.*field).factor = 1.01;
      const Sample::Run moved = sample.run(larger);
      const double share = explained_share(sample, exact, got_state,
                                           {moved.out - exact.out, moved.state - exact.state});
      if (!(share > best + 0.005)) continue;
      best = share;
      report.term = symbol;
      note = "a change in " + report.term + printed(" explains %.0f%% of the error", 100 * share) +
             ", with chunks of " + std::to_string(size);
    }
  }
  if (note.empty() && int{output} + int{writes} + int{update} == 1) {
    report.term = output ? "QS, P" : (writes ? "Z" : "KZ, carry");
    note = output   ? "the state is right, so the error is in the terms of the output"
           : writes ? "the error begins within a chunk and reaches the state, so if one term is "
                      "at fault, it is Z or a stage before it"
                    : "the outputs are right, so the error is in the last update of the state";
  }
  if (!note.empty()) report.notes.push_back(note);
}

}  // namespace qdelta::detail::checker
