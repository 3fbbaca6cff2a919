// How far rounding alone can move each row of the results, on this very input.
// The rounding of a token loop and of a chunked kernel is simulated. Their distance from the exact
// results measures the input's conditioning, which no formula in the types alone could.
#pragma once

#include <cmath>
#include <random>
#include <vector>

#include "qdelta/check/detail/compare.hpp"
#include "qdelta/check/detail/hypothesis.hpp"
#include "qdelta/reference/by_chunks.hpp"
#include "qdelta/reference/chunk.hpp"

namespace qdelta::detail::checker {

/// Past this share of a head's size, noise is not allowed for: the results would be of no use.
inline constexpr double kMaxRelativeNoise = 0.08;

/// The most by which rounding changes every βa in the same direction, as it does for a repeated
/// key.
inline double beta_bias(const Arithmetic& a, Index key_dim) {
  const double of_key = std::ldexp(1.0, -a.operand_bits) / std::sqrt(static_cast<double>(key_dim));
  return std::fmax(of_key, std::ldexp(2.0, -a.sum_bits));
}

/// A token loop that rounds its state, and whose α and β all err upward.
inline Mat simulated_token_loop(Head head, Mat& state, const Arithmetic& a) {
  if ((head.alpha.array() != 1).any()) head.alpha *= 1 + std::ldexp(1.0, -a.sum_bits);
  head.beta *= 1 + beta_bias(a, head.k.cols());
  Mat out(head.length(), state.cols());
  for (Index t = 0; t < head.length(); ++t) {
    reference::step(head, t, state);
    state = rounded(std::move(state), a.sum_bits);
    out.row(t) = head.scale * (head.q.row(t) * state);
  }
  return out;
}

inline constexpr Index kSimulatedChunk = 64;

/// Gives α the error of a rounded running sum of g, clamped where exp underflows. A kernel's chunks
/// may begin anywhere, so each token is taken to be the last of one.
inline Head with_gate_noise(Head head, const Arithmetic& a) {
  const double lowest = a.type == DType::f64 ? -745 : -88;
  Mat sums(head.length() + 1, 1);
  for (Index key = 0; key < head.alpha.cols(); ++key) {
    std::minstd_rand signs;
    sums(0) = 0;
    for (Index t = 0; t < head.length(); ++t) {
      sums(t + 1) = sums(t) + std::fmax(std::log(head.alpha(t, key)), lowest);
      const double sum = sums(t + 1) - sums(max_of(t + 1 - kSimulatedChunk, 0));
      head.alpha(t, key) *= 1 + std::ldexp(signs() % 2 == 0 ? 0.7 * sum : -0.7 * sum, -a.sum_bits);
    }
  }
  return head;
}

/// A chunk as tensor-core kernels take it: (I + A)⁻¹ is formed, and every factor is rounded.
inline Mat simulated_chunk(Head part, Mat& state, const Arithmetic& a) {
  const auto r = [&](const Mat& values) { return rounded(values, a.operand_bits); };
  for (Mat* vectors : {&part.q, &part.k, &part.v, &part.x}) *vectors = r(*vectors);
  const reference::Chunk<double> c = reference::chunk_matrices(part);
  const Mat system = rounded(c.a, a.sum_bits);
  Mat inverse = Mat::Identity(part.length(), part.length());
  for (Index i = 0; i < part.length(); ++i) {
    for (Index j = 0; j < i; ++j) inverse.row(i) -= system(i, j) * inverse.row(j);
  }
  inverse = r(inverse);
  const auto solve = [&](const Mat& right) {
    return r(inverse * r(part.beta.asDiagonal() * right));
  };
  const Mat entering = r(state);
  const Mat z = r(solve(part.v) - Mat(solve(c.x_bar) * entering));
  const Mat written = r(c.k_hat.transpose()) * z;
  state = rounded(Mat(c.gamma.asDiagonal() * state) + written, a.sum_bits);
  return part.scale * (Mat(r(c.q_bar) * entering) + Mat(r(c.p) * z));
}

/// The recurrence's results for one head, and the noise of each: a row for each token's output,
/// and a last one for the state.
class HeadNoise {
 public:
  HeadNoise(const Head& head, const Mat& initial, const Arithmetic& a) : state(initial) {
    run_exactly(head, a);
    Mat moved = initial;
    widen_bounds(simulated_token_loop(head, moved, a), moved);
    moved = initial;
    widen_bounds(by_chunks(with_gate_noise(head, a), kSimulatedChunk,
                           [&](const Head& part) { return simulated_chunk(part, moved, a); }),
                 moved);
    capped = limit(0, rows.size() - 1);
    capped = limit(rows.size() - 1, rows.size()) || capped;
  }

  Mat out, state;
  std::vector<ErrorBound> rows;
  bool capped = false;

