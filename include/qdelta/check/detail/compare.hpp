// One tensor against what was expected of it, as a whole and row by row.
// A row is one token of one head, or one head's state.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "qdelta/check/detail/arithmetic.hpp"

namespace qdelta::detail::checker {

/// Has the range for the squares of doubles.
using Wide = long double;

enum class RowStatus : std::uint8_t {
  judged,
  may_overflow,  ///< the exact values outgrow the type, so NaN and ∞ are correct too
  undefined,     ///< an input is NaN or ∞
};

struct ErrorBound {
  double noise = 0;  ///< the norm of the error that a correct kernel makes in a row
  RowStatus status = RowStatus::judged;
};

/// An error is too large beyond this many times the noise. Few numbers can be unlucky together,
/// and of many rows one will be.
inline double whole_margin(double count) { return 3 + 8 / std::sqrt(std::fmax(count, 1)); }
inline double row_margin(double width) { return 5 + 8 / std::sqrt(std::fmax(width, 1)); }

struct Row {
  Wide error = 0;  ///< ∞ if a value is not finite
  Wide size = 0;   ///< of what was expected
  Wide noise = 0;
  bool finite = true;  ///< in what the kernel gave
  bool skipped = false;
  bool bad = false;
};

/// How one tensor differs from its expectation.
struct Difference {
  std::vector<Row> rows{};
  Index heads = 1;   ///< rows to a token, or to a sequence's states
  Index tokens = 0;  ///< T, or 0 for states
  Index width = 1;
  Wide error = 0, size = 0, noise = 0;  ///< over all rows
  double tolerance = 0;
  bool ok = true;
  bool diffuse = false;  ///< no row stands out, yet the whole is too far off

  [[nodiscard]] double relative(Wide norm) const {
    const auto ratio = static_cast<double>(norm / (size > 0 ? size : 1));
    return std::isnan(ratio) ? std::numeric_limits<double>::infinity() : ratio;
  }
  [[nodiscard]] bool finite() const {
    return std::ranges::all_of(rows, [](const Row& row) { return row.finite || row.skipped; });
  }
  [[nodiscard]] Index count(bool Row::*flag) const {
    return std::ranges::count_if(rows, [&](const Row& row) { return row.*flag; });
  }
  [[nodiscard]] const Row& row(Index at) const { return rows[static_cast<std::size_t>(at)]; }
};

inline Row measure_row(std::span<const double> got, std::span<const double> want,
                       const ErrorBound& bound, DType stored) {
  Row row;
  double largest = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    row.error += (Wide{got[i]} - want[i]) * (Wide{got[i]} - want[i]);
    row.size += Wide{want[i]} * want[i];
    row.finite = row.finite && std::isfinite(got[i]);
    largest = std::fmax(largest, std::abs(want[i]));
  }
  const bool may_overflow = bound.status == RowStatus::may_overflow || largest > largest_of(stored);
  if (bound.status == RowStatus::undefined || (may_overflow && !row.finite)) {
    return {.finite = row.finite, .skipped = true};
  }
  if (!std::isfinite(row.error)) {
    return {.error = std::numeric_limits<Wide>::infinity(), .finite = row.finite};
  }
  row.error = std::sqrt(row.error);
  row.size = std::sqrt(row.size);
  const Wide storage = std::ldexp(0.75, -bits_of(stored)) * row.size +
                       smallest_of(stored) * std::sqrt(static_cast<Wide>(got.size()));
  row.noise = std::isfinite(bound.noise) ? std::fmax(Wide{bound.noise}, storage) : 1e-6 * row.size;
  return row;
}

/// One row's noise is a single draw, so the maximum of its neighbours in time stands in for it.
inline Wide noise_near(const Difference& diff, Index at) {
  constexpr Index kReach = 8;
  if (diff.tokens == 0) return diff.row(at).noise;
  const Index token = at / diff.heads % diff.tokens;
  Wide maximum = 0;
  for (Index t = max_of(token - kReach, 0); t < min_of(token + kReach + 1, diff.tokens); ++t) {
    maximum = std::max(maximum, diff.row(at + (t - token) * diff.heads).noise);
  }
  return maximum;
}

