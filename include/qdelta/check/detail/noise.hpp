// How far rounding alone can move each row of the results, on this very input.
// The rounding of a token loop and of a chunked kernel is simulated. Their distance from the exact
// results measures the input's conditioning, which no formula in the types alone could.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>
#include <vector>

#include "qdelta/check/detail/compare.hpp"
#include "qdelta/check/detail/hypothesis.hpp"
#include "qdelta/check/detail/parallel.hpp"
#include "qdelta/reference/by_chunks.hpp"

namespace qdelta::detail::checker {

/// The most by which rounding changes every βa in the same direction, as it does for a repeated
/// key, or for a constant β that is itself rounded to 16 bits.
inline double beta_bias(const Arithmetic& a, Index key_dim) {
  const double share = size_of(a.type) == 2 ? 0.6 : 1 / std::sqrt(static_cast<double>(key_dim));
  return std::fmax(std::ldexp(share, -a.operand_bits), std::ldexp(2.0, -a.sum_bits));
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
inline constexpr Index kLargestChunk = 256;

/// Gives α the error of a rounded running sum of g, clamped where exp underflows. A kernel's chunks
/// may begin anywhere, so each token is taken to be the last of one.
inline Head with_gate_noise(Head head, const Arithmetic& a) {
  const double lowest = a.type == DType::f64 ? -745 : -88;
  const Mat exact = head.alpha;
  Mat sums(head.length() + 1, 1);
  for (Index key = 0; key < exact.cols(); ++key) {
    if (key > 0 && exact.col(key) == exact.col(key - 1)) {
      head.alpha.col(key) = head.alpha.col(key - 1);
      continue;
    }
    std::minstd_rand signs;
    sums(0) = 0;
    for (Index t = 0; t < head.length(); ++t) {
      sums(t + 1) = sums(t) + std::fmax(std::log(exact(t, key)), lowest);
      const double sum = sums(t + 1) - sums(max_of(t + 1 - kSimulatedChunk, 0));
      head.alpha(t, key) *= 1 + std::ldexp(signs() % 2 == 0 ? 0.7 * sum : -0.7 * sum, -a.sum_bits);
    }
  }
  return head;
}

/// For a repeated key the entries of A are equal, and so are their rounding errors, which may be
/// small by chance. So A errs upward throughout, and by its own rounding error in either direction.
inline Mat with_system_noise(Mat a, int bits) {
  std::minstd_rand signs;
  for (double& entry : elements(a)) {
    if (entry == 0) continue;
    const double error = round_to_bits(entry, bits) - entry;
    entry += std::ldexp(0.7 * entry, -bits) + (signs() % 2 == 0 ? error : -error);
  }
  return a;
}

/// What a chunked kernel computes on the way. `state` is the one that enters the chunk.
struct ChunkStages {
  Mat a{}, t{}, w{}, u{}, p{}, state{}, z{}, out{};
};

/// A chunk as tensor-core kernels take it: (I + A)⁻¹ is formed, and every factor is rounded.
inline ChunkStages simulated_chunk(Head part, Mat& state, const Arithmetic& arithmetic) {
  const auto r = [&](Mat values) { return rounded(std::move(values), arithmetic.operand_bits); };
  for (Mat* vectors : {&part.q, &part.k, &part.x}) *vectors = r(*vectors);
  const double scale = std::exchange(part.scale, 1.0);
  const ChunkForm f;
  Mat no_sums;
  const ChunkTerms terms(part, f.sum, no_sums);
  ChunkStages s;
  s.a = with_system_noise(terms.scores(f.a_rows, f.a_columns, f.a_mask), arithmetic.operand_bits);
  s.t = r(substituted(s.a, Mat::Identity(part.length(), part.length())));
  s.w = r(product(s.t, r(terms.rows(f.w))));
  s.u = r(product(s.t, r(terms.rows(f.u))));
  s.p = r(terms.scores(f.p_rows, f.p_columns, f.p_mask));
  s.state = r(state);
  s.z = r(s.u - product(s.w, s.state));
  s.out = scale * (product(r(terms.rows(f.q_bar)), s.state) + product(s.p, s.z));
  const Mat written = product(r(terms.rows(f.k_hat)).transpose(), s.z);
  state = rounded(terms.decayed(f.gamma, state) + written, arithmetic.sum_bits);
  return s;
}

/// The recurrence's results for one head, and the bound on each: a row for each token's output,
/// and a last one for the state.
class HeadNoise {
 public:
  /// The columns of the state are independent, so a few random sums of them show the noise of
  /// all, and keep every norm on average.
  HeadNoise(Head head, Mat initial, const Arithmetic& a) : state(initial) {
    constexpr Index kColumns = 16;
    const bool projects = state.cols() > 2 * kColumns;
    if (projects) {
      out = reference::recurrent(head, state);
      Mat sums(state.cols(), kColumns);
      std::mt19937 signs;
      for (double& sign : elements(sums)) sign = (signs() % 2 == 0 ? 1 : -1) / std::sqrt(kColumns);
      head.v = product(head.v, sums);
      initial = product(initial, sums);
    }
    Mat exact_state = initial;
    const Mat exact_out = run_exactly(head, exact_state, a);
    const auto widen_bounds = [&](const Mat& other_out, const Mat& other_state) {
      const Mat apart = other_out - exact_out;
      for (Index t = 0; t < apart.rows(); ++t) {
        double& noise = rows[static_cast<std::size_t>(t)].noise;
        noise = std::fmax(noise, apart.row(t).norm());
      }
      rows.back().noise = std::fmax(rows.back().noise, Mat(other_state - exact_state).norm());
    };
    Mat moved = initial;
    widen_bounds(simulated_token_loop(head, moved, a), moved);
    moved = initial;
    const auto simulate = [&](const Head& part) {
      ChunkStages stages = simulated_chunk(part, moved, a);
      coupling =
          std::fmax(coupling, stages.a.norm() / std::sqrt(static_cast<double>(part.length())));
      return std::move(stages.out);
    };
    widen_bounds(by_chunks(with_gate_noise(head, a), kSimulatedChunk, simulate), moved);
    if (size_of(a.type) == 2 || coupling > kAmplified) widen_amplified(a);
    if (projects) return;
    out = exact_out;
    state = exact_state;
  }

  Mat out, state;
  std::vector<ErrorBound> rows;
  double coupling = 0;  ///< the typical norm of a row of A, in the chunk where that is largest

 private:
  static constexpr double kAmplified = 3;

  /// Where the input amplifies rounding, a few errors decide the result, and two correct
  /// kernels differ severalfold in them. One row may miss them by chance, so the
  /// gain of those before it fades only slowly.
  void widen_amplified(const Arithmetic& a) {
    constexpr double kFading = 0.99;
    double before = 0;
    for (ErrorBound& row : rows) {
      if (!(row.terms > 0)) continue;
      double gain = row.noise / (a.floor * row.terms);
      if (before > kAmplified) gain = std::fmax(gain, kFading * before);
      before = gain;
      // Errors in a rate compound, so a margin of about 4 belongs in the exponent.
      const double relative = gain * std::clamp(gain / kAmplified, 1.0, 3.0) * a.floor;
      row.noise = std::expm1(std::fmin(4 * relative, 20)) / 4 * row.terms;
    }
  }

  /// A result is as noisy as the terms that make it up, even where they cancel.
  Mat run_exactly(const Head& head, Mat& s, const Arithmetic& a) {
    const double root_k = std::sqrt(static_cast<double>(s.rows()));
    const double underflow = smallest_of(a.type) / a.floor;  // a size whose noise is that much
    Mat outputs(head.length(), s.cols());
    RowStatus status = RowStatus::judged;
    double terms = s.norm();
    double peak = terms;
    double entered = 0;  // the largest state that a chunk could have begun with, as decayed by now
    const auto add_row = [&](double size) {
      if (!(size <= overflow_of(a) && terms <= overflow_of(a)))
        status = RowStatus::may_be_non_finite;
      if (!std::isfinite(size)) rows.push_back({.status = RowStatus::undefined});
      if (std::isfinite(size)) rows.push_back({a.floor * size, status, size});
    };
    for (Index t = 0; t < head.length(); ++t) {
      const double kept = Mat(head.alpha.row(t).asDiagonal() * s).norm();
      const double read = std::hypot(head.v.row(t).norm(), head.x.row(t).norm() * kept / root_k);
      peak = std::fmax(peak, terms);
      entered =
          (t % kLargestChunk == 0 ? kept : std::fmax(kept, entered * head.alpha.row(t).maxCoeff()));
      // A chunk erases by subtracting, so what it has erased still counts. And a kernel may cut off
      // what has decayed to far below its rounding.
      terms =
          std::hypot((std::max)(kept, entered / 2), head.beta(t) * head.k.row(t).norm() * read) +
          std::ldexp(peak, -a.sum_bits) + underflow * root_k * read;
      reference::step(head, t, s);
      outputs.row(t) = head.scale * (head.q.row(t) * s);
      const double typical =
          (std::abs(head.scale) * head.q.row(t).norm() / root_k + underflow) * terms;
      add_row(std::isnan(typical) ? typical : std::fmax(typical, outputs.row(t).norm()));
    }
    add_row(terms);
    return outputs;
  }

  /// Norms are taken in double, whose squares overflow at 1e154.
  static double overflow_of(const Arithmetic& a) {
    return a.type == DType::f64 ? 1e100 : largest_of(a.type);
  }
};

/// What a hypothesis predicts, and how far a correct kernel may be from that.
struct Expectation {
  Results results;
  std::vector<ErrorBound> out;                                       ///< [B, T, H]
  std::vector<ErrorBound> state;                                     ///< [N, Hv]
  std::vector<double> coupling = std::vector<double>(state.size());  ///< of `HeadNoise`, [N, Hv]
};

/// A mistaken algorithm is taken to be as noisy, for its size, as the recurrence on its inputs.
inline void expect_slice(const Hypothesis& h, const HeadSlice& slice, const Arithmetic& a,
                         Mat& state, Expectation& e) {
  const Shape& s = h.problem.shape;
  const Head head = h.inputs(slice);
  const HeadNoise exact(head, state, a);
  const Mat out = h.is_recurrence() ? exact.out : h.run(head, state);
  if (h.is_recurrence()) state = exact.state;
  scatter(out, head_rows(e.results.out.view(), slice.sequence, slice.output_head));

  const auto grown = [&](ErrorBound row, double size, double exact_size) {
    if (h.is_recurrence()) return row;
    const double factor = size / std::fmax(exact_size, row.terms);
    if (factor > 1 && std::isfinite(factor)) row.noise *= factor, row.terms *= factor;
    if (!(size < largest_of(a.type)))
      row.status = (std::max)(row.status, RowStatus::may_be_non_finite);
    return row;
  };
  const Index first = slice.sequence.row * s.tokens + slice.sequence.begin;
  for (Index t = 0; t < head.length(); ++t) {
    e.out[static_cast<std::size_t>((first + t) * s.output_heads() + slice.output_head)] =
        grown(exact.rows[static_cast<std::size_t>(t)], out.row(t).norm(), exact.out.row(t).norm());
  }
  if (slice.output_head != h.problem.output_head(h.value_head(slice))) return;  // a shared state
  scatter(state, h.final(e.results.final_state.view(), slice));
  const auto at =
      static_cast<std::size_t>(slice.sequence.slot * s.value_heads + h.value_head(slice));
  e.state[at] = grown(exact.rows.back(), state.norm(), exact.state.norm());
  e.coupling[at] = exact.coupling;
}

inline Expectation expect(const Hypothesis& h, const Case& c, const Arithmetic& a,
                          const CheckOptions& options) {
  const Shape& s = h.problem.shape;
  const Index heads = s.output_heads();
  Expectation e{c.blank_results(DType::f64, DType::f64),
                std::vector<ErrorBound>(static_cast<std::size_t>(s.batch * s.tokens * heads)),
                std::vector<ErrorBound>(static_cast<std::size_t>(s.sequences * s.value_heads))};
  const Index run = h.leaks ? max_of(s.sequences, 1) : 1;  // sequences that depend on each other
  run_tasks(s.sequences / run * heads, s, options, [&](Index task) {
    Mat state;
    for (Index i = 0; i < run; ++i) {
      const HeadSlice slice{h.problem.sequence(task / heads + i), task % heads};
      if (i == 0) state = h.initial(slice);
      expect_slice(h, slice, a, state, e);
    }
  });
  return e;
}

}  // namespace qdelta::detail::checker
