// Checks one recorded call.
#pragma once

#include <cmath>
#include <string>

#include "qdelta/check/detail/diagnose.hpp"
#include "qdelta/check/detail/gradients.hpp"
#include "qdelta/check/report.hpp"

namespace qdelta {
namespace detail::checker {

inline void blame(Report& report, const Mistake& mistake) {
  report.ok = false;
  report.diagnosis = mistake.name;
  report.explanation = mistake.explanation;
  report.remedy = mistake.remedy;
}

inline void blame(Report& report, const Candidate& candidate) {
  blame(report, *candidate.mistake);
  report.option = candidate.option;
  report.chunk = candidate.chunk;
  if (candidate.chunk > 0) {
    report.explanation += " (fits with chunks of " + std::to_string(candidate.chunk) + ")";
  }
}

class Judge {
 public:
  Judge(const Recording& recording, const CheckOptions& options)
      : options_(options),
        evidence_(recording),
        base_{evidence_.problem, recording.inputs.state_layout} {
    if (options.transposed_gram) {
      const Index size = options.chunk > 0 ? options.chunk : kAuthorsChunk;
      base_.algorithm = in_chunks(size, transposed_gram_step());
      report_.notes.push_back("judged against the variant transposed-gram with chunks of " +
                              std::to_string(size) + ", which is not Q-Delta");
    }
    expected_ = evidence_.expect(base_);
  }

  Report run() && {
    judge_results();
    if (has_gradients(evidence_.recording)) judge_gradients();
    if (evidence_.widened) report_.notes.emplace_back("the values are bf16, and judged as that");
    if (expected_.ill_conditioned) {
      report_.notes.push_back(std::string("this input can amplify rounding in ") +
                              name_of(evidence_.arithmetic.type) +
                              " until little is left: a wider type would tell more");
    }
    return std::move(report_);
  }

 private:
  /// Errors from this share of the tolerance up are more than honest kernels usually make.
  static constexpr double kSuspicion = 0.4;
  /// With fewer numbers or steps than this, a mistake may fit their rounding by chance.
  static constexpr Index kFewestToSuspect = 32;

  void judge_results() {
    Gaps gaps = evidence_.against(expected_, options_.tolerance);
    if (!gaps.ok()) {
      diagnose(gaps);
    } else if (!options_.tolerance) {
      look_closer(gaps);
    }
    if (evidence_.got.out) add("o", gaps.out);
    if (evidence_.got.final_state) add("final_state", gaps.state);
    if (gaps.ok()) return;
    const bool both = evidence_.got.out && evidence_.got.final_state;
    if (both && gaps.out.ok) report_.pattern = "only the final state";
    append_clause(report_.pattern, pattern_of(gaps.out.ok ? gaps.state : gaps.out, base_.problem));
    if (both && gaps.state.ok) append_clause(report_.pattern, "the final state is right");
  }

  [[nodiscard]] std::optional<Candidate> explain(const Gaps& gaps, Demands demands = {}) const {
    return Diagnostician(evidence_, base_, expected_.results, gaps, options_, demands).best();
  }

  void diagnose(const Gaps& gaps) {
    const std::optional<Candidate> found = explain(gaps);
    if (!gaps.finite()) {
      blame(report_, kNonFinite);
      if (!found) return;
      report_.notes.push_back(std::string("the finite values fit ") + found->mistake->name + ": " +
                              found->mistake->explanation);
      report_.remedy = found->mistake->remedy;
    } else if (found) {
      blame(report_, *found);
    } else {
      blame(report_, kUnknown);
      note_size_of_error(gaps);
    }
  }

  /// A small mistake can hide within the tolerance of a 16-bit type. It shows by fitting far
  /// better, and has to do so by more if the error is no larger than honest kernels make.
  void look_closer(Gaps& gaps) {
    const Arithmetic& a = evidence_.arithmetic;
    const Index count = evidence_.got.out.size() + evidence_.got.final_state.size();
    const Index steps = std::ssize(expected_.out);
    if (size_of(a.type) > 2 || min_of(count, steps) < kFewestToSuspect) return;
    Gaps strict = evidence_.against(expected_, {}, kSuspicion);
    const Demands demands{.share_left = strict.ok() ? 0.2 : 0.5, .rounding = false};
    if (strict.ok()) strict = evidence_.against(expected_, 2 * a.floor);
    const std::optional<Candidate> found = strict.ok() ? std::nullopt : explain(strict, demands);
    if (!found) return;
    gaps = strict;
    blame(report_, *found);
    report_.notes.emplace_back(
        "rounding could make an error this small, but the mistake fits far better");
  }

  void note_size_of_error(const Gaps& gaps) {
    if (options_.tolerance && evidence_.against(expected_, {}).ok()) {
      report_.notes.emplace_back("rounding explains this much: the tolerance given is tighter");
      return;
    }
    const Gap& gap = gaps.out.ok ? gaps.state : gaps.out;
    const double error = gap.relative(gap.error);
    const bool everywhere = 2 * gap.count(&Row::bad) > std::ssize(gap.rows);
    if (everywhere && bits_of(evidence_.arithmetic.type) > bits_of(DType::f16) && error > 1e-4 &&
        error < 1e-2) {
      report_.notes.emplace_back(
          "TF32 or 16-bit products make errors of this size; if they are meant, set a tolerance");
    }
  }

  void judge_gradients() {
    if (options_.transposed_gram) {
      throw Error("gradients", "none, for the variant transposed-gram", "some");
    }
    const GradientJudge judge(evidence_, expected_, options_);
    std::string wrong;
    const Gap* first = nullptr;
    for (const GradientJudge::Part& part : judge.parts()) {
      add(part.name, part.gap);
      if (part.gap.ok) continue;
      append_clause(wrong, part.name, ", ");
      if (first == nullptr) first = &part.gap;
    }
    if (first == nullptr || !report_.ok) return;  // a wrong forward pass comes first
    blame(report_, judge.diagnose());
    report_.pattern = "only " + wrong;
    append_clause(report_.pattern, pattern_of(*first, base_.problem));
  }

  void add(const char* name, const Gap& gap) {
    report_.tensors.push_back(summary_of(name, gap, base_.problem));
    if (const Index skipped = gap.count(&Row::skipped); skipped > 0) {
      report_.notes.push_back(std::to_string(skipped) + " of " + std::to_string(gap.rows.size()) +
                              " rows of " + name + " are not judged: the recurrence itself " +
                              "overflows there, or an input is not finite");
    }
  }

  const CheckOptions& options_;
  Evidence evidence_;
  Hypothesis base_;
  Expectation expected_;
  Report report_;
};

inline void require_valid(const CheckOptions& options) {
  if (options.tolerance && !(*options.tolerance >= 0)) {
    throw Error("tolerance", "0 or more", printed("%g", *options.tolerance));
  }
  if (options.chunk < 0) throw Error("chunk", "0 or more", std::to_string(options.chunk));
}

}  // namespace detail::checker

/// Judges the results and gradients of a recording against the recurrence, and names the mistake
/// if they disagree. Throws `Error` if the tensors do not fit together, or there is no result.
inline Report check(const Recording& recording, const CheckOptions& options = {}) {
  detail::checker::require_valid(options);
  if (!recording.results.out && !recording.results.final_state &&
      !detail::checker::has_gradients(recording)) {
    throw Error("o", "it, final_state or a gradient, to judge", "only inputs");
  }
  return detail::checker::Judge(recording, options).run();
}

}  // namespace qdelta
