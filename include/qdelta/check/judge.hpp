// Checks one recorded call.
#pragma once

#include <cmath>
#include <string>

#include "qdelta/check/detail/diagnose.hpp"
#include "qdelta/check/detail/gradients.hpp"
#include "qdelta/check/report.hpp"

namespace qdelta {
namespace detail::checker {

inline void set_diagnosis(Report& report, const Mistake& mistake) {
  report.ok = false;
  report.diagnosis = mistake.name;
  report.explanation = mistake.explanation;
  report.remedy = mistake.remedy;
}

inline void set_diagnosis(Report& report, const Candidate& candidate) {
  set_diagnosis(report, *candidate.mistake);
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
        observed_(recording),
        base_{observed_.problem, recording.inputs.state_layout} {
    if (options.transposed_gram) {
      const Index size = options.chunk > 0 ? options.chunk : kAuthorsChunk;
      base_.algorithm = in_chunks(size, transposed_gram_step());
      report_.notes.push_back("judged against the variant transposed-gram with chunks of " +
                              std::to_string(size) + ", which is not Q-Delta");
    }
    expected_ = observed_.expect(base_);
  }

  Report run() && {
    judge_results();
    if (has_gradients(observed_.recording)) judge_gradients();
    if (observed_.widened) report_.notes.emplace_back("the values are bf16, and judged as that");
    if (expected_.ill_conditioned) {
      report_.notes.push_back(std::string("this input can amplify rounding in ") +
                              name_of(observed_.arithmetic.type) +
                              " until little is left: a wider type would tell more");
    }
    return std::move(report_);
  }

 private:
  /// Errors from this share of the tolerance up are more tha correct kernels usually make.
  static constexpr double kUnusualShare = 0.4;
  /// With fewer numbers or steps than this, a mistake may fit their rounding by chance.
  static constexpr Index kFewestToSearch = 32;

  void judge_results() {
    Differences diffs = observed_.against(expected_, options_.tolerance);
    if (!diffs.ok()) {
      diagnose(diffs);
    } else if (!options_.tolerance) {
      search_within_tolerance(diffs);
    }
    if (observed_.got.out) add("o", diffs.out);
    if (observed_.got.final_state) add("final_state", diffs.state);
    if (diffs.ok()) return;
    const bool both = observed_.got.out && observed_.got.final_state;
    if (both && diffs.out.ok) report_.pattern = "only the final state";
    append_clause(report_.pattern,
                  pattern_of(diffs.out.ok ? diffs.state : diffs.out, base_.problem));
    if (both && diffs.state.ok) append_clause(report_.pattern, "the final state is right");
  }

  [[nodiscard]] std::optional<Candidate> explain(const Differences& diffs,
                                                 FitCriteria criteria = {}) const {
    return CandidateSearch(observed_, base_, expected_.results, diffs, options_, criteria).best();
  }

  void diagnose(const Differences& diffs) {
    const std::optional<Candidate> found = explain(diffs);
    if (!diffs.finite()) {
      set_diagnosis(report_, kNonFinite);
      if (!found) return;
      report_.notes.push_back(std::string("the finite values fit ") + found->mistake->name + ": " +
                              found->mistake->explanation);
      report_.remedy = found->mistake->remedy;
    } else if (found) {
      set_diagnosis(report_, *found);
    } else {
      set_diagnosis(report_, kUnknown);
      note_size_of_error(diffs);
    }
  }

  /// A small mistake can hide within the tolerance of a 16-bit type. It shows by fitting far
  /// better, and has to do so by more if the error is no larger tha correct kernels make.
  void search_within_tolerance(Differences& diffs) {
    const Arithmetic& a = observed_.arithmetic;
    const Index count = observed_.got.out.size() + observed_.got.final_state.size();
    const Index steps = std::ssize(expected_.out);
    if (size_of(a.type) > 2 || min_of(count, steps) < kFewestToSearch) return;
    Differences strict = observed_.against(expected_, {}, kUnusualShare);
    const FitCriteria criteria{.share_left = strict.ok() ? 0.2 : 0.5, .rounding = false};
    if (strict.ok()) strict = observed_.against(expected_, 2 * a.floor);
    const std::optional<Candidate> found = strict.ok() ? std::nullopt : explain(strict, criteria);
    if (!found) return;
    diffs = strict;
    set_diagnosis(report_, *found);
    report_.notes.emplace_back(
        "rounding could make an error this small, but the mistake fits far better");
  }

  void note_size_of_error(const Differences& diffs) {
    if (options_.tolerance && observed_.against(expected_, {}).ok()) {
      report_.notes.emplace_back("rounding explains this much: the tolerance given is tighter");
      return;
    }
    const Difference& diff = diffs.out.ok ? diffs.state : diffs.out;
    const double error = diff.relative(diff.error);
    const bool everywhere = 2 * diff.count(&Row::bad) > std::ssize(diff.rows);
    if (everywhere && bits_of(observed_.arithmetic.type) > bits_of(DType::f16) && error > 1e-4 &&
        error < 1e-2) {
      report_.notes.emplace_back(
          "TF32 or 16-bit products make errors of this size; if they are meant, set a tolerance");
    }
  }

  void judge_gradients() {
    if (options_.transposed_gram) {
      throw Error("gradients", "none, for the variant transposed-gram", "some");
    }
    const GradientJudge judge(observed_, expected_, options_);
    std::string wrong;
    const Difference* first = nullptr;
    for (const GradientJudge::Part& part : judge.parts()) {
      add(part.name, part.diff);
      if (part.diff.ok) continue;
      append_clause(wrong, part.name, ", ");
      if (first == nullptr) first = &part.diff;
    }
    if (first == nullptr || !report_.ok) return;  // a wrong forward pass comes first
    set_diagnosis(report_, judge.diagnose());
    report_.pattern = "only " + wrong;
    append_clause(report_.pattern, pattern_of(*first, base_.problem));
  }

  void add(const char* name, const Difference& diff) {
    report_.tensors.push_back(summary_of(name, diff, base_.problem));
    if (const Index skipped = diff.count(&Row::skipped); skipped > 0) {
      report_.notes.push_back(std::to_string(skipped) + " of " + std::to_string(diff.rows.size()) +
                              " rows of " + name + " are not judged: the recurrence itself " +
                              "overflows there, or an input is not finite");
    }
  }

  const CheckOptions& options_;
  Observed observed_;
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