/// Marks the rows whose error passes `limit(index)`, and says whether there are any.
template <class Limit>
bool mark_rows(Difference& diff, const Limit& limit) {
  Index at = 0;
  for (Row& row : diff.rows) row.bad = row.error > limit(at++);
  return diff.count(&Row::bad) > 0;
}

/// With a tolerance from the user only the whole is judged, and rows merely locate the error.
inline void judge(Difference& diff, std::optional<double> tolerance, double margin_factor = 1) {
  const auto judged = static_cast<double>(std::ssize(diff.rows) - diff.count(&Row::skipped));
  const double margin = margin_factor * whole_margin(judged * static_cast<double>(diff.width));
  const double margin_of_row = margin_factor * row_margin(static_cast<double>(diff.width));
  diff.tolerance = tolerance.value_or(diff.relative(margin * diff.noise));
  const Wide typical = diff.size / std::sqrt(std::fmax(judged, 1));
  const bool outliers = mark_rows(diff, [&](Index at) {
    return std::max(margin_of_row * noise_near(diff, at),
                    tolerance.value_or(0) * std::max(diff.row(at).size, typical));
  });
  diff.ok = std::isfinite(diff.error) && diff.relative(diff.error) <= diff.tolerance &&
            (tolerance || !outliers);
  diff.diffuse = !diff.ok && !outliers;
  if (diff.ok) mark_rows(diff, [](Index) { return std::numeric_limits<Wide>::infinity(); });
  if (diff.diffuse) {
    const Wide mean = diff.error / std::sqrt(judged);
    mark_rows(diff, [&](Index) { return mean / 2; });
  }
}

/// `got` and `want` are f64, and as many as `want`'s shape says. `stored` is the type that `got`
/// came in. `tokens` is T for a [B, T, H, ...] tensor, and 0 for states.
inline Difference measure(const Tensor& got, DType stored, const Tensor& want,
                          const std::vector<ErrorBound>& bounds, Index tokens) {
  Difference diff{.heads = want.shape()[tokens > 0 ? 2 : 1], .tokens = tokens};
  if (bounds.empty()) return diff;
  const std::size_t width = static_cast<std::size_t>(want.size()) / bounds.size();
  diff.width = static_cast<Index>(width);
  const std::span<const double> all_got = got.elements<double>();
  const std::span<const double> all_want = want.elements<double>();
  for (std::size_t i = 0; i < bounds.size(); ++i) {
    const Row row = measure_row(all_got.subspan(i * width, width),
                                all_want.subspan(i * width, width), bounds[i], stored);
    diff.error += row.error * row.error;
    diff.size += row.size * row.size;
    diff.noise += row.noise * row.noise;
    diff.rows.push_back(row);
  }
  for (Wide* sum : {&diff.error, &diff.size, &diff.noise}) *sum = std::sqrt(*sum);
  return diff;
}

/// Where the rows of a tensor lie.
inline std::vector<Location> locations(const Difference& diff, const Problem& problem) {
  std::vector<Location> all;
  for (Index n = 0; n < problem.shape.sequences && !diff.rows.empty(); ++n) {
    const Sequence sequence = problem.sequence(n);
    for (Index t = 0; t < (diff.tokens > 0 ? sequence.length() : 1); ++t) {
      for (Index head = 0; head < diff.heads; ++head) {
        all.push_back(diff.tokens > 0 ? Location{n, t, head, sequence.begin + t}
                                      : Location{.sequence = n, .head = head});
      }
    }
  }
  return all;
}

/// A value that is not finite comes first, wherever it is.
inline std::optional<Location> first_bad(const Difference& diff, const Problem& problem) {
  const bool finite = diff.finite();
  const auto found = std::ranges::find_if(
      diff.rows, [&](const Row& row) { return row.bad && (finite || !row.finite); });
  if (found == diff.rows.end()) return {};
  return locations(diff, problem)[static_cast<std::size_t>(found - diff.rows.begin())];
}

inline Comparison summary_of(const char* name, const Difference& diff, const Problem& problem) {
  return {name, diff.ok, diff.relative(diff.error), diff.tolerance, first_bad(diff, problem)};
}

}  // namespace qdelta::detail::checker
