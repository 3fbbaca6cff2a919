// Finds the candidate, or the pair of them, that explains a difference. All are ranked on a sample
// of the case, and the best few are then held against the whole of it.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "qdelta/check/detail/candidates.hpp"
#include "qdelta/check/detail/sample.hpp"
#include "qdelta/check/distance.hpp"

namespace qdelta::detail::checker {

/// Some factor fits any single number.
inline constexpr Index kFewestToFit = 4;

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
  bool rounding = true;     ///< false if rounding could have made the error: it then takes a single
                            ///< mistake that does not resemble rounding, at a usual chunk size
};

class CandidateSearch {
 public:
  /// `diffs` are from `base`, which expects `expected`, and have bad rows.
  CandidateSearch(const Observed& observed, const Hypothesis& base, const Results& expected,
                  const Differences& diffs, FitCriteria criteria)
      : observed_(observed),
        base_(base),
        expected_(expected),
        diffs_(diffs),
        criteria_(criteria),
        candidates_(observed.recording.inputs, base.problem),
        sample_(observed, base, diffs, Sample::kFewColumns) {}

  [[nodiscard]] std::optional<Candidate> best() {
    if (sample_.empty()) return {};
    base_misfit_ = sample_.misfit(base_, false).value_or(Misfit{});
    std::optional<Candidate> found = best_single();
    if (!criteria_.rounding) return found;
    if (!found && diffs_.finite()) found = best_drift();
    if (!found && diffs_.finite()) found = best_gate_sum();
    return found ? found : best_pair();
  }

 private:
  static constexpr double kMarginFactor = 1.5;
  static constexpr double kTie = 1;  ///< a difference in misfit that chance can make

  struct Ranked {
    Candidate candidate;
    Misfit misfit;
    bool evaluated = false;
  };

  /// The user's size and the usual ones, or the rest. All from the longest sequence's up are one.
  [[nodiscard]] std::vector<Index> sizes(bool usual) const {
    const Index longest = longest_sequence(base_.problem);
    std::vector<Index> all{
        observed_.options.chunk, 64, 32, 16, 128, 8, 256, 4, 48, 24, 96, 12, 2, 1};
    bool whole = false;
    for (Index& size : all) {
      if (size >= longest && std::exchange(whole, true)) size = 0;
    }
    all.erase(usual ? all.begin() + 4 : all.begin(), usual ? all.end() : all.begin() + 4);
    std::erase(all, 0);
    return all;
  }

  std::vector<Candidate> of_size(Index size, bool with_last_chunks) {
    // A chunk of one token is a step of decoding that takes its output from the entering state.
    const bool all_faults = size == observed_.options.chunk || size == 1 ||
                            (size >= 8 && size <= 128 && (size & (size - 1)) == 0);
    std::vector<Candidate> list = candidates_.of_chunks(size, all_faults);
    // Each more size is another chance for a last chunk of a few tokens to fit by accident.
    const bool usual = size >= 16 || size == observed_.options.chunk;
    if (!all_faults || !usual || !with_last_chunks) return list;
    for (Candidate& c : candidates_.of_last_chunks(size)) list.push_back(std::move(c));
    return list;
  }

  /// Keeps a candidate if it fits the sample better than `rival` does.
  void rank(Candidate c, const Misfit& rival, std::vector<Ranked>& ranking) const {
    if (c.fits_scale && observed_.got.out.size() < kFewestToFit) return;
    if ((c.at_the_end && !sample_.reaches_the_end()) || (c.rounds && !criteria_.rounding)) return;
    std::optional<Misfit> misfit = sample_.misfit(c.applied_to(base_), c.fits_scale, &rival);
    if (!misfit || !(misfit->back() < rival.back() - kTie)) return;
    ranking.push_back({std::move(c), std::move(*misfit)});
  }

  /// In 16 bits a near miss can pass for a fit, so the usual sizes are all ranked before a choice.
  std::optional<Candidate> best_single() {
    const bool coarse = size_of(observed_.arithmetic.type) == 2;
    for (Candidate& c : candidates_.of_tokens()) rank(std::move(c), base_misfit_, singles_);
    for (const bool usual : {true, false}) {
      for (const Index size : sizes(usual)) {
        if (auto found = coarse ? std::nullopt : choose(singles_, criteria_.share_left))
          return found;
        for (Candidate& c : of_size(size, sample_.fits_last_chunk(size))) {
          rank(std::move(c), base_misfit_, singles_);
        }
      }
      if (auto found = choose(singles_, criteria_.share_left)) return found;
      if (!criteria_.rounding) break;
    }
    return {};
  }

