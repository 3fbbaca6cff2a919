// Checks one recorded call.
#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <utility>

#include "qdelta/check/detail/attribution.hpp"
#include "qdelta/check/detail/diagnose.hpp"
#include "qdelta/check/detail/gradients.hpp"
#include "qdelta/check/report.hpp"
#include "qdelta/reference/transposed_gram.hpp"

namespace qdelta {
namespace detail::checker {

inline void set_diagnosis(Report& report, const Mistake& mistake) {
  report.ok = false;
  report.reason.clear();
  report.advice.clear();
  report.diagnosis = mistake.name;
  report.explanation = mistake.explanation;
  report.remedy = mistake.remedy;
}

inline void set_diagnosis(Report& report, const Candidate& c) {
  set_diagnosis(report, Mistake{c.name.c_str(), c.explanation.c_str(), c.remedy.c_str()});
  report.option = c.option;
  report.term = c.term;
  report.chunk = c.chunk;
  if (c.chunk > 0) report.explanation += " (fits with chunks of " + std::to_string(c.chunk) + ")";
}

/// The first reason stands, and a disagreement comes before any.
inline void set_cannot_tell(Report& report, const std::string& reason, const std::string& advice) {
  if (!report.ok) return;
  report.ok = false;
  report.reason = reason;
  report.advice = advice;
}

/// Adds the verdict on one tensor, and the reason if that is "cannot tell".
inline void add_tensor(Report& report, const std::string& name, const Difference& diff,
                       const Observed& observed) {
  report.tensors.push_back(summary_of(name.c_str(), diff, observed.problem));
  const DType type = observed.arithmetic.type;
  const std::string wider = size_of(type) == 2 ? "the same call in f32, or " : "";
  if (const Index skipped = diff.count(&Row::skipped); skipped > 0) {
    const std::string cause = std::to_string(skipped) + " of " + std::to_string(diff.rows.size()) +
                              " rows of " + name + " are not judged: an input is not finite, or " +
                              "the recurrence itself overflows there";
    if (!report.ok || !diff.ok) report.notes.push_back(cause);
    if (diff.ok)
      set_cannot_tell(report, cause,
                      "record " + wider + "a call with finite inputs whose state stays small");
  }
  if (!diff.ok || diff.resolved) return;
  const bool of_gate = name == file_name("grad_log_decay");
  set_cannot_tell(
      report,
      "on this input, rounding in " + std::string(name_of(type)) + " could hide a large error in " +
          name,
      "record " + wider +
          (of_gate
               ? "a call with milder decay, where grad_g is not a small difference of large terms"
               : "a call with keys that are unit and less alike, mild decay, and beta below 1"));
}

/// What the results are held to: the recurrence, or the variant if that is asked for.
inline Hypothesis base_of(const Observed& observed) {
  Hypothesis base{observed.problem, observed.recording.inputs.state_layout};
  if (!observed.options.transposed_gram) return base;
  base.chunked.size = observed.options.chunk > 0 ? observed.options.chunk : kAuthorsChunk;
  for (ChunkForm* form : {&base.chunked.earlier, &base.chunked.last}) {
    std::swap(form->a_rows.vectors, form->a_columns.vectors);
  }
  return base;
}

class Judge {
 public:
  /// `expected` is what the base hypothesis predicts.
  Judge(const Observed& observed, const Expectation& expected)
      : options_(observed.options),
        observed_(observed),
        base_(base_of(observed)),
        expected_(expected) {}

  Report run() && {
    if (options_.transposed_gram) {
      report_.notes.push_back("judged against the variant transposed-gram with chunks of " +
                              std::to_string(base_.chunked.size) + ", which is not Q-Delta");
    }
    judge_results();
    if (has_gradients(observed_.recording)) judge_gradients();
    if (observed_.widened) report_.notes.emplace_back("the values are bf16, and judged as that");
    if (has_rows_ && !has_values_) {
      set_cannot_tell(report_,
                      "every exact result is zero, as that of a kernel that writes nothing is",
                      "record a call whose inputs are not zero");
    }
    return std::move(report_);
  }

 private:
  /// Errors from this share of the tolerance up are more than correct kernels usually make.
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
    return CandidateSearch(observed_, base_, expected_.results, diffs, criteria).best();
  }

