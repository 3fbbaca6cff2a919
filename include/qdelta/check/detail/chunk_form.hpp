// The chunk equations, with every factor, mask and sign open to change. Tokens are rows, G is the
// running sum of g within the chunk, and Γ_i = exp(G_i):
//   A = strictly lower (β Γ X)(K / Γ)ᵀ      T = (I + A)⁻¹      W = T (β Γ X)      U = T (β V)
//   P = lower (Γ Q)(K / Γ)ᵀ                 Z = U − W S
//   O = scale (Γ Q S + P Z)                 S ← Γ_C S + (Γ_C K / Γ)ᵀ Z
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>

#include "qdelta/check/detail/arithmetic.hpp"
#include "qdelta/reference/recurrence.hpp"

namespace qdelta::detail::checker {

using Mat = reference::Matrix<double>;
using Head = reference::Head<double>;

inline std::span<double> elements(Mat& m) { return {m.data(), static_cast<std::size_t>(m.size())}; }
inline std::span<const double> elements(const Mat& m) {
  return {m.data(), static_cast<std::size_t>(m.size())};
}

inline Mat rounded(Mat values, int bits) {
  for (double& value : elements(values)) value = round_to_bits(value, bits);
  return values;
}

/// Eigen compiles a product anew for each type of expression, so all go through this one.
inline Mat product(const Mat& left, const Mat& right) { return left * right; }

/// The exponent of a decay at token i, as multiples of G_i, G_{i−1}, G_C and G_{C−1}.
struct Exponent {
  double own = 0, previous = 0, last = 0, before_last = 0;
  double epsilon = 0;  ///< `own` multiplies log(Γ_i + epsilon)
};

/// One operand of a product. Row i is `factor` · β_i^beta · scale^scale · exp(decay) · vectors_i.
struct Operand {
  Mat Head::*vectors = &Head::k;
  Exponent decay{};
  int beta = 0;
  int scale = 0;
  double factor = 1;
};

enum class GateSum : std::uint8_t { inclusive, exclusive, none, reversed, from_sequence_start };

enum class Inverse : std::uint8_t {
  exact,
  in_place,     ///< −A is turned into T − I row by row; it differs only if A has a diagonal
  series,       ///< I − A + A² − ⋯, up to the power `order`
  blocks,       ///< of the diagonal blocks of `order` rows alone
  no_last_row,  ///< the last row is that of I − A
  no_identity,  ///< T − I
  transposed,
};

enum class Writes : std::uint8_t { z, u, v, beta_v };
enum class StateRead : std::uint8_t { entering, transposed, leaving, decayed };

/// What fills a partial chunk. Zeros change nothing in the right equations.
enum class Padding : std::uint8_t { none, zeros, last_gate, last_token };

/// By default, the right equations.
struct ChunkForm {
  Padding padding = Padding::none;
  GateSum sum = GateSum::inclusive;
  Operand a_rows{&Head::x, {.own = 1}, 1}, a_columns{&Head::k, {.own = -1}};
  Operand p_rows{&Head::q, {.own = 1}, 0, 1}, p_columns{&Head::k, {.own = -1}};
  Index a_mask = -1, p_mask = 0;   ///< entry (i, j) is kept for j ≤ i + mask
  bool lambda_on_columns = false;  ///< A has λ_j for the λ_i in x_i
  Inverse inverse = Inverse::exact;
  Index order = 0;
  Operand w{&Head::x, {.own = 1}, 1}, u{&Head::v, {}, 1};  ///< before T
  Operand after_w{nullptr}, after_u{nullptr};              ///< multiply the rows of W S and of U
  bool t_in_w = true, t_in_u = true;
  Operand q_bar{&Head::q, {.own = 1}, 0, 1}, k_hat{&Head::k, {.own = -1, .last = 1}};
  Operand gamma{nullptr, {.last = 1}};
  Writes p_writes = Writes::z, k_writes = Writes::z;
  StateRead output_reads = StateRead::entering, w_reads = StateRead::entering;
};

/// y += sign · m x, over the entries of m with j ≤ i + mask, so that a later NaN is not multiplied
/// by 0. With x as y and a mask of −1, this is forward substitution.
inline void add_masked_product(Mat& y, double sign, const Mat& m, const Mat& x, Index mask) {
  for (Index column = 0; column < x.cols(); ++column) {
    double* to = y.col(column).data();
    for (Index j = 0; j < m.cols(); ++j) {
      const double* from = m.data() + j * m.rows();
      const double weight = sign * x(j, column);
      for (Index i = max_of(j - mask, 0), end = m.rows(); i < end; ++i) to[i] += from[i] * weight;
    }
  }
}

inline Mat substituted(const Mat& a, Mat right) {
  add_masked_product(right, -1, a, right, -1);
  return right;
}

/// The operands and masked products of one chunk.
class ChunkTerms {
 public:
  /// `earlier` is the sum of g over the chunks before. It is empty at first, and is brought up to
  /// date. G has one column if the decay is the same for every key.
  ChunkTerms(const Head& part, GateSum kind, Mat& earlier) : part_(part) {
    const Index count = part.length();
    const bool per_key = !(part.alpha.rightCols(part.alpha.cols() - 1).array() ==
                           part.alpha.leftCols(part.alpha.cols() - 1).array())
                              .all();
    if (earlier.size() == 0) earlier.setZero(1, part.alpha.cols());
    sums_.setZero(count + 1, per_key || kind == GateSum::from_sequence_start ? earlier.cols() : 1);
    for (Index key = 0; key < sums_.cols(); ++key) {
      const auto g = [&](Index t) { return std::fmax(std::log(part.alpha(t, key)), kLowest); };
      if (kind == GateSum::from_sequence_start) sums_(0, key) = earlier(key);
      for (Index t = 0; t < count; ++t) {
        const double step = kind != GateSum::exclusive ? g(t) : (t > 0 ? g(t - 1) : 0);
        sums_(t + 1, key) = step + (kind == GateSum::none ? 0 : sums_(t, key));
      }
      for (Index t = count; kind == GateSum::reversed && t > 0; --t) {
        sums_(t, key) = g(t - 1) + (t < count ? sums_(t + 1, key) : 0);
      }
      earlier(key) = sums_(count, key);
    }
  }

