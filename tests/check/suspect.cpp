#include "check/suspect.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <sstream>
#include <vector>

namespace qdelta::test {
namespace {

template <class Real>
struct Grid {
  Grid(Index rows, Index columns)
      : columns(columns), values(static_cast<std::size_t>(rows * columns)) {}
  Real& operator()(Index i, Index j) { return values.data()[i * columns + j]; }

  Index columns;
  std::vector<Real> values;
};

std::set<std::string> split(const std::string& names) {
  std::set<std::string> all;
  std::istringstream in(names);
  for (std::string name; std::getline(in, name, '+');) all.insert(name);
  return all;
}

/// One output head, through every sequence.
template <class Real>
class SuspectHead {
 public:
  SuspectHead(const Suspect& suspect, const Case& c, Index head, Results& results)
      : suspect_(suspect), c_(c), s_(c.shape()), head_(head), results_(results) {
    scale_ = Real(c.scale.value_or(1 / std::sqrt(double(keys_))));
    if (has("wrong-scale")) scale_ *= Real(1.3);
    for (Index n = 0; n < s_.sequences; ++n) run_sequence(n);
  }

 private:
  [[nodiscard]] bool has(const char* bug) const {
    return (in_last_chunk_ || !suspect_.last_chunk_only) && bugs_.contains(bug);
  }

  [[nodiscard]] Index serving(Index head, Index many, Index few) const {
    return (c_.head_map == HeadMap::tiled) != has("wrong-head-map") ? head % few
                                                                    : head * few / many;
  }

  static Real stored(Real value, DType type) {
    if (type == DType::bf16) return float(bf16(float(value)));
    return type == DType::f16 ? float(fp16(float(value))) : value;
  }
  [[nodiscard]] Real factor(Real value) const { return stored(value, c_.v.dtype()); }

  void run_sequence(Index n) {
    const View bounds = c_.cu_seqlens;
    row_ = bounds ? 0 : n;
    const Index begin = bounds ? bounds.get<Index>(n) : 0;
    const Index end = bounds ? bounds.get<Index>(n + 1) : s_.tokens;
    if (n == 0 || !has("state-leak")) load_state(has("first-state-reused") ? 0 : n);
    const Index size = std::max<Index>(suspect_.chunk, 1);
    for (Index t = begin; t < end; t += size) {
      const Index count = std::min(size, end - t);
      in_last_chunk_ = t + count == end;
      if (has("tail-dropped") && count < size) break;
      if (has("state-not-carried") && t > begin) state_ = {keys_, values_};
      load_tokens(t, count, begin);
      suspect_.chunk > 0 ? chunk_step(t, count) : token_step(t);
      if (!has("state-in-bf16")) continue;
      for (Real& value : state_.values) value = stored(value, DType::bf16);
    }
    const MutableView final = results_.final_state.view().select(0, n).select(0, value_head_);
    for_each_in_state([&](Real& value, Index at) { final.set(value, 0, at); });
  }

  /// With the offset of each element in a head's memory.
  template <class Visit>
  void for_each_in_state(const Visit& visit) {
    const bool key_first = (c_.state_layout == StateLayout::kv) != has("transposed-state");
    for (Index i = 0; i < keys_; ++i) {
      for (Index j = 0; j < values_; ++j) {
        visit(state_(i, j), key_first ? i * values_ + j : j * keys_ + i);
      }
    }
  }

  void load_state(Index n) {
    state_ = {keys_, values_};
    if (!c_.initial_state || has("initial-state-ignored")) return;
    const View initial = c_.initial_state.view().select(0, n).select(0, value_head_);
    for_each_in_state([&](Real& value, Index at) { value = initial.get<Real>(0, at); });
  }

  void load_vector(Grid<Real>& to, Index i, const View& from, Index t, Index head, bool unit) {
    Real squares = Real(1e-6);
    for (Index d = 0; d < to.columns; ++d) {
      to(i, d) = from.get<Real>(row_, t, head, d);
      squares += to(i, d) * to(i, d);
    }
    for (Index d = 0; d < to.columns && unit; ++d) to(i, d) = factor(to(i, d) / std::sqrt(squares));
  }

  [[nodiscard]] Real gate(const View& values, Index t, Real otherwise, Index key = 0) const {
    if (!values) return otherwise;
    return values.get<Real>(row_, t, value_head_ % values.shape[2], values.rank() == 4 ? key : 0);
  }

