// Checks a kernel by running it.
#pragma once

#include <exception>
#include <string>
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

/// Replaces a report's failure by smaller ones with the same diagnosis.
inline void shrink_failure(const Kernel& kernel, const KernelOptions& options,
                           KernelReport& report) {
  const Report first = report;
  const auto fails_alike = [&](const Recording& smaller) {
    Recording r = smaller;
    Report verdict = try_kernel(kernel, options, r);
    if (verdict.diagnosis != first.diagnosis) return false;
    static_cast<Report&>(report) = std::move(verdict);
    report.failure = std::move(r);
    return true;
  };
  const Recording start{.inputs = report.failure->inputs, .incoming = report.failure->incoming};
  Shrinker(start, options.supports, fails_alike).run();
  // A few tokens show no pattern, and fit any chunk size.
  if (!first.pattern.empty()) report.pattern = first.pattern + " (before shrinking)";
  if (first.chunk == 0) return;
  report.chunk = first.chunk;
  report.explanation = first.explanation;
  report.option = first.option;
}

}  // namespace detail::checker

/// Runs `kernel` on seeded cases of many shapes and kinds, within what it is said to support,
/// until one fails. That one is shrunk, and saved if `options.save_to` names a file.
inline KernelReport check(const Kernel& kernel, const KernelOptions& options = {}) {
  namespace checker = detail::checker;
  if (!kernel) throw Error("kernel", "something to call", "an empty function");
  checker::require_valid(options);
  checker::require_valid(options.check);
  checker::Plan plan(options);
  KernelReport report;
  while (report.cases < options.cases) {
    Recording r{.inputs = plan.next()};
    if (options.backward) r.incoming = checker::draw_incoming(r.inputs, plan.random());
    Report verdict = checker::try_kernel(kernel, options, r);
    ++report.cases;
    if (verdict.ok) continue;
    report = {std::move(verdict), report.cases, plan.describe(r.inputs), r};
    checker::shrink_failure(kernel, options, report);
    if (!options.save_to.empty()) {
      save(options.save_to, *report.failure, options.check);
      report.notes.push_back("the case is saved as " + options.save_to);
    }
    break;
  }
  return report;
}

}  // namespace qdelta
