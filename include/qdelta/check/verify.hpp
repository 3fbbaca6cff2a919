// Holds the token loop and the chunked method against the reference, on the user's own inputs.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "qdelta/check/distance.hpp"
#include "qdelta/check/judge.hpp"
#include "qdelta/core/explain.hpp"

namespace qdelta {

struct Verification {
  Report recurrent{};      ///< the token loop, against the reference
  Report chunked{};        ///< the chunked method, against the reference
  double out_apart = 0;    ///< the relative distance of the chunked output from the token loop's
  double state_apart = 0;  ///< likewise for the final state

  [[nodiscard]] Verdict verdict() const {
    return recurrent.ok || chunked.verdict() == Verdict::disagrees ? chunked.verdict()
                                                                   : recurrent.verdict();
  }
  explicit operator bool() const { return verdict() == Verdict::agrees; }
};

inline std::string to_string(const Verification& v) {
  const Verdict verdict = v.verdict();
  constexpr const char* kHeadings[] = {"agrees", "DISAGREES", "CANNOT TELL"};
  return kHeadings[static_cast<int>(verdict)] +
         ("\nrecurrent against the reference: " + to_string(v.recurrent)) +
         "chunked against the reference: " + to_string(v.chunked) + "chunked against recurrent\n" +
         detail::labelled("o", detail::printed("error %.1e", v.out_apart)) +
         detail::labelled("final_state", detail::printed("error %.1e", v.state_apart));
}

namespace detail::checker {

inline void require_verifiable(const CheckOptions& options) {
  require_valid(options);
  if (options.transposed_gram)
    throw Error("variant", "none, as that has no token loop", "transposed-gram");
}

/// An executor that runs its token loop when it is asked for chunks has verified nothing of them.
inline void require_chunks(Verification& v, const KernelChoice& choice) {
  if (choice.method != Method::recurrent) return;
  set_cannot_tell(v.chunked,
                  std::string("the chunked method did not run: ") +
                      (*choice.obstacle != '\0' ? choice.obstacle : choice.reason),
                  "verify in a type, or on a device, that has a chunked kernel");
}

/// A template for the same reason as `judge_recording`.
template <class = void>
Verification judge_methods(Case c, Results recurrent, Results chunked,
                           const CheckOptions& options) {
  require_verifiable(options);
  for (const Results* results : {&recurrent, &chunked}) {
    if (results->out && results->final_state) continue;
    throw Error(results->out ? "final_state" : "o", "one from each method", "none");
  }
  Recording r{std::move(c), std::move(recurrent), std::move(chunked)};
  if (auto shorter = without_trailing_tokens(r)) r = std::move(*shorter);
  Results second = std::exchange(r.incoming, {});  // it rode along, to be cut in the same way

  Verification v{.out_apart = relative_error(second.out, r.results.out),
                 .state_apart = relative_error(second.final_state, r.results.final_state)};
  std::optional<Expectation> expected;
  for (Report* report : {&v.recurrent, &v.chunked}) {
    const Observed observed(r, options);
    if (!expected) expected = observed.expect(base_of(observed));
    *report = Judge(observed, *expected).run();
    std::swap(r.results, second);
  }
  return v;
}

#ifdef QDELTA_COMPILED_CHECKER
extern template Verification judge_methods(Case, Results, Results, const CheckOptions&);
#endif

}  // namespace detail::checker

/// For results that were computed elsewhere, as by an executor that takes device memory.
inline Verification verify(Case c, Results recurrent, Results chunked,
                           const CheckOptions& options = {}) {
  return detail::checker::judge_methods(std::move(c), std::move(recurrent), std::move(chunked),
                                        options);
}

/// Runs both methods on an executor that takes host memory, such as `Cpu`. Outputs have the type of
/// v, and `options.chunk` is the size of the chunks, or 0 to let the executor pick.
template <Executor Where>
Verification verify(Where&& executor, const Case& c, const CheckOptions& options = {}) {
  detail::checker::require_verifiable(options);
  const bool wide =
      detail::validate_inputs(c.inputs(), c.states()).options.precision == Precision::f64;
  KernelChoice choice;
  const auto by = [&](Method method) {
    Results results = c.blank_results(c.v.dtype(), wide ? DType::f64 : DType::f32);
    const Options how{method, options.chunk};
    if constexpr (requires(detail::Problem problem) { executor.explain(problem); }) {
      choice = explain(executor, c.inputs(), c.states(results.final_state), results.out, how);
    }
    forward(executor, c.inputs(), c.states(results.final_state), results.out, how);
    return results;
  };
  Results recurrent = by(Method::recurrent);
  Results chunked = by(Method::chunked);
  Verification v = verify(c, std::move(recurrent), std::move(chunked), options);
  detail::checker::require_chunks(v, choice);
  return v;
}

}  // namespace qdelta