  void diagnose(const Differences& diffs) {
    if (!diffs.out.ok && std::ranges::all_of(observed_.got.out.elements<double>(),
                                             [](double value) { return value == 0; })) {
      set_diagnosis(report_, kUnknown);  // many mistakes give zeros on some input
      report_.notes.emplace_back("o is all zeros, as it is if the kernel never writes it");
      return;
    }
    const std::optional<Candidate> found = explain(diffs);
    if (!diffs.finite()) {
      set_diagnosis(report_, kNonFinite);
      if (!found) return;
      report_.notes.push_back("the finite values fit " + found->name + ": " + found->explanation);
      report_.remedy = found->remedy;
    } else if (found) {
      set_diagnosis(report_, *found);
    } else {
      set_diagnosis(report_, kUnknown);
      note_size_of_error(diffs);
      attribute_to_term(observed_, base_, diffs, report_);
    }
  }

  /// A small mistake can hide within the tolerance of a 16-bit type. It shows by fitting far
  /// better, and has to do so by more if the error is no larger than correct kernels make.
  void search_within_tolerance(Differences& diffs) {
    const Arithmetic& a = observed_.arithmetic;
    const Index count = observed_.got.out.size() + observed_.got.final_state.size();
    const Index steps = std::ssize(expected_.out);
    if (size_of(a.type) > 2 || min_of(count, steps) < kFewestToSearch) return;
    // Where the input amplifies rounding, errors are smooth, and a mistake may fit them by chance.
    if (std::fmax(diffs.out.tolerance, diffs.state.tolerance) > 2 * resolution_of(a.type)) return;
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
    if (first == nullptr || !report_.diagnosis.empty()) return;  // a wrong forward pass comes first
    set_diagnosis(report_, judge.diagnose());
    report_.pattern = "only " + wrong;
    append_clause(report_.pattern, pattern_of(*first, base_.problem));
  }

  void add(const char* name, const Difference& diff) {
    add_tensor(report_, name, diff, observed_);
    has_rows_ = has_rows_ || !diff.rows.empty();
    has_values_ = has_values_ || diff.size > 0;
  }

  const CheckOptions& options_;
  const Observed& observed_;
  Hypothesis base_;
  const Expectation& expected_;
  Report report_;
  bool has_rows_ = false;
  bool has_values_ = false;
};

/// Without the tokens after the last packed sequence, if there are any. Their results are
/// whatever a kernel leaves there.
inline std::optional<Recording> without_trailing_tokens(const Recording& recording) {
  const Problem problem = validate_inputs(recording.inputs.inputs(), recording.inputs.states());
  const Sequence trailing = problem.trailing_padding();
  if (trailing.length() == 0) return {};
  Recording r = recording;
  StoredCall call(r.inputs, r.results, r.incoming, r.gradients);
  for_each_tensor(
      [&](const Argument& argument, Tensor& tensor) {
        if (!argument.is(kPerToken) || tensor.shape()[1] != trailing.end) return;
        tensor = Tensor(tensor.view().slice(1, 0, trailing.begin));
      },
      call);
  return r;
}

inline void require_valid(const CheckOptions& options) {
  if (options.tolerance && !(*options.tolerance >= 0)) {
    throw Error("tolerance", "0 or more", printed("%g", *options.tolerance));
  }
  if (options.chunk < 0) throw Error("chunk", "0 or more", std::to_string(options.chunk));
  if (options.threads < 0) throw Error("threads", "0 or more", std::to_string(options.threads));
}

/// A template only so that our own programs can share one copy of it, from src/checker.
template <class = void>
Report judge_recording(const Recording& recording, const CheckOptions& options) {
  require_valid(options);
  if (!recording.results.out && !recording.results.final_state && !has_gradients(recording)) {
    throw Error("o", "it, final_state or a gradient, to judge", "only inputs");
  }
  const std::optional<Recording> shorter = without_trailing_tokens(recording);
  const Observed observed(shorter ? *shorter : recording, options);
  return Judge(observed, observed.expect(base_of(observed))).run();
}

#ifdef QDELTA_COMPILED_CHECKER
extern template Report judge_recording(const Recording&, const CheckOptions&);
#endif

}  // namespace detail::checker

/// Judges the results and gradients of a recording against the recurrence, and names the mistake
/// if they disagree. Throws `Error` if the tensors do not fit together, or there is no result.
inline Report check(const Recording& recording, const CheckOptions& options = {}) {
  return detail::checker::judge_recording(recording, options);
}

}  // namespace qdelta