  [[nodiscard]] Real log_decay(Index t, Index key, Index begin) const {
    if (has("decay-ignored") || (has("shifted-gate") && t == begin)) return 0;
    const Real g = gate(c_.log_decay, has("shifted-gate") ? t - 1 : t, 0, key);
    if (has("linear-gate")) return std::log(g);
    if (has("gate-base-2")) return g * std::log(Real(2));
    return has("gate-sum-in-f32") ? g : std::max(g, Real(sizeof(Real) == 4 ? -87 : -700));
  }

  void load_tokens(Index first, Index count, Index begin) {
    const bool unit = c_.l2norm != (has("missing-l2norm") || has("unexpected-l2norm"));
    const Index query_head = serving(head_, s_.output_heads(), s_.query_heads);
    for (Index i = 0, t = first; i < count; ++i, ++t) {
      load_vector(q_, i, c_.q, t, query_head, unit);
      load_vector(k_, i, c_.k, t, serving(value_head_, s_.value_heads, s_.key_heads), unit);
      load_vector(v_, i, c_.v, t, value_head_, false);
      beta_(i, 0) = has("beta-ignored") ? 1 : gate(c_.beta, t, 1);
      Real lambda = has("lambda-ignored") ? 0 : gate(c_.lambda, t, 0);
      if (has("scale-inside-x")) lambda *= scale_;
      if (has("lambda-sign")) lambda = -lambda;
      const bool erases = c_.rule != Rule::linear && !has("missing-erase");
      for (Index d = 0; d < keys_; ++d) {
        x_(i, d) = erases ? factor(k_(i, d) + lambda * q_(i, d)) : 0;
        if (has("write-along-x")) k_(i, d) = x_(i, d);
        // Summed in double, unless that is the bug.
        sums_(i, d) = (i > 0 ? sums_(i - 1, d) : 0) + log_decay(t, d, begin);
        if (has("gate-sum-in-f32")) sums_(i, d) = float(sums_(i, d));
      }
      if (!c_.x || has("x-ignored")) continue;
      load_vector(x_, i, c_.x, t, serving(value_head_, s_.value_heads, c_.x.shape()[2]), false);
    }
  }

  void token_step(Index t) {
    std::vector<Real> alpha;
    for (Index d = 0; d < keys_; ++d) alpha.push_back(std::exp(Real(sums_(0, d))));
    const bool late = has("decay-after-write");
    const bool undecayed = late || has("undecayed-prediction");
    const bool early = has("read-before-write");
    const Real erasure = has("beta-on-value-only") ? 1 : beta_(0, 0);
    for (Index j = 0; j < values_; ++j) {
      Real predicted = 0;
      Real out = 0;
      for (Index d = 0; d < keys_; ++d) {
        predicted += x_(0, d) * state_(d, j) * (undecayed ? 1 : alpha.data()[d]);
      }
      const Real z = beta_(0, 0) * v_(0, j) - erasure * predicted;
      for (Index d = 0; d < keys_; ++d) {
        const Real before = state_(d, j);
        state_(d, j) = alpha.data()[d] * before + k_(0, d) * z * (late ? alpha.data()[d] : 1);
        out += q_(0, d) * (early ? before : state_(d, j));
      }
      results_.out.view().set(scale_ * out, row_, t, head_, j);
    }
  }

  /// Σ a_i b_j exp(G_i − G_j).
  Real score(Grid<Real>& a, Grid<Real>& b, Index i, Index j, bool ratios) {
    Real sum = 0;
    for (Index d = 0; d < keys_; ++d) {
      sum += a(i, d) * b(j, d) * (ratios ? std::exp(Real(sums_(i, d) - sums_(j, d))) : 1);
    }
    return sum;
  }

  /// Row i of a times the entering state, decayed up to token i.
  Grid<Real> from_state(Grid<Real>& a, Index count) {
    Grid<Real> product(count, values_);
    Grid<Real> entering = state_;
    for (Real& value : entering.values) value = factor(value);
    for (Index i = 0; i < count; ++i) {
      for (Index d = 0; d < keys_; ++d) {
        const Real weight = factor(a(i, d) * std::exp(Real(sums_(i, d))));
        for (Index j = 0; j < values_; ++j) product(i, j) += weight * entering(d, j);
      }
    }
    return product;
  }

