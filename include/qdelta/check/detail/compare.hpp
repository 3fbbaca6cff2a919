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
inline constexpr Wide kInfinite = std::numeric_limits<Wide>::infinity();

enum class RowStatus : std::uint8_t {
  judged,
  may_be_non_finite,  ///< the exact values outgrow the type, or an earlier input is NaN or ∞
  undefined,          ///< the exact values are NaN or ∞
};

struct ErrorBound {
  double noise = 0;  ///< the norm of the error that a correct kernel makes in a row
  RowStatus status = RowStatus::judged;
  double terms = 0;       ///< the size of what is summed into the row, if that is known
  double negligible = 0;  ///< an error this small never makes the verdict "cannot tell"
};

/// An error is too large beyond this many times the noise. Few numbers can be unlucky together,
/// and of many rows one will be.
inline double whole_margin(double count) { return 3 + 8 / std::sqrt(std::fmax(count, 1)); }
inline double row_margin(double width) { return 5 + 8 / std::sqrt(std::fmax(width, 1)); }

struct Row {
  Wide error = 0;  ///< ∞ if a value is not finite
  Wide size = 0;   ///< of what was expected
  Wide noise = 0;
  Wide terms = 0;
  Wide negligible = 0;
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
  bool resolved = true;  ///< the error is small, and not merely within a wide tolerance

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
  const bool may_be_non_finite =
      bound.status == RowStatus::may_be_non_finite || largest > largest_of(stored);
  if (bound.status == RowStatus::undefined || (may_be_non_finite && !row.finite)) {
    return {.finite = row.finite, .skipped = true};
  }
  if (!std::isfinite(row.size)) return {.error = kInfinite, .finite = row.finite};
  if (!std::isfinite(row.error)) row.error = kInfinite;
  row.error = std::sqrt(row.error);
  row.size = std::sqrt(row.size);
  const Wide underflow = smallest_of(stored) * std::sqrt(static_cast<Wide>(got.size()));
  const Wide storage = std::ldexp(0.75, -bits_of(stored)) * row.size + underflow;
  row.noise = std::fmax(Wide{bound.noise}, storage);
  row.terms =
      bound.terms > 0 ? std::fmax(Wide{bound.terms}, std::ldexp(underflow, bits_of(stored))) : 0;
  row.negligible = std::fmax(Wide{bound.negligible}, underflow);
  return row;
}

/// Calls `visit(row)` for a row, and for those of its head a few tokens before and after it.
template <class Visit>
void for_each_neighbour(const Difference& diff, Index at, Index before, Index after,
                        const Visit& visit) {
  if (diff.tokens == 0) return visit(diff.row(at));
  const Index token = at / diff.heads % diff.tokens;
  for (Index t = max_of(token - before, 0); t < min_of(token + after + 1, diff.tokens); ++t) {
    visit(diff.row(at + (t - token) * diff.heads));
  }
}

/// One row's noise is a single draw, so the maximum over its neighbours stands in for it. A larger
/// neighbour counts in proportion, and few later outputs count, or a growing state would hide the
/// rows before it.
inline Wide noise_near(const Difference& diff, Index at) {
  const Wide own = diff.row(at).terms;
  Wide maximum = 0;
  for_each_neighbour(diff, at, 8, own > 0 ? 2 : 8, [&](const Row& row) {
    maximum = (std::max)(maximum, row.terms > own ? row.noise * (own / row.terms) : row.noise);
  });
  return maximum;
}

/// The size that a row has, or would have if its terms did not happen to cancel.
inline Wide size_near(const Difference& diff, Index at) {
  std::vector<Wide> sizes;
  for_each_neighbour(diff, at, 4, 4, [&](const Row& row) { sizes.push_back(row.size); });
  std::ranges::sort(sizes);
  return (std::max)(diff.row(at).size, sizes[sizes.size() / 2]);
}