  [[nodiscard]] Mat rows(const Operand& o) const { return times(o, part_.*o.vectors); }

  /// `values`, with the operand's factors.
  [[nodiscard]] Mat times(const Operand& o, Mat values) const {
    return weighted(o, exponents(o.decay), std::move(values));
  }

  /// The decay of the state over the chunk, for each key.
  [[nodiscard]] Mat decayed(const Operand& o, Mat state) const {
    const Mat all = exponents(o.decay);
    for (Index key = 0; key < state.rows(); ++key) {
      state.row(key) *= o.factor * exp_of(all(0, key % all.cols()));
    }
    return state;
  }

  /// left · rightᵀ, with zeros where j > i + mask.
  [[nodiscard]] Mat scores(const Operand& left, const Operand& right, Index mask) const {
    const Mat of_row = exponents(left.decay);
    const Mat of_column = exponents(right.decay);
    // The decay splits into a factor for each side, unless one of those would overflow.
    const bool splits =
        std::fmax(of_row.cwiseAbs().maxCoeff(), of_column.cwiseAbs().maxCoeff()) < 250;
    const Mat none = Mat::Zero(of_row.rows(), 1);
    const Mat l = weighted(left, splits ? of_row : none, part_.*left.vectors);
    const Mat r = weighted(right, splits ? of_column : none, part_.*right.vectors);
    const bool summed = splits || of_row.cols() == 1;
    Mat m = summed ? product(l, r.transpose()) : Mat(Mat::Zero(l.rows(), l.rows()));
    for (Index j = 0; j < m.cols(); ++j) {
      const Index first = clamped(j - mask, 0, m.rows());
      m.col(j).head(first).setZero();
      for (Index key = 0; !splits && key < of_row.cols(); ++key) {
        for (Index i = first; i < m.rows(); ++i) {
          const double decay = exp_of(of_row(i, key) + of_column(j, key));
          m(i, j) = summed ? m(i, j) * decay : m(i, j) + l(i, key) * r(j, key) * decay;
        }
      }
    }
    return m;
  }

 private:
  static constexpr double kLowest = -700;

  /// Denormal results would be slow, and add nothing.
  static double exp_of(double exponent) { return exponent < -300 ? 0 : std::exp(exponent); }

  [[nodiscard]] Mat exponents(const Exponent& e) const {
    const Index count = part_.length();
    Mat all(count, sums_.cols());
    for (Index key = 0; key < all.cols(); ++key) {
      const double* sums = sums_.col(key).data();
      const double fixed = e.last * sums[count] + e.before_last * sums[count - 1];
      for (Index t = 0; t < count; ++t) {
        const double own = e.epsilon > 0 ? std::log(exp_of(sums[t + 1]) + e.epsilon) : sums[t + 1];
        all(t, key) = fixed + e.own * own + e.previous * sums[t];
      }
    }
    return all;
  }

  [[nodiscard]] Mat weighted(const Operand& o, Mat weights, Mat values) const {
    for (double& weight : elements(weights)) weight = weight == 0 ? 1 : exp_of(weight);
    weights *= o.factor * std::pow(part_.scale, o.scale);
    for (int power = 0; power < o.beta; ++power) weights = part_.beta.asDiagonal() * weights;
    for (Index column = 0; column < values.cols(); ++column) {
      values.col(column).array() *= weights.col(column % weights.cols()).array();
    }
    return values;
  }