  /// (I + A)⁻¹ times `right`.
  Grid<Real> substitute(Grid<Real> right, Index count) {
    const Real sign = has("missing-solve") ? 0 : (has("solve-sign") ? -1 : 1);
    const bool ratios = !has("missing-ratios-in-solve");
    const bool swapped = has("transposed-gram");
    for (Index i = 0; i < count; ++i) {
      for (Index m = has("inverse-cut-short") ? i / 8 * 8 : 0; m < i; ++m) {
        const Real a = sign * beta_(has("a-beta-index") ? m : i, 0) *
                       score(swapped ? k_ : x_, swapped ? x_ : k_, i, m, ratios);
        for (Index j = 0; j < right.columns; ++j) right(i, j) -= a * right(m, j);
      }
    }
    return right;
  }

  Grid<Real> writes(Index count) {
    Grid<Real> right = from_state(x_, count);
    Grid<Real> identity(count, count);
    for (Index i = 0; i < count; ++i) {
      identity(i, i) = 1;
      for (Index j = 0; j < values_; ++j) right(i, j) = beta_(i, 0) * (v_(i, j) - right(i, j));
    }
    if (!suspect_.inverse) return substitute(right, count);
    Grid<Real> inverse = substitute(identity, count);
    Grid<Real> z(count, values_);
    for (Index i = 0; i < count; ++i) {
      for (Index m = 0; m <= i; ++m) {
        for (Index j = 0; j < values_; ++j) z(i, j) += factor(inverse(i, m)) * factor(right(m, j));
      }
    }
    return z;
  }

  void chunk_step(Index first, Index count) {
    Grid<Real> z = writes(count);
    for (Real& value : z.values) value = factor(value);
    Grid<Real> out = from_state(q_, count);
    for (Real& value : out.values)
      value *= has("qs-scale-missing") ? 1 / scale_ : (has("qs-too-small") ? Real(0.8) : 1);
    const bool ratios = !has("missing-decay-ratios");
    const Index diagonal = has("read-before-write") ? 0 : 1;
    const MutableView target = results_.out;
    for (Index i = 0; i < count; ++i) {
      for (Index m = 0; m < i + diagonal; ++m) {
        const Real p = factor(score(q_, k_, i, m, ratios));
        for (Index j = 0; j < values_; ++j) out(i, j) += p * z(m, j);
      }
      for (Index j = 0; j < values_; ++j) target.set(scale_ * out(i, j), row_, first + i, head_, j);
    }
    for (Index d = 0; d < keys_; ++d) {
      const double total = sums_(count - 1, d);
      const double carried =
          has("carry-decay-index") ? sums_(std::max<Index>(count - 2, 0), d) : total;
      for (Index j = 0; j < values_; ++j) state_(d, j) *= std::exp(Real(carried));
      for (Index m = 0; m < count; ++m) {
        const Real key = factor(k_(m, d) * std::exp(Real(total - sums_(m, d))));
        for (Index j = 0; j < values_; ++j) state_(d, j) += key * z(m, j);
      }
    }
  }

  const Suspect& suspect_;
  std::set<std::string> bugs_ = split(suspect_.bug);
  bool in_last_chunk_ = false;
  const Case& c_;
  Shape s_;
  Index head_;
  Results& results_;
  Index value_head_ = serving(head_, s_.output_heads(), s_.value_heads);
  Index keys_ = s_.key_dim, values_ = s_.value_dim, rows_ = suspect_.chunk + 1, row_ = 0;
  Real scale_ = 1;
  Grid<Real> state_{keys_, values_}, q_{rows_, keys_}, k_ = q_, x_ = q_, v_{rows_, values_},
                                                       beta_{rows_, 1};
  Grid<double> sums_{rows_, keys_};
};

}  // namespace

Results Suspect::operator()(const Case& c) const {
  const bool wide = c.v.dtype() == DType::f64;
  Results results = c.blank_results(c.v.dtype(), wide ? DType::f64 : DType::f32);
  for (Index head = 0; head < c.shape().output_heads(); ++head) {
    if (wide) {
      SuspectHead<double>(*this, c, head, results);
    } else {
      SuspectHead<float>(*this, c, head, results);
    }
  }
  return results;
}

}  // namespace qdelta::test
