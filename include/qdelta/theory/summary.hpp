// A trace in a few numbers.
#pragma once

#include <cmath>
#include <limits>
#include <optional>
#include <string>

#include "qdelta/theory/trace.hpp"

namespace qdelta {

/// Over the values that are not NaN. All NaN if there are none.
struct Statistics {
  double min = std::numeric_limits<double>::quiet_NaN();
  double mean = min;
  double max = min;
};

struct TraceSummary {
  Index steps = 0;        ///< tokens times heads
  Index contracting = 0;  ///< those with 0 < βa < 2
  Index over_bound = 0;   ///< those whose error passes a bound and its slack: 0, by the theorem
  Index not_finite = 0;   ///< those that leave a state with NaN or ∞ in it
  Statistics beta_a{}, error_before{}, error_after{}, drift{}, gated_drift{}, closed_bound{},
      running_bound{}, growth{}, state_norm{}, cosine{};
  double query_energy = 0;  ///< the share of Sᵀq in the strongest quarter of its directions
  double key_energy_on_query = 0;  ///< the share of Sᵀk in those same directions

  /// The sufficient condition for a bounded state. A state may well stay small without it.
  [[nodiscard]] bool state_is_bounded() const { return growth.max < 1 && not_finite == 0; }
};

namespace detail {

template <class Visit>
void for_each_value(const View& values, const Visit& visit) {
  if (values.size() == 0) return;
  for_each_offset(values.shape, values.strides, values.strides,
                  [&](Index at, Index) { visit(load<double>(values.data, values.dtype, at)); });
}

inline Statistics statistics(const View& values) {
  Statistics s;
  double sum = 0;
  double count = 0;
  for_each_value(values, [&](double value) {
    if (std::isnan(value)) return;
    s.min = std::fmin(s.min, value);
    s.max = std::fmax(s.max, value);
    sum += value;
    ++count;
  });
  if (count > 0) s.mean = sum / count;
  return s;
}

/// Counts the steps of heads [first, last).
inline void count_steps(const Trace& trace, Index first, Index last, TraceSummary& summary) {
  const Index heads = trace.beta_a.shape()[2];
  for (Index step = 0, steps = trace.beta_a.size(); step < steps; ++step) {
    if (step % heads < first || step % heads >= last) continue;
    const auto at = [&](const Tensor& values) { return values.elements<double>().data()[step]; };
    const double bound = std::fmin(at(trace.running_bound), at(trace.closed_bound));
    ++summary.steps;
    summary.contracting += at(trace.contracts) > 0 ? 1 : 0;
    summary.over_bound += at(trace.error_after) > bound + at(trace.slack) ? 1 : 0;
    summary.not_finite += std::isfinite(at(trace.state_norm)) ? 0 : 1;
  }
}

}  // namespace detail

/// Of one value head, or of all.
inline TraceSummary summarize(const Trace& trace, std::optional<Index> head = {}) {
  const Index heads = trace.beta_a.shape()[2];
  if (head && (*head < 0 || *head >= heads)) {
    QDELTA_FAIL("head", "0 to " + std::to_string(heads - 1), std::to_string(*head));
  }
  const Index first = head.value_or(0);
  const Index last = head ? first + 1 : heads;
  const auto of = [&](const Tensor& values) {
    return detail::statistics(values.view().slice(2, first, last));
  };
  const Index quarter = detail::ceil_div(trace.query_energy.shape()[1], 4);
  const auto strongest = [&](const Tensor& shares) {
    const View part = shares.view().slice(0, first, last).slice(1, 0, quarter);
    return detail::statistics(part).mean * static_cast<double>(quarter);
  };
  TraceSummary summary{.beta_a = of(trace.beta_a),
                       .error_before = of(trace.error_before),
                       .error_after = of(trace.error_after),
                       .drift = of(trace.drift),
                       .gated_drift = of(trace.gated_drift),
                       .closed_bound = of(trace.closed_bound),
                       .running_bound = of(trace.running_bound),
                       .growth = of(trace.growth),
                       .state_norm = of(trace.state_norm),
                       .cosine = of(trace.cosine),
                       .query_energy = strongest(trace.query_energy),
                       .key_energy_on_query = strongest(trace.key_energy_on_query)};
  detail::count_steps(trace, first, last, summary);
  return summary;
}

}  // namespace qdelta
