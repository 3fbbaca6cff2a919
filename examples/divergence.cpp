// Every write is perfect, and still the state grows without bound. Enough decay stops that.
#include <array>
#include <cmath>
#include <qdelta/theory.hpp>
#include <vector>

#include "lesson.hpp"

namespace qd = qdelta;

constexpr qd::Index kTokens = 400;

/// Two tokens take turns, both with β = v = 1, λ = ¾ and q at a right angle to k.
qd::Trace trace_with_decay(double alpha) {
  std::vector<double> k, q;
  for (qd::Index t = 0; t < kTokens; t += 2) {
    k.insert(k.end(), {1, 0, 0.8, 0.6});
    q.insert(q.end(), {0, 1, 0.6, -0.8});
  }
  const std::vector<double> ones(kTokens, 1);
  const std::vector<double> g(kTokens, std::log(alpha));
  const std::vector<double> lambda(kTokens, 0.75);
  return qd::trace({.q = qd::view(q, {1, kTokens, 1, 2}),
                    .k = qd::view(k, {1, kTokens, 1, 2}),
                    .v = qd::view(ones, {1, kTokens, 1, 1}),
                    .log_decay = qd::view(g, {1, kTokens, 1}),
                    .beta = qd::view(ones, {1, kTokens, 1}),
                    .lambda = qd::view(lambda, {1, kTokens, 1})});
}

int main() {
  const std::array traces{trace_with_decay(1), trace_with_decay(0.81), trace_with_decay(0.79)};
  std::puts("# The norm of the state\ntoken    alpha=1 alpha=0.81 alpha=0.79");
  for (int t = 0; t < kTokens; t += t < 40 ? 4 : 20) {
    std::printf("%5d", t);
    for (const qd::Trace& trace : traces) std::printf(" %10.4g", trace.state_norm.view().get(0, t));
    std::puts("");
  }
  const qd::TraceSummary undecayed = qd::summarize(traces[0]);
  lesson::claim(undecayed.contracting == kTokens && undecayed.over_bound == 0,
                "the lemma and the theorem hold at every token");
  lesson::claim(undecayed.state_norm.max > 1e37, "yet the state grows by 1.25 a token");
  lesson::claim(!qd::summarize(traces[1]).state_is_bounded(), "0.81 * 1.25 is still over 1");
  lesson::claim(qd::summarize(traces[2]).state_is_bounded(), "0.79 * 1.25 is under 1: bounded");
}
