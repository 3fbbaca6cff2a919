// A cheap measure of how well a hypothesis fits: on one head of one sequence, and on a few columns
// of its state, which are independent of the others.
#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "qdelta/check/detail/observed.hpp"

namespace qdelta::detail::checker {

/// Running sums of log(1 + (error / noise)²): entry t covers the first t tokens, and the last the
/// final state too. The logarithm favours what gets many rows exactly right.
using Misfit = std::vector<double>;

class Sample {
 public:
  static constexpr Index kFewColumns = 8;

  /// Takes the head with the most bad rows, from its start until well after the first of them.
  Sample(const Observed& observed, const Hypothesis& base, const Differences& diffs, Index columns)
      : observed_(observed),
        base_(base),
        diffs_(diffs),
        columns_(min_of(columns, base.problem.shape.value_dim)) {
    choose_slice();
    if (empty()) return;
    constexpr Index kReach = 272;  // enough to tell the largest chunk size from the others
    whole_ = slice_.sequence.length() <= first_bad_ + kReach;
    if (!whole_) slice_.sequence.end = slice_.sequence.begin + first_bad_ + kReach;
    head_ = narrowed(base.inputs(slice_));
    initial_ = base.initial(slice_).leftCols(columns_);
    if (!observed.got.out) return;
    out_ = to_matrix(head_rows(observed.got.out.view(), slice_.sequence, slice_.output_head))
               .leftCols(columns_);
    for (Index t = 0; t < out_.rows(); ++t) {
      weights_.push_back(weight_of(out_row(slice_, t), out_.row(t).norm()));
    }
  }

  /// No row is both bad and finite.
  [[nodiscard]] bool empty() const { return slice_.output_head < 0; }
  [[nodiscard]] bool reaches_the_end() const { return whole_; }

  /// Whether no output goes wrong before the last chunk, which is not the only one.
  [[nodiscard]] bool fits_last_chunk(Index size) const {
    const Index begin = (head_.length() - 1) / size * size;
    return whole_ && begin > 0 && first_bad_ >= begin;
  }

  struct Run {
    Mat out, state;
  };

  [[nodiscard]] Run run(const Hypothesis& h,
                        const std::function<bool(Index, const Mat&)>& go_on = {}) const {
    const bool whole_state = h.chunked.last.output_reads == StateRead::transposed;
    const bool same_inputs = !whole_state && h.edits.empty() &&
                             h.problem.l2norm == base_.problem.l2norm &&
                             h.problem.head_map == base_.problem.head_map;
    Head gathered;
    if (!same_inputs) gathered = whole_state ? h.inputs(slice_) : narrowed(h.inputs(slice_));
    const Head& head = same_inputs ? head_ : gathered;
    const bool same_start = !whole_state && !h.leaks &&
                            h.value_head(slice_) == base_.value_head(slice_) &&
                            h.problem.initial.data == base_.problem.initial.data &&
                            h.problem.initial.strides == base_.problem.initial.strides;
    Run r{{}, same_start ? initial_ : Mat(start_of(h).leftCols(head.v.cols()))};
    r.out = h.chunked.size > 0 ? h.chunked.run(head, r.state, go_on) : h.run(head, r.state);
    return r;
  }

  /// Nothing if it falls behind `rival` on the way.
  [[nodiscard]] std::optional<Misfit> misfit(const Hypothesis& h, bool fits_scale,
                                             const Misfit* rival = nullptr) const {
    Misfit sums{0};
    bool behind = false;
    const auto add_rows = [&](Index begin, const Mat& rows) {
      for (Index t = 0; t < rows.rows(); ++t) {
        const double error =
            out_.size() == 0 ? 0 : (rows.row(t).head(columns_) - out_.row(begin + t)).norm();
        sums.push_back(sums.back() + cost(error, out_weight(begin + t)));
      }
      const auto slack = 4 + 0.1 * static_cast<double>(sums.size());
      behind = rival != nullptr && sums.back() > (*rival)[sums.size() - 1] + slack;
      return !behind;
    };
    const bool as_it_goes = h.chunked.size > 0 && !fits_scale;
    Run r = as_it_goes ? run(h, add_rows) : run(h);
    if (behind) return {};
    if (fits_scale) r.out *= scale_for(r.out.leftCols(columns_));
    if (!as_it_goes) add_rows(0, r.out);
    const Mat got = final_state(h);
    const double error = got.size() == 0 ? 0 : Mat(got - r.state.leftCols(columns_)).norm();
    sums.push_back(sums.back() + state_rows() * cost(error, state_weight(got)));
    return sums;
  }

