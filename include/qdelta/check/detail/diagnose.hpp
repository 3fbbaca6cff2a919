// Finds the candidate that explains a difference, if one does.
#pragma once

#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "qdelta/check/detail/candidates.hpp"
#include "qdelta/check/detail/observed.hpp"
#include "qdelta/check/distance.hpp"

namespace qdelta::detail::checker {

/// Some factor fits any single number.
inline constexpr Index kFewestToFit = 4;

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

/// The error over the rows that `before` marks as bad, but for those that are not finite.
inline Wide error_in_bad_rows(const Difference& diff, const Difference& before) {
  Wide squares = 0;
  for (std::size_t i = 0; i < diff.rows.size(); ++i) {
    const Row& row = before.rows[i];
    if (row.bad && row.finite) squares += diff.rows[i].error * diff.rows[i].error;
  }
  return std::sqrt(squares);
}

/// What is asked of a candidate, besides leaving no more error anywhere than rounding does.
struct FitCriteria {
  double share_left = 0.5;  ///< of the error in the bad rows
  bool rounding = true;     ///< whether it may be something that correct rounding resembles
};

class CandidateSearch {
 public:
  /// `diffs` are from `base`, which expects `expected`, and have bad rows.
  CandidateSearch(const Observed& observed, const Hypothesis& base, const Results& expected,
                  const Differences& diffs, const CheckOptions& options, FitCriteria criteria)
      : observed_(observed),
        base_(base),
        expected_(expected),
        diffs_(diffs),
        options_(options),
        criteria_(criteria) {}

  [[nodiscard]] std::optional<Candidate> best() const {
    const std::optional<Location> at = first_finite_bad_row();
    if (!at) return {};
    std::optional<Candidate> best;
    double least = std::numeric_limits<double>::infinity();
    for (Candidate& c : Candidates(observed_.recording.inputs, base_, options_.chunk).all) {
      if (!admissible(c) || (c.rounds_to > 0 && best && best->rounds_to == 0)) continue;
      const bool passed_screen = c.hypothesis.leaks || screen(c, *at);
      if (!passed_screen && !state_has_its_precision(c)) continue;
      // A later candidate has to do clearly better, or chance would decide.
      if (const std::optional<double> misfit = evaluate(c, passed_screen);
          misfit && (!best || *misfit < 0.8 * least)) {
        least = *misfit;
        best = std::move(c);
      }
    }
    return best;
  }

 private:
  static constexpr double kMarginFactor = 1.5;
  static constexpr double kScreen = 0.7;  ///< the share of the error that may pass a first test

  /// Normalising a vector that is nearly unit, and rounding it, is much like leaving it alone.
  [[nodiscard]] bool admissible(const Candidate& c) const {
    if (c.fits_scale && observed_.got.out.size() < kFewestToFit) return false;
    if (c.rounds_to > 0) return criteria_.rounding && diffs_.finite();
    return criteria_.rounding || c.hypothesis.problem.l2norm == base_.problem.l2norm;
  }

  [[nodiscard]] std::optional<Location> first_finite_bad_row() const {
    for (const Difference* diff : {&diffs_.out, &diffs_.state}) {
      const auto found =
          std::ranges::find_if(diff->rows, [](const Row& row) { return row.bad && row.finite; });
      if (found == diff->rows.end()) continue;
      return locations(*diff, base_.problem)[static_cast<std::size_t>(found - diff->rows.begin())];
    }
    return {};
  }

  /// Cheap first tests on the head at fault: a few tokens, some more, and then as many as it takes
  /// to tell chunk sizes apart. Two runs that round the state drift apart, so those stop sooner.
  [[nodiscard]] bool screen(const Candidate& c, const Location& at) const {
    const Hypothesis& h = c.hypothesis;
    const bool in_state = at.token < 0;
    const HeadSlice slice{h.problem.sequence(at.sequence),
                          in_state ? h.problem.output_head(at.head) : at.head};
    const Index reach =
        !c.causal ? slice.sequence.length() : at.token + (c.rounds_to > 0 ? 16 : 272);
    for (const Index count : {4, 20, 68}) {
      if (!observed_.got.out || !c.causal || count >= min_of(reach, slice.sequence.length())) break;
      const Fit fit = fit_of_first(count, c, slice);
      if (!(fit.left <= kScreen * fit.bad + 2 * fit.good + 4 * fit.noise)) return false;
    }
    if (!in_state) {
      const Fit fit = fit_of_first(reach, c, slice);
      return std::isfinite(fit.left_in_bad) && fit.left_in_bad <= kScreen * fit.bad;
    }
    Mat state = h.initial(slice);
    (void)h.run(h.inputs(slice), state);
    const Mat got = to_matrix(h.final(observed_.got.final_state.view(), slice));
    const Row& row = diffs_.state.row(at.sequence * diffs_.state.heads + at.head);
    return Mat(got - state).norm() <= kScreen * row.error;
  }

  /// Norms over some rows of the output.
  struct Fit {
    Wide bad = 0, good = 0, noise = 0;  ///< the recurrence's error in bad and good rows
    Wide left = 0, left_in_bad = 0;     ///< the candidate's
  };

