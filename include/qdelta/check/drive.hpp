// Checks a kernel by running it.
#pragma once

#include <exception>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <utility>

#include "qdelta/check/detail/plan.hpp"
#include "qdelta/check/detail/shrink.hpp"
#include "qdelta/check/judge.hpp"
#include "qdelta/check/kernel.hpp"
#include "qdelta/check/save.hpp"

namespace qdelta {
namespace detail::checker {

inline Report failed_by(const Mistake& mistake, const std::exception& error) {
  Report report;
  set_diagnosis(report, mistake);
  report.notes.emplace_back(error.what());
  return report;
}

/// Runs the kernel on the recording's inputs, stores what it gives, and judges that.
inline Report try_kernel(const Kernel& kernel, const KernelOptions& options, Recording& r) {
  try {
    r.results = kernel(r.inputs);
    // A result that the kernel does not give has no gradient to take in.
    if (!r.results.out) r.incoming.out = {};
    if (!r.results.final_state) r.incoming.final_state = {};
    if (options.backward) r.gradients = options.backward(r.inputs, r.incoming);
  } catch (const std::exception& error) {
    return failed_by(kException, error);
  }
  try {
    return check(r, options.check);
  } catch (const Error& error) {  // the inputs are ours, so the results are at fault
    return failed_by(kWrongShape, error);
  }
}

inline Results draw_incoming(const Case& c, Random& random) {
  const DType type = c.v.dtype();
  return {random.normal(c.shape().output(), type),
          random.normal(state_shape(c.shape(), c.state_layout),
                        type == DType::f64 ? type : DType::f32)};
}

/// What a report means on a kind of shape.
inline Report for_kind(Report report, InputKind kind) {
  if (kind == InputKind::trailing_tokens && report.diagnosis == kNonFinite.name) {
    report.remedy =
        "tokens after the last bound may hold NaN: do not load them, or mask them by "
        "selection and not by multiplying";
  }
  // A kernel may say that it does not take these layouts. Only a wrong result is a fault.
  const bool optional = kind == InputKind::strided || kind == InputKind::trailing_tokens;
  if (!optional || report.diagnosis != kException.name) return report;
  return {.ok = false,
          .reason = "the kernel refuses it: " + report.notes.front(),
          .advice = "skip this kind"};
}

inline void add_case(KindReport& kind, const Report& report) {
  ++kind.cases;
  if (report.ok) ++kind.agreed;
  if (!report.ok) kind.example = report;
  for (const Comparison& c : report.tensors) {
    if (!(c.error > kind.error)) continue;
    kind.error = c.error;
    kind.tensor = c.tensor;
  }
}

/// Replaces a report's failure by smaller ones with the same diagnosis. What the smallest case
/// says of the cause would mislead: a few tokens show no pattern, fit any chunk size, and may
/// have a small error. So only the tensors' verdicts are its own.
inline void shrink_failure(const Kernel& kernel, const KernelOptions& options,
                           const Recording& failure, KernelReport& report) {
  report.failure = failure;
  report.original = report.tensors;
  const Comparison* wrong = report.first_wrong();
  // An error with no name may be another one altogether, once it is much smaller.
  const double least =
      wrong != nullptr && report.diagnosis == kUnknown.name ? wrong->error / 30 : 0;
  const auto fails_alike = [&](const Recording& smaller) {
    Recording r = smaller;
    Report verdict = try_kernel(kernel, options, r);
    if (verdict.diagnosis != report.diagnosis) return false;
    const Comparison* still_wrong = verdict.first_wrong();
    if (still_wrong != nullptr && still_wrong->error < least) return false;
    report.tensors = std::move(verdict.tensors);
    report.failure = std::move(r);
    return true;
  };
  Shrinker({.inputs = failure.inputs, .incoming = failure.incoming}, options.supports, fails_alike)
      .run();
  if (!report.pattern.empty()) report.pattern += " (before shrinking)";
}

/// An error with no name is narrowed down by the inputs without which it goes away.
inline void note_inputs_at_fault(const Kernel& kernel, const KernelOptions& options,
                                 const Recording& failure, Report& report) {
  const std::tuple<const char*, Tensor Case::*, double> neutral[] = {
      {"g = 0", &Case::log_decay, 0},
      {"beta = 1", &Case::beta, 1},
      {"lambda = 0", &Case::lambda, 0},
      {"a zero initial state", &Case::initial_state, 0}};
  std::string cures;
  for (const auto& [words, field, value] : neutral) {
    if (!(failure.inputs.*field)) continue;
    Recording r{.inputs = failure.inputs, .incoming = failure.incoming};
    fill(r.inputs.*field, value);
    if (try_kernel(kernel, options, r).ok) append_clause(cures, words, ", or with ");
  }
  if (!cures.empty()) report.notes.push_back("the same case agrees with " + cures);
}

/// For a kernel that disagreed nowhere. It agrees if it did so on most cases.
inline void conclude(KernelReport& report, const std::set<std::string>& absent) {
  Index agreed = 0;
  for (const KindReport& kind : report.kinds) agreed += kind.agreed;
  for (const KindReport& kind : report.kinds) {
    if (2 * agreed > report.cases || kind.example.ok) continue;
    set_cannot_tell(report, kind.example.reason, kind.example.advice);
  }
  std::string names;
  for (const std::string& name : absent) append_clause(names, name, ", ");
  if (!names.empty()) report.notes.push_back("not judged where the kernel gives none: " + names);
}

/// Adds the names of the results that a case has, but the kernel did not give.
inline void add_absent(std::set<std::string>& names, const Recording& r, bool with_gradients) {
  const Results all{Tensor({1}), Tensor({1})};
  const Gradients wanted = with_gradients ? r.inputs.blank_gradients(DType::f16) : Gradients{};
  StoredCall possible(r.inputs, all, all, wanted);
  StoredCall given(r.inputs, r.results, r.incoming, r.gradients);
  for_each_tensor(
      [&](const Argument& argument, const Tensor& could, const Tensor& did) {
        if (argument.is(kWritten) && could && !did) names.insert(argument.file);
      },
      possible, given);
}

}  // namespace detail::checker

/// Runs `kernel` on seeded cases of many shapes and kinds, within what it is said to support, and
/// gives a verdict for each kind. The first failure is shrunk, and saved if `options.save_to`
/// names a file.
inline KernelReport check(const Kernel& kernel, const KernelOptions& options = {}) {
  namespace checker = detail::checker;
  if (!kernel) throw Error("kernel", "something to call", "an empty function");
  checker::require_valid(options);
  checker::require_valid(options.check);
  checker::Plan plan(options);
  KernelReport report;
  std::map<InputKind, KindReport> kinds;
  std::set<std::string> absent;
  std::optional<Recording> failure;
  for (Index drawn = 0; drawn < options.cases; ++drawn) {
    Recording r{.inputs = plan.next()};
    if (options.backward) r.incoming = checker::draw_incoming(r.inputs, plan.random());
    KindReport& kind = kinds.try_emplace(plan.kind(), KindReport{plan.kind()}).first->second;
    if (kind.verdict() == Verdict::disagrees) continue;
    const Report verdict = checker::for_kind(checker::try_kernel(kernel, options, r), plan.kind());
    ++report.cases;
    checker::add_case(kind, verdict);
    if (verdict.ok) checker::add_absent(absent, r, bool(options.backward));
    if (failure || verdict.verdict() != Verdict::disagrees) continue;
    static_cast<Report&>(report) = verdict;
    report.origin = plan.describe(r.inputs);
    failure = std::move(r);
  }
  for (auto& entry : kinds) report.kinds.push_back(std::move(entry.second));
  if (!failure) {
    checker::conclude(report, absent);
    return report;
  }
  if (report.diagnosis == checker::kUnknown.name) {
    checker::note_inputs_at_fault(kernel, options, *failure, report);
  }
  checker::shrink_failure(kernel, options, *failure, report);
  if (report.failure && !options.save_to.empty()) {
    save(options.save_to, *report.failure, options.check);
    report.notes.push_back("the case is saved as " + options.save_to);
  }
  return report;
}

}  // namespace qdelta