  /// Each of the few mistakes that help most is tried with every other.
  std::optional<Candidate> best_pair() {
    constexpr std::size_t kFirsts = 5;
    constexpr double kShareLeft = 0.2;  // two mistakes have more ways to fit by chance
    std::ranges::stable_sort(singles_, {}, [](const Ranked& r) { return r.misfit.back(); });
    std::set<std::string> tried;
    std::vector<Ranked> pairs;
    for (const Ranked& first : singles_) {
      const Candidate& one = first.candidate;
      if (one.rounds && one.name != kMissingL2norm.name) continue;
      if (!tried.insert(one.explanation).second) continue;
      const auto add_partners = [&](const std::vector<Candidate>& partners) {
        for (const Candidate& other : partners) {
          if (!other.rounds) rank(paired(one, other), first.misfit, pairs);
        }
      };
      add_partners(candidates_.of_tokens());
      for (const Index size : one.chunk > 0 ? std::vector<Index>{one.chunk} : sizes(true)) {
        add_partners(of_size(size, one.at_the_end));
      }
      if (auto found = choose(pairs, kShareLeft)) return found;
      if (tried.size() == kFirsts) break;
    }
    return {};
  }

  /// Holds those that rank first against the whole case. One that is listed later has to do
  /// clearly better than an earlier one, or chance would decide.
  [[nodiscard]] std::optional<Candidate> choose(std::vector<Ranked>& ranking,
                                                double share_left) const {
    constexpr int kMostEvaluated = 6;
    double least = std::numeric_limits<double>::infinity();
    for (const Ranked& r : ranking) least = std::fmin(least, r.misfit.back());
    std::optional<Candidate> best;
    double best_error = 0;
    int count = 0;
    for (Ranked& r : ranking) {
      if (r.misfit.back() > 1.03 * least + kTie || std::exchange(r.evaluated, true)) continue;
      Candidate c = r.candidate;
      const std::optional<double> error = error_left(c, share_left);
      if (error && (!best || *error < 0.8 * best_error)) {
        best_error = *error;
        best = std::move(c);
      }
      if (++count == kMostEvaluated) break;
    }
    return best;
  }

  /// Sets the scale that fits best, or a customary one that is as good. False if there is none.
  [[nodiscard]] bool fit_scale(Candidate& c, Hypothesis& h) const {
    Problem& problem = h.problem;
    const Tensor unscaled = observed_.expect(h).results.out;
    problem.scale *= best_factor(unscaled.elements<double>(), observed_.got.out.elements<double>());
    const auto key_dim = static_cast<double>(problem.shape.key_dim);
    const auto value_dim = static_cast<double>(problem.shape.value_dim);
    for (const double usual :
         {1.0, 1 / std::sqrt(key_dim), 1 / key_dim, 1 / std::sqrt(value_dim)}) {
      if (std::abs(problem.scale / usual - 1) < observed_.arithmetic.floor) problem.scale = usual;
    }
    const char* format = observed_.arithmetic.type == DType::f64 ? "%.16g" : "%.7g";
    const bool alone = c.name.find('+') == std::string::npos;
    if (alone) append_clause(c.option, "scale=" + printed(format, problem.scale), " ");
    return std::isnormal(problem.scale);
  }

  /// The relative error that a candidate leaves, or nothing if it does not explain the difference.
  [[nodiscard]] std::optional<double> error_left(Candidate& c, double share_left) const {
    Hypothesis h = c.applied_to(base_);
    if (c.fits_scale && !fit_scale(c, h)) return {};
    const Differences left = observed_.against(observed_.expect(h), {}, kMarginFactor);
    if (!explains(diffs_.out, left.out, share_left) ||
        !explains(diffs_.state, left.state, share_left)) {
      return {};
    }
    return std::hypot(left.out.relative(left.out.error), left.state.relative(left.state.error));
  }