  [[nodiscard]] Fit fit_of_first(Index tokens, const Candidate& c, HeadSlice slice) const {
    slice.sequence.end = min_of(slice.sequence.end, slice.sequence.begin + tokens);
    Mat state = c.hypothesis.initial(slice);
    const Mat out = c.hypothesis.run(c.hypothesis.inputs(slice), state);
    const Mat got =
        to_matrix(head_rows(observed_.got.out.view(), slice.sequence, slice.output_head));
    const auto count = static_cast<std::size_t>(out.size());
    const double factor = c.fits_scale ? best_factor({out.data(), count}, {got.data(), count}) : 1;
    const Mat apart = got - (std::isfinite(factor) ? factor : 1) * out;
    const Index first = slice.sequence.row * diffs_.out.tokens + slice.sequence.begin;
    const auto add = [](Wide& norm, Wide more) { norm = std::hypot(norm, more); };
    Fit fit;
    for (Index t = 0; t < out.rows(); ++t) {
      const Row& row = diffs_.out.row((first + t) * diffs_.out.heads + slice.output_head);
      if (!row.finite || row.skipped) continue;
      const double left = apart.row(t).norm();
      add(row.bad ? fit.bad : fit.good, row.error);
      add(fit.noise, row.noise);
      add(fit.left, left);
      if (row.bad) add(fit.left_in_bad, left);
    }
    return fit;
  }

  /// A state that was kept in 16 bits still has no more than that at the end.
  [[nodiscard]] bool state_has_its_precision(const Candidate& c) const {
    return c.rounds_to > 0 && c.rounds_to <= bits_of(DType::f16) && !diffs_.state.ok &&
           fits_bits(observed_.got.final_state, c.rounds_to) &&
           !fits_bits(observed_.got.final_state, c.rounds_to - 1);
  }

  /// Sets the scale that fits best, or a customary one that is as good. False if there is none.
  [[nodiscard]] bool fit_scale(Candidate& c) const {
    Problem& problem = c.hypothesis.problem;
    problem.scale = 1;
    const Tensor unscaled = observed_.expect(c.hypothesis).results.out;
    problem.scale = best_factor(unscaled.elements<double>(), observed_.got.out.elements<double>());
    const auto key_dim = static_cast<double>(problem.shape.key_dim);
    const auto value_dim = static_cast<double>(problem.shape.value_dim);
    for (const double usual :
         {1.0, 1 / std::sqrt(key_dim), 1 / key_dim, 1 / std::sqrt(value_dim)}) {
      if (std::abs(problem.scale / usual - 1) < observed_.arithmetic.floor) problem.scale = usual;
    }
    const char* format = observed_.arithmetic.type == DType::f64 ? "%.16g" : "%.7g";
    append_clause(c.option, "scale=" + printed(format, problem.scale), " ");
    return std::isnormal(problem.scale);
  }

  /// How badly a candidate fits, or nothing if it does not explain the difference.
  [[nodiscard]] std::optional<double> evaluate(Candidate& c, bool passed_screen) const {
    if (c.fits_scale && !fit_scale(c)) return {};
    const Expectation e = observed_.expect(c.hypothesis);
    const Differences left = observed_.against(e, {}, kMarginFactor);
    const Wide misfit =
        std::hypot(left.out.relative(left.out.error), left.state.relative(left.state.error));
    const bool fits =
        c.rounds_to > 0
            ? as_large(diffs_.out, left.out, e.results.out, expected_.out, passed_screen) &&
                  as_large(diffs_.state, left.state, e.results.final_state, expected_.final_state,
                           passed_screen)
            : explains(diffs_.out, left.out) && explains(diffs_.state, left.state);
    if (!fits) return {};
    return static_cast<double>(misfit);
  }

  [[nodiscard]] bool explains(const Difference& before, const Difference& after) const {
    const bool tolerated = options_.tolerance && after.relative(after.error) <= *options_.tolerance;
    return (after.ok || tolerated) && after.count(&Row::skipped) <= skipped_or_non_finite(before) &&
           error_in_bad_rows(after, before) <=
               criteria_.share_left * error_in_bad_rows(before, before);
  }

  /// A candidate may not skip, for its own NaN, a row that is finite.
  static Index skipped_or_non_finite(const Difference& diff) {
    return std::ranges::count_if(diff.rows,
                                 [](const Row& row) { return row.skipped || !row.finite; });
  }

  /// Whether the kernel strays from the recurrence about as far as a rounding candidate does.
  static bool as_large(const Difference& before, const Difference& after, const Tensor& candidate,
                       const Tensor& exact, bool passed_screen) {
    if (before.ok) return after.ok;
    const double ratio = before.relative(before.error) / relative_error(candidate, exact);
    const double latitude = passed_screen ? 2.5 : 1.5;
    return ratio < latitude && ratio > 1 / latitude;
  }

  const Observed& observed_;
  const Hypothesis& base_;
  const Results& expected_;
  const Differences& diffs_;
  const CheckOptions& options_;
  FitCriteria criteria_;
};

}  // namespace qdelta::detail::checker