/// The relative error up to which a tensor may agree, however wide its tolerance is.
constexpr double resolution_of(DType type) {
  constexpr double kResolutions[] = {1e-6, 1e-3, 3e-3, 1.6e-2};
  return kResolutions[static_cast<int>(type)];
}
inline constexpr double kRowResolution = 0.25;

/// An exact zero has no relative error. It is held to the size of its terms, where that is known.
inline bool is_resolved(const Difference& diff, double resolution) {
  if (diff.size > 0 && !(diff.error <= resolution * diff.size)) return false;
  for (Index at = 0; at < std::ssize(diff.rows); ++at) {
    const Row& row = diff.row(at);
    if (row.error <= (std::max)(row.negligible, kRowResolution * row.size)) continue;
    const Wide nearby = size_near(diff, at);
    const Wide size = nearby > 0 ? nearby : row.terms;
    if (size > 0 && row.error > kRowResolution * size) return false;
  }
  return true;
}

/// Marks the rows whose error passes `limit(index)`, and says whether there are any.
template <class Limit>
bool mark_rows(Difference& diff, const Limit& limit) {
  Index at = 0;
  for (Row& row : diff.rows) row.bad = row.error > limit(at++);
  return diff.count(&Row::bad) > 0;
}

/// With a tolerance from the user only the whole is judged, and rows merely locate the error.
inline void judge(Difference& diff, double resolution, std::optional<double> tolerance,
                  double margin_factor = 1) {
  const auto judged = static_cast<double>(std::ssize(diff.rows) - diff.count(&Row::skipped));
  const double margin = margin_factor * whole_margin(judged * static_cast<double>(diff.width));
  const double margin_of_row = margin_factor * row_margin(static_cast<double>(diff.width));
  diff.tolerance = tolerance.value_or(diff.relative(margin * diff.noise));
  const Wide typical = diff.size / std::sqrt(std::fmax(judged, 1));
  const bool outliers = mark_rows(diff, [&](Index at) {
    const Wide own = margin_of_row * diff.row(at).noise;  // spares the search, for most rows
    return (std::max)(diff.row(at).error <= own ? own : margin_of_row * noise_near(diff, at),
                      tolerance.value_or(0) * (std::max)(diff.row(at).size, typical));
  });
  diff.ok = std::isfinite(diff.error) && diff.relative(diff.error) <= diff.tolerance &&
            (tolerance || !outliers);
  diff.resolved =
      diff.ok && (tolerance || is_resolved(diff, std::fmax(margin_factor, 1) * resolution));
  diff.diffuse = !diff.ok && !outliers;
  if (diff.ok) mark_rows(diff, [](Index) { return kInfinite; });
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

/// The c that brings c · `from` closest to `to`. NaN if there is none.
inline double best_factor(std::span<const double> from, std::span<const double> to) {
  Wide along = 0;
  Wide squares = 0;
  for (std::size_t i = 0; i < from.size(); ++i) {
    if (!std::isfinite(from[i]) || !std::isfinite(to[i])) continue;
    along += Wide{from[i]} * to[i];
    squares += Wide{from[i]} * from[i];
  }
  return static_cast<double>(along / squares);
}

/// Where the rows of a tensor lie.
inline std::vector<Location> locations(const Difference& diff, const Problem& problem) {
  std::vector<Location> all;
  if (diff.tokens == 0) {
    for (Index at = 0; at < std::ssize(diff.rows); ++at) {
      all.push_back({.sequence = at / diff.heads, .head = at % diff.heads});
    }
    return all;
  }
  for (Index n = 0; n < problem.shape.sequences; ++n) {
    const Sequence sequence = problem.sequence(n);
    for (Index t = 0; t < sequence.length(); ++t) {
      for (Index head = 0; head < diff.heads; ++head)
        all.push_back({n, t, head, sequence.begin + t});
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
  return {name,
          diff.ok,
          diff.relative(diff.error),
          diff.tolerance,
          first_bad(diff, problem),
          !diff.ok || (diff.resolved && diff.count(&Row::skipped) == 0)};
}

}  // namespace qdelta::detail::checker
