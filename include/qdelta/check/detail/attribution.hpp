// Where no known mistake fits: the term of the chunk equations along which the error lies.
#pragma once

#include <string>
#include <utility>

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
  const std::pair<const char*, Operand ChunkForm::*> terms[] = {
      {"QS", &ChunkForm::q_bar},   {"P", &ChunkForm::p_rows}, {"A", &ChunkForm::a_rows},
      {"W", &ChunkForm::w},        {"U", &ChunkForm::u},      {"KZ", &ChunkForm::k_hat},
      {"carry", &ChunkForm::gamma}};
  const Mat got_state = sample.final_state(base);
  double best = 0.6;
  std::string note;
  for (const Index size : {observed.options.chunk, Index{64}, Index{32}, Index{16}}) {
    if (size == 0) continue;
    Hypothesis chunked = base;
    chunked.chunked.size = size;
    const Sample::Run exact = sample.run(chunked);
    for (const auto& [symbol, field] : terms) {
      if (diffs.out.ok && observed.got.out && field != &ChunkForm::k_hat &&
          field != &ChunkForm::gamma) {
        continue;  // it would show in the outputs
      }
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
  const bool both = observed.got.out && observed.got.final_state;
  const Difference& other = diffs.out.ok ? diffs.out : diffs.state;
  const bool one_alone = other.ok && other.relative(other.error) < wrong.relative(wrong.error) / 10;
  // An error in the writes of early tokens may have decayed from the final state.
  const bool lasts = diffs.out.ok || 2 * diffs.out.count(&Row::bad) > std::ssize(diffs.out.rows);
  if (note.empty() && both && one_alone && lasts) {
    report.term = diffs.out.ok ? "KZ, carry" : "QS, P";
    note = diffs.out.ok ? "the outputs are right, so the error is in the last update of the state"
                        : "the state is right, so the error is in the terms of the output";
  }
  if (!note.empty()) report.notes.push_back(note);
}

}  // namespace qdelta::detail::checker