  const Head& part_;
  Mat sums_;  ///< row t + 1 is G_t, and row 0 what comes before the chunk
};

/// T · right.
inline Mat solved(const ChunkForm& f, Mat a, const Mat& right) {
  Mat y = right;
  switch (f.inverse) {
    case Inverse::exact:
      for (Index i = 0; f.a_mask >= 0 && i < a.rows(); ++i) {
        const double pivot = 1 + a(i, i);
        a.row(i) /= pivot;
        y.row(i) /= pivot;
      }
      break;
    case Inverse::in_place:
      for (Index i = 0; i < a.rows(); ++i) y.row(i) *= 1 - a(i, i);
      break;
    case Inverse::series:
      for (Index power = 0; power < min_of(f.order, a.rows()); ++power) {
        const Mat so_far = std::exchange(y, right);
        add_masked_product(y, -1, a, so_far, f.a_mask);
      }
      return y;
    case Inverse::blocks:
      for (Index i = 0; i < a.rows(); ++i) a.row(i).head(i / f.order * f.order).setZero();
      break;
    case Inverse::no_last_row:
      y = substituted(a, right);
      y.bottomRows(1) = right.bottomRows(1) - product(a.bottomRows(1), right);
      return y;
    case Inverse::no_identity: return substituted(a, right) - right;
    case Inverse::transposed:
      return product(substituted(a, Mat::Identity(a.rows(), a.rows())).transpose(), right);
  }
  return substituted(a, std::move(y));
}

inline Mat system_of(const ChunkForm& f, const Head& part, const ChunkTerms& terms) {
  if (!f.lambda_on_columns) return terms.scores(f.a_rows, f.a_columns, f.a_mask);
  Operand rows = f.a_rows;
  rows.vectors = &Head::q;
  const Mat of_queries = terms.scores(rows, f.a_columns, f.a_mask);
  rows.vectors = &Head::k;
  Mat a = terms.scores(rows, f.a_columns, f.a_mask);
  for (Index j = 0; j < a.cols(); ++j) {  // x = k + λq
    const double lambda = (part.x.row(j) - part.k.row(j)).dot(part.q.row(j));
    if (lambda != 0) a.col(j) += lambda / part.q.row(j).squaredNorm() * of_queries.col(j);
  }
  return a;
}

inline Head padded(Head part, Index size, Padding padding) {
  const Index count = part.length();
  if (padding == Padding::none || count == size) return part;
  const auto extended = [&](const Mat& rows, bool repeats, double otherwise) {
    Mat all = Mat::Constant(size, rows.cols(), otherwise);
    all.topRows(count) = rows;
    for (Index t = count; repeats && t < size; ++t) all.row(t) = rows.row(count - 1);
    return all;
  };
  const bool whole = padding == Padding::last_token;
  for (Mat* rows : {&part.q, &part.k, &part.v, &part.x}) *rows = extended(*rows, whole, 0);
  part.beta = extended(part.beta, whole, 0);
  part.alpha = extended(part.alpha, padding != Padding::zeros, 1);
  return part;
}

/// Takes the state over one chunk, and returns the outputs.
inline Mat run_chunk(const ChunkForm& f, const Head& part, Mat& state, Mat& earlier) {
  const ChunkTerms terms(part, f.sum, earlier);
  const Mat decayed = terms.decayed(f.gamma, state);
  const Mat a = system_of(f, part, terms);
  Mat u = terms.rows(f.u);
  Mat ws = product(terms.rows(f.w), f.w_reads == StateRead::decayed ? decayed : state);
  u = terms.times(f.after_u, f.t_in_u ? solved(f, a, u) : u);
  ws = terms.times(f.after_w, f.t_in_w ? solved(f, a, ws) : ws);
  const Mat writes[] = {u - ws, u, part.v, part.beta.asDiagonal() * part.v};
  const Mat leaving =
      decayed + product(terms.rows(f.k_hat).transpose(), writes[static_cast<int>(f.k_writes)]);
  if (f.output_reads == StateRead::transposed) state = Mat(state.transpose());
  if (f.output_reads == StateRead::leaving) state = leaving;
  if (f.output_reads == StateRead::decayed) state = decayed;
  Mat out = product(terms.rows(f.q_bar), state);
  add_masked_product(out, 1, terms.scores(f.p_rows, f.p_columns, f.p_mask),
                     writes[static_cast<int>(f.p_writes)], f.p_mask);
  state = leaving;
  return out;
}

/// A chunked kernel, whose last chunk may have equations of its own.
struct Chunked {
  Index size = 0;
  ChunkForm earlier{}, last{};
  bool last_if_partial = false;  ///< a whole last chunk is like the earlier ones

  /// `go_on(first token, its chunk's outputs)` may end the run early.
  Mat run(const Head& head, Mat& state,
          const std::function<bool(Index, const Mat&)>& go_on = {}) const {
    Mat out = Mat::Zero(head.length(), state.cols());
    Mat sums;
    for (Index begin = 0, count = 0; begin < head.length(); begin += count) {
      count = min_of(size, head.length() - begin);
      const bool is_last = last_if_partial ? count < size : begin + count == head.length();
      const ChunkForm& form = is_last ? last : earlier;
      const Head part = padded(head.tokens(begin, begin + count), size, form.padding);
      const Mat rows = run_chunk(form, part, state, sums).topRows(count);
      out.middleRows(begin, count) = rows;
      if (go_on && !go_on(begin, rows)) break;
    }
    return out;
  }
};

}  // namespace qdelta::detail::checker