 private:
  /// A result is as noisy as the terms that make it up, even where they cancel.
  void run_exactly(const Head& head, const Arithmetic& a) {
    const double root_k = std::sqrt(static_cast<double>(state.rows()));
    out.resize(head.length(), state.cols());
    RowStatus status = RowStatus::judged;
    double terms = state.norm();
    double peak = terms;
    const auto add_row = [&](double size) {
      if (status == RowStatus::judged && !std::isfinite(size)) status = RowStatus::undefined;
      if (status == RowStatus::judged && std::fmax(size, terms) > overflow_of(a)) {
        status = RowStatus::may_overflow;
      }
      sizes_.push_back(size);
      rows.push_back({a.floor * size, status});
    };
    for (Index t = 0; t < head.length(); ++t) {
      const double kept = Mat(head.alpha.row(t).asDiagonal() * state).norm();
      const double read = std::hypot(head.v.row(t).norm(), head.x.row(t).norm() * kept / root_k);
      peak = std::fmax(peak, terms);
      // A kernel may cut off what has decayed to far below its rounding.
      terms = std::hypot(kept, head.beta(t) * head.k.row(t).norm() * read) +
              std::ldexp(peak, -a.sum_bits);
      reference::step(head, t, state);
      out.row(t) = head.scale * (head.q.row(t) * state);
      const double typical = std::abs(head.scale) * head.q.row(t).norm() * terms / root_k;
      add_row(std::isnan(typical) ? typical : std::fmax(typical, out.row(t).norm()));
    }
    add_row(terms);
  }

  /// Norms are taken in double, whose squares overflow at 1e154.
  static double overflow_of(const Arithmetic& a) {
    return a.type == DType::f64 ? 1e100 : largest_of(a.type);
  }

  void widen_bounds(const Mat& other_out, const Mat& other_state) {
    const Mat apart = other_out - out;
    for (Index t = 0; t < out.rows(); ++t) {
      double& noise = rows[static_cast<std::size_t>(t)].noise;
      noise = std::fmax(noise, apart.row(t).norm());
    }
    rows.back().noise = std::fmax(rows.back().noise, Mat(other_state - state).norm());
  }

  /// Limits the noise of some rows to `kMaxRelativeNoise`, and says whether it had to.
  bool limit(std::size_t begin, std::size_t end) {
    double noise = 0;
    double size = 0;
    for (std::size_t i = begin; i < end && rows[i].status == RowStatus::judged; ++i) {
      noise = std::hypot(noise, rows[i].noise);
      size = std::hypot(size, sizes_[i]);
    }
    if (noise <= kMaxRelativeNoise * size) return false;
    for (std::size_t i = begin; i < end; ++i) rows[i].noise *= kMaxRelativeNoise * size / noise;
    return true;
  }

  std::vector<double> sizes_;
};

/// What a hypothesis predicts, and how far a correct kernel may be from that.
struct Expectation {
  Results results;
  std::vector<ErrorBound> out;    ///< [B, T, H]
  std::vector<ErrorBound> state;  ///< [N, Hv]
  bool ill_conditioned = false;   ///< somewhere the noise passed `kMaxRelativeNoise`
};

/// A mistaken algorithm is taken to be as noisy, for its size, as the recurrence on its inputs.
inline Expectation expect(const Hypothesis& h, const Case& c, const Arithmetic& a) {
  const Shape& s = h.problem.shape;
  Expectation e{
      c.blank_results(DType::f64, DType::f64),
      std::vector<ErrorBound>(static_cast<std::size_t>(s.batch * s.tokens * s.output_heads())),
      std::vector<ErrorBound>(static_cast<std::size_t>(s.sequences * s.value_heads))};
  const auto grown = [](ErrorBound row, double size, double exact_size) {
    if (size > exact_size && exact_size > 0) row.noise *= size / exact_size;
    return row;
  };
  h.for_each_slice([&](const HeadSlice& slice, const Head& head, Mat& state) {
    const HeadNoise exact(head, state, a);
    const Mat out = h.algorithm ? h.algorithm(head, state) : exact.out;
    if (!h.algorithm) state = exact.state;
    scatter(out, head_rows(e.results.out.view(), slice.sequence, slice.output_head));
    scatter(state, h.final(e.results.final_state.view(), slice));

    const double size = out.norm();
    const double exact_size = exact.out.norm();
    const Index first = slice.sequence.row * s.tokens + slice.sequence.begin;
    for (Index t = 0; t < head.length(); ++t) {
      e.out[static_cast<std::size_t>((first + t) * s.output_heads() + slice.output_head)] =
          grown(exact.rows[static_cast<std::size_t>(t)], size, exact_size);
    }
    e.state[static_cast<std::size_t>(slice.sequence.slot * s.value_heads + h.value_head(slice))] =
        grown(exact.rows.back(), state.norm(), exact.state.norm());
    e.ill_conditioned = e.ill_conditioned || exact.capped;
  });
  return e;
}

}  // namespace qdelta::detail::checker