  /// What is left has to be small, and about what rounding makes: a tolerance has room to spare.
  [[nodiscard]] bool explains(const Difference& before, const Difference& after,
                              double share_left) const {
    const Wide share = error_in_bad_rows(after, before) / error_in_bad_rows(before, before);
    const double error = after.relative(after.error);
    const bool tolerated = error <= observed_.options.tolerance.value_or(0);
    const bool rounding = after.resolved && after.error <= before.error &&
                          (error <= 0.4 * after.tolerance || share <= 0.1);
    return (tolerated || (before.ok ? after.ok : rounding)) && !(share > share_left) &&
           after.count(&Row::skipped) <= skipped_or_non_finite(before);
  }

  /// A candidate may not skip, for its own NaN, a row that is finite.
  static Index skipped_or_non_finite(const Difference& diff) {
    return std::ranges::count_if(diff.rows,
                                 [](const Row& row) { return row.skipped || !row.finite; });
  }

  /// Two runs that round the state drift apart. So such a candidate has to fit the first bad
  /// tokens or the bits of the final state, and then only the size of the error.
  std::optional<Candidate> best_drift() {
    constexpr double kClearLead = 12;
    std::optional<Candidate> best;
    double most = -1;
    for (Candidate& c : candidates_.of_drift()) {
      const Hypothesis h = c.applied_to(base_);
      const Misfit misfit = sample_.misfit(h, false).value_or(base_misfit_);
      double lead = 0;
      for (std::size_t t = 0; t < misfit.size(); ++t)
        lead = std::fmax(lead, base_misfit_[t] - misfit[t]);
      const bool fits_start = lead > kClearLead;
      if (lead <= most || (!fits_start && !state_has_precision(c.drifts_at))) continue;
      const Expectation e = observed_.expect(h);
      const Differences left = observed_.against(e, {}, kMarginFactor);
      if (as_large(diffs_.out, left.out, e.results.out, expected_.out, fits_start) &&
          as_large(diffs_.state, left.state, e.results.final_state, expected_.final_state,
                   fits_start)) {
        most = lead;
        best = std::move(c);
      }
    }
    return best;
  }

  /// A scan rounds in another order than a loop. So such a candidate has to err in the same rows
  /// as the kernel, and by about as much.
  std::optional<Candidate> best_gate_sum() {
    constexpr double kLatitude = 3;
    std::vector<Candidate> sums = candidates_.of_huge_gates();
    if (sums.empty()) return {};
    const Expectation exact = observed_.expect(base_);
    for (Candidate& c : sums) {
      const Results theirs = observed_.expect(c.applied_to(base_)).results;
      Expectation wider = exact;
      const auto widens = [](std::vector<ErrorBound>& bounds, const Tensor& moved,
                             const Tensor& right, const Difference& before) {
        const Difference apart = measure(moved, DType::f64, right, bounds, before.tokens);
        for (std::size_t i = 0; i < bounds.size(); ++i) {
          bounds[i].noise = std::fmax(bounds[i].noise, static_cast<double>(apart.rows[i].error));
        }
        return before.ok || apart.error < kLatitude * before.error;
      };
      if (widens(wider.out, theirs.out, expected_.out, diffs_.out) &&
          widens(wider.state, theirs.final_state, expected_.final_state, diffs_.state) &&
          observed_.against(wider, {}).ok()) {
        return std::move(c);
      }
    }
    return {};
  }

  /// A state that was kept in 16 bits still has no more than that at the end.
  [[nodiscard]] bool state_has_precision(int bits) const {
    const Tensor& state = observed_.got.final_state;
    return bits <= bits_of(DType::f16) && !diffs_.state.ok && fits_bits(state, bits) &&
           !fits_bits(state, bits - 1);
  }

  /// Whether the kernel strays from the recurrence about as far as a rounding candidate does.
  static bool as_large(const Difference& before, const Difference& after, const Tensor& candidate,
                       const Tensor& exact, bool fits_start) {
    if (before.ok) return after.ok;
    const double ratio = before.relative(before.error) / relative_error(candidate, exact);
    const double latitude = fits_start ? 2.5 : 1.5;
    return ratio < latitude && ratio > 1 / latitude;
  }

  const Observed& observed_;
  const Hypothesis& base_;
  const Results& expected_;
  const Differences& diffs_;
  FitCriteria criteria_;
  Candidates candidates_;
  Sample sample_;
  Misfit base_misfit_;
  std::vector<Ranked> singles_;
};

}  // namespace qdelta::detail::checker
