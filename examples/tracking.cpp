// A state follows a value that moves, and its error stays under the bounds of Theorem 3.2.
#include <cmath>
#include <qdelta/theory.hpp>
#include <vector>

#include "lesson.hpp"

namespace qd = qdelta;

int main() {
  constexpr qd::Index kTokens = 60;
  // One key and query throughout. The value rests, climbs, rests again, and then swings.
  std::vector<double> k, q, v;
  for (int t = 0; t < kTokens; ++t) {
    k.insert(k.end(), {1, 0});
    q.insert(q.end(), {0.6, 0.8});
    const double climb = 0.2 * std::fmin(std::fmax(t - 11, 0), 14);
    v.push_back(1 + climb + (t > 37 ? 0.2 * std::sin(t - 37) : 0));
  }
  const std::vector<double> beta(kTokens, 0.25);
  const std::vector<double> lambda(kTokens, 0.5);

  const qd::Trace trace = qd::trace({.q = qd::view(q, {1, kTokens, 1, 2}),
                                     .k = qd::view(k, {1, kTokens, 1, 2}),
                                     .v = qd::view(v, {1, kTokens, 1, 1}),
                                     .beta = qd::view(beta, {1, kTokens, 1}),
                                     .lambda = qd::view(lambda, {1, kTokens, 1})});

  const auto at = [](const qd::Tensor& values, int t) { return values.view().get(0, t, 0); };
  std::puts("token   value   drift   error running_bound closed_bound");
  for (int t = 0; t < kTokens; ++t) {
    std::printf("%5d %7.4f %7.4f %7.4f %13.4f %12.4f\n", t, v[static_cast<std::size_t>(t)],
                at(trace.drift, t), at(trace.error_after, t), at(trace.running_bound, t),
                at(trace.closed_bound, t));
  }
  const qd::TraceSummary summary = qd::summarize(trace);
  lesson::claim(summary.contracting == kTokens, "every write shrinks its error");
  lesson::claim(summary.over_bound == 0, "the error never passes a bound");
  lesson::claim(at(trace.error_after, 25) > 0.99 * at(trace.closed_bound, 25),
                "the steady climb takes it to within 1% of the closed one");
}