  /// What the kernel gave. Either may be empty.
  [[nodiscard]] const Mat& out() const { return out_; }
  [[nodiscard]] Mat final_state(const Hypothesis& h) const {
    if (!whole_ || !observed_.got.final_state) return {};
    return to_matrix(h.final(observed_.got.final_state.view(), slice_)).leftCols(columns_);
  }

  /// The reciprocal of a row's noise, or 0 if it is not to be counted.
  [[nodiscard]] double out_weight(Index t) const {
    return weights_.empty() ? 0 : weights_[static_cast<std::size_t>(t)];
  }
  [[nodiscard]] double state_weight(const Mat& got) const {
    return got.size() == 0 ? 0 : weight_of(state_row(slice_), got.norm());
  }

 private:
  /// The final state counts for this many tokens.
  [[nodiscard]] double state_rows() const { return 8 + static_cast<double>(head_.length()) / 8; }

  static double cost(double error, double weight) {
    constexpr double kMost = 100;
    return weight == 0 ? 0 : std::fmin(std::log1p(error * weight * error * weight), kMost);
  }

  [[nodiscard]] double weight_of(const Row& row, double size) const {
    if (!row.finite || row.skipped) return 0;
    const double share =
        static_cast<double>(columns_) / static_cast<double>(base_.problem.shape.value_dim);
    return 1 / std::fmax(static_cast<double>(row.noise) * std::sqrt(share),
                         observed_.arithmetic.floor * size);
  }

  [[nodiscard]] const Row& out_row(const HeadSlice& slice, Index t) const {
    const Index token = slice.sequence.row * diffs_.out.tokens + slice.sequence.begin + t;
    return diffs_.out.row(token * diffs_.out.heads + slice.output_head);
  }
  [[nodiscard]] const Row& state_row(const HeadSlice& slice) const {
    return diffs_.state.row(slice.sequence.slot * diffs_.state.heads + base_.value_head(slice));
  }

  void choose_slice() {
    const auto counts = [](const Row& row) { return row.bad && row.finite; };
    std::pair<Index, Index> most{0, 0};  // bad rows, and then tokens
    for (Index n = 0; n < base_.problem.shape.sequences; ++n) {
      for (Index head = 0; head < base_.problem.shape.output_heads(); ++head) {
        const HeadSlice slice{base_.problem.sequence(n), head};
        Index first = slice.sequence.length();
        Index bad = !diffs_.state.rows.empty() && counts(state_row(slice)) ? 1 : 0;
        for (Index t = first - 1; !diffs_.out.rows.empty() && t >= 0; --t) {
          if (counts(out_row(slice, t))) ++bad, first = t;
        }
        if (bad == 0 || std::pair{bad, slice.sequence.length()} <= most) continue;
        most = {bad, slice.sequence.length()};
        slice_ = slice;
        first_bad_ = first;
      }
    }
  }

  [[nodiscard]] Head narrowed(Head head) const {
    head.v = Mat(head.v.leftCols(columns_));
    return head;
  }

  [[nodiscard]] Mat start_of(const Hypothesis& h) const {
    if (!h.leaks) return h.initial(slice_);
    Mat state = h.initial({h.problem.sequence(0), slice_.output_head});
    for (Index n = 0; n < slice_.sequence.slot; ++n) {
      (void)h.run(h.inputs({h.problem.sequence(n), slice_.output_head}), state);
    }
    return state;
  }

  [[nodiscard]] double scale_for(Mat out) const {
    if (out_.size() == 0) return 1;
    Mat got = out_;
    for (Index t = 0; t < got.rows(); ++t) got.row(t) *= out_weight(t), out.row(t) *= out_weight(t);
    const double factor = best_factor(elements(out), elements(got));
    return std::isfinite(factor) ? factor : 1;
  }

  const Observed& observed_;
  const Hypothesis& base_;
  const Differences& diffs_;
  Index columns_;
  HeadSlice slice_{{}, -1};
  Index first_bad_ = 0;  ///< the sequence's length if only its state is bad
  bool whole_ = true;
  Head head_;
  Mat initial_, out_;
  std::vector<double> weights_;
};

}  // namespace qdelta::detail::checker
