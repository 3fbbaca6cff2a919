// The mistakes within a chunk, as a family: for each term of the chunk equations, each factor that
// is missing, extra or on the wrong index, each mask that is off, and each inverse cut short.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "qdelta/check/detail/chunk_form.hpp"
#include "qdelta/check/detail/mistakes.hpp"
#include "qdelta/core/problem.hpp"

namespace qdelta::detail::checker {

struct ChunkFault {
  std::string name, term, explanation, remedy;
  std::function<void(ChunkForm&)> apply;
  bool common = false;  ///< it is tried at unusual chunk sizes too
};

/// Those that a call leaves room for. Of several that give the same numbers, the first is named.
class ChunkFaults {
 public:
  explicit ChunkFaults(const Problem& problem)
      : decays_(problem.decay != Decay::none),
        erases_(problem.x_kind != XKind::none),
        own_x_(erases_ && problem.x_kind != XKind::key),
        has_beta_(problem.beta) {
    add_common(problem.shape.key_dim == problem.shape.value_dim);
    add_output();
    add_state_update();
    if (erases_) add_system(problem.x_kind == XKind::key_and_query);
    if (erases_) add_inverse();
    add_writes(problem.decay == Decay::per_head);
    if (decays_) add_sums();
    if (decays_) add_ratios();
    add_padded();
  }

  std::vector<ChunkFault> all;

 private:
  using Change = std::function<void(ChunkForm&)>;
  using Field = Operand ChunkForm::*;

  struct Term {
    const char* prefix;  ///< of the names of its faults
    const char* symbol;
    const char* equation;
  };
  static constexpr Term kA{"a", "A", "A[i][j] = beta[i] exp(G[i] - G[j]) x[i].k[j] for j < i"},
      kT{"inverse", "T", "T = (I + A)^-1 over the whole chunk, by forward substitution"},
      kW{"w", "W", "W = T R, where R[j] = beta[j] exp(G[j]) x[j]"},
      kU{"u", "U", "U = T R, where R[j] = beta[j] v[j]"},
      kZ{"z", "Z", "Z = U - W S, for the state S that enters the chunk"},
      kP{"p", "P",
         "the output has scale P Z, where P[i][j] = exp(G[i] - G[j]) q[i].k[j] for j <= i"},
      kQ{"qs", "QS",
         "the output has scale exp(G[i]) q[i] S, for the state S that enters the chunk"},
      kK{"kz", "KZ", "the state gains the sum of exp(G[last] - G[j]) k[j] z[j]'"},
      kS{"carry", "carry", "the state that enters a chunk is multiplied by exp(G[last])"},
      kG{"gate-sum", "G", "G[i] = g[0] + ... + g[i], from the chunk's first token"};

  void add(const Term& term, const std::string& name, const std::string& what, Change change) {
    all.push_back(
        {term.prefix + ("-" + name), term.symbol, what, term.equation, std::move(change)});
  }

  /// One that has a name of its own.
  void add(const Mistake& mistake, const char* term, Change change) {
    all.push_back({mistake.name, term, mistake.explanation, mistake.remedy, std::move(change)});
  }

  template <class Value>
  static Change setting(Value ChunkForm::*field, std::type_identity_t<Value> value) {
    return [=](ChunkForm& f) { f.*field = value; };
  }
  template <class Value>
  static Change setting(Field operand, Value Operand::*field, std::type_identity_t<Value> value) {
    return [=](ChunkForm& f) { (f.*operand).*field = value; };
  }
  static Change both(const Change& first, const Change& second) {
    return [=](ChunkForm& f) { first(f), second(f); };
  }
  static Change decaying(Field operand, Exponent e) { return setting(operand, &Operand::decay, e); }
  static Change undecayed(Field rows, Field columns) {
    return both(decaying(rows, {}), decaying(columns, {}));
  }

  static std::string has(const Term& term, const std::string& what) {
    return term.symbol + (" has " + what);
  }

  void add_common(bool square) {
    using F = ChunkForm;
    const Change in_a = undecayed(&F::a_rows, &F::a_columns);
    const Change in_p = undecayed(&F::p_rows, &F::p_columns);
    const Change in_k = decaying(&F::k_hat, {});
    if (own_x_) {
      add(kTransposedGram, "A",
          both(setting(&F::a_rows, &Operand::vectors, &Head::k),
               setting(&F::a_columns, &Operand::vectors, &Head::x)));
    }
    if (decays_) {
      add(kMissingOutputRatios, "P", in_p);
      if (erases_) add(kMissingRatios, "A", in_a);
      if (erases_) add(kMissingRatios, "A, P", both(in_a, in_p));
      add(kMissingRatios, "KZ", in_k);
      add(kMissingRatios, "A, P, KZ", both(both(in_a, in_p), in_k));
    }
    const Change transposed = setting(&F::output_reads, StateRead::transposed);
    if (square) add(kTransposedRead, "QS", transposed);
    if (square && decays_) add(kTransposedRead, "QS, P", both(transposed, in_p));
    if (erases_) add(kMissingSolve, "T", setting(&F::a_rows, &Operand::factor, 0));
    if (erases_) add(kSolveSign, "A", setting(&F::a_rows, &Operand::factor, -1));
    for (ChunkFault& fault : all) fault.common = true;
  }

  /// Of A or P, which have exp(G_i − G_j).
  void add_pair_decays(const Term& term, Field rows, Field columns) {
    if (!decays_) return;
    const auto add_as = [&](const char* name, const char* text, Exponent row, Exponent column) {
      add(term, name, has(term, text), both(decaying(rows, row), decaying(columns, column)));
    };
    add_as("decay-index", "exp(G[i-1] - G[j])", {.previous = 1}, {.own = -1});
    add_as("decay-index", "exp(G[i] - G[j-1])", {.own = 1}, {.previous = -1});
    add_as("decay-index", "exp(G[i-1] - G[j-1])", {.previous = 1}, {.previous = -1});
    add_as("decay-index", "exp(G[i]) alone", {.own = 1}, {});
    add_as("decay-index", "exp(-G[j]) alone", {}, {.own = -1});
    add_as("decay-index", "exp(G[j]) alone", {}, {.own = 1});
    add_as("decay-index", "exp(G[last] - G[j])", {}, {.own = -1, .last = 1});
    add_as("decay-index", "exp(g[i] - g[j])", {1, -1}, {-1, 1});
    add_as("decay-sign", "exp(G[j] - G[i])", {.own = -1}, {.own = 1});
    add_as("decay-sign", "exp(G[i] + G[j])", {.own = 1}, {.own = 1});
    add_as("decay-twice", "its decay twice", {.own = 2}, {.own = -2});
    add_as("decay-twice", "exp(G[i]) twice", {.own = 2}, {.own = -1});
  }

  /// Of W or Q S, which have exp(G_i).
  void add_row_decays(const Term& term, Field rows) {
    if (!decays_) return;
    add(term, "decay-missing", has(term, "no decay"), decaying(rows, {}));
    add(term, "decay-index", has(term, "exp(G[i-1])"), decaying(rows, {.previous = 1}));
    add(term, "decay-index", has(term, "exp(G[last])"), decaying(rows, {.last = 1}));
    add(term, "decay-index", has(term, "exp(g[i])"), decaying(rows, {1, -1}));
    add(term, "decay-index", has(term, "exp(G[last] - G[i])"), decaying(rows, {-1, 0, 1}));
    add(term, "decay-sign", has(term, "exp(-G[i])"), decaying(rows, {.own = -1}));
    add(term, "decay-twice", has(term, "its decay twice"), decaying(rows, {.own = 2}));
  }

  /// β, the scale and the sign, for a term that should have the powers in `right`.
  void add_factors(const Term& term, Field field) {
    const Operand right = ChunkForm{}.*field;
    const auto add_powers = [&](const std::string& factor, int Operand::*power) {
      const int due = right.*power;
      if (due > 0)
        add(term, factor + "-missing", has(term, "no " + factor), setting(field, power, 0));
      add(term, factor + "-extra", has(term, factor + " once too often"),
          setting(field, power, due + 1));
    };
    if (has_beta_) add_powers("beta", &Operand::beta);
    add_powers("scale", &Operand::scale);
    add(term, "missing", term.symbol + std::string(" is left out"),
        setting(field, &Operand::factor, 0));
    add(term, "sign", has(term, "the wrong sign"), setting(field, &Operand::factor, -1));
  }

  void add_vectors(const Term& term, Field field) {
    const std::pair<Mat Head::*, const char*> choices[] = {
        {&Head::k, "k"}, {&Head::q, "q"}, {&Head::x, "x"}};
    for (const auto& [vectors, letter] : choices) {
      const Mat Head::*right = (ChunkForm{}.*field).vectors;
      const bool same = vectors == right || (!own_x_ && vectors != &Head::q && right != &Head::q);
      if (same || (vectors == &Head::x && !own_x_)) continue;
      add(term, "wrong-vector", has(term, letter + std::string(" in the place of another vector")),
          setting(field, &Operand::vectors, vectors));
    }
  }

  void add_unsolved_writes(const Term& term, Writes ChunkForm::*field) {
    if (!erases_) return;
    add(term, "wrong-writes", has(term, "U for Z"), setting(field, Writes::u));
    add(term, "wrong-writes", has(term, "V for Z"), setting(field, Writes::v));
    add(term, "wrong-writes", has(term, "beta V for Z"), setting(field, Writes::beta_v));
  }

  void add_output() {
    using F = ChunkForm;
    add(kReadBeforeWrite, "P", setting(&F::p_mask, -1));
    add(kP, "mask", "P keeps j = i + 1 too", setting(&F::p_mask, 1));
    add(kP, "mask", "P has no mask", setting(&F::p_mask, Index{1} << 30));
    add_pair_decays(kP, &F::p_rows, &F::p_columns);
    add_factors(kP, &F::p_rows);
    if (has_beta_)
      add(kP, "beta-extra", "P has beta[j]", setting(&F::p_columns, &Operand::beta, 1));
    add_vectors(kP, &F::p_rows);
    add_vectors(kP, &F::p_columns);
    add(kP, "transposed", "P has k[i].q[j]",
        both(setting(&F::p_rows, &Operand::vectors, &Head::k),
             setting(&F::p_columns, &Operand::vectors, &Head::q)));
    add_unsolved_writes(kP, &F::p_writes);
    add_row_decays(kQ, &F::q_bar);
    add_factors(kQ, &F::q_bar);
    add_vectors(kQ, &F::q_bar);
    add(kQ, "wrong-state", "the output reads the state that leaves the chunk",
        setting(&F::output_reads, StateRead::leaving));
    if (!decays_) return;
    add(kQ, "wrong-state", "the output reads the state after its decay over the chunk",
        setting(&F::output_reads, StateRead::decayed));
  }

  void add_state_update() {
    using F = ChunkForm;
    add_factors(kK, &F::k_hat);
    add_vectors(kK, &F::k_hat);
    add_unsolved_writes(kK, &F::k_writes);
    add(kS, "missing", "the state that enters a chunk is dropped from the one that leaves it",
        setting(&F::gamma, &Operand::factor, 0));
    if (!decays_) return;
    const auto add_key = [&](const char* name, const char* text, Exponent e) {
      add(kK, name, has(kK, text), decaying(&F::k_hat, e));
    };
    add_key("decay-index", "exp(G[last] - G[j-1])", {.previous = -1, .last = 1});
    add_key("decay-index", "exp(G[last-1] - G[j])", {.own = -1, .before_last = 1});
    add_key("decay-index", "exp(G[last-1] - G[j-1])", {.previous = -1, .before_last = 1});
    add_key("decay-index", "exp(G[j])", {.own = 1});
    add_key("decay-index", "exp(G[last])", {.last = 1});
    add_key("decay-index", "exp(-G[j])", {.own = -1});
    add_key("decay-sign", "exp(G[j] - G[last])", {.own = 1, .last = -1});
    add_key("decay-twice", "its decay twice", {.own = -2, .last = 2});
    add_key("decay-twice", "exp(G[last]) twice", {.own = -1, .last = 2});
    const auto add_carry = [&](const char* name, const char* text, Exponent e) {
      add(kS, name, std::string("the entering state is multiplied by ") + text,
          decaying(&F::gamma, e));
    };
    add_carry("decay-missing", "1", {});
    add_carry("decay-index", "exp(G[last-1])", {.before_last = 1});
    add_carry("decay-index", "exp(g[last])", {.last = 1, .before_last = -1});
    add_carry("decay-index", "exp(G[0])", {.own = 1});
    add_carry("decay-index", "exp(G[last] - G[0])", {.own = -1, .last = 1});
    add_carry("decay-sign", "exp(-G[last])", {.last = -1});
    add_carry("decay-twice", "exp(2 G[last])", {.last = 2});
    add(kG, "last-index", "the state's update takes G[last-1] for G[last]",
        both(decaying(&F::gamma, {.before_last = 1}), decaying(&F::k_hat, {-1, 0, 0, 1})));
    add(kG, "last-index", "the state's update takes 0 for G[last], as from padding",
        both(decaying(&F::gamma, {}), decaying(&F::k_hat, {.own = -1})));
  }

  void add_system(bool has_lambda) {
    using F = ChunkForm;
    add(kA, "mask", "A keeps its diagonal", setting(&F::a_mask, 0));
    add(kA, "mask", "A keeps its diagonal",
        both(setting(&F::a_mask, 0), setting(&F::inverse, Inverse::in_place)));
    add(kA, "mask", "A lacks j = i - 1", setting(&F::a_mask, -2));
    add_pair_decays(kA, &F::a_rows, &F::a_columns);
    add_factors(kA, &F::a_rows);
    add_vectors(kA, &F::a_rows);
    add_vectors(kA, &F::a_columns);
    const Change on_column = setting(&F::a_columns, &Operand::beta, 1);
    add(kA, "beta-index", "A has beta[j] for beta[i]",
        both(setting(&F::a_rows, &Operand::beta, 0), on_column));
    add(kA, "beta-extra", "A has beta[j] as well as beta[i]", on_column);
    if (!has_lambda) return;
    add(kA, "lambda-index", "A has lambda[j] for the lambda[i] in x[i]",
        setting(&F::lambda_on_columns, true));
  }

  void add_inverse() {
    using F = ChunkForm;
    for (const Index order : {1, 2, 3, 4, 5, 6, 7, 8, 15, 16, 31}) {
      add(kT, "cut-short", "T is the series I - A + A^2 ..., up to A^" + std::to_string(order),
          both(setting(&F::inverse, Inverse::series), setting(&F::order, order)));
    }
    for (const Index order : {16, 32, 8, 4}) {
      add(kT, "cut-short", "T has only its diagonal blocks of " + std::to_string(order),
          both(setting(&F::inverse, Inverse::blocks), setting(&F::order, order)));
    }
    add(kT, "cut-short", "T is I + A",
        both(both(setting(&F::inverse, Inverse::series), setting(&F::order, 1)),
             setting(&F::a_rows, &Operand::factor, -1)));
    add(kT, "cut-short", "the substitution for T stops before the last row",
        setting(&F::inverse, Inverse::no_last_row));
    add(kT, "diagonal-missing", "T lacks its ones", setting(&F::inverse, Inverse::no_identity));
    add(kT, "transposed", "T is transposed", setting(&F::inverse, Inverse::transposed));
  }

  void add_writes(bool one_decay) {
    using F = ChunkForm;
    const auto after_t = [](Field before, Field after) {
      return both(setting(before, &Operand::beta, 0), setting(after, &Operand::beta, 1));
    };
    add_factors(kU, &F::u);
    if (one_decay) add(kU, "decay-extra", "U has exp(G[j])", decaying(&F::u, {.own = 1}));
    if (!erases_) return;
    add_row_decays(kW, &F::w);
    add_factors(kW, &F::w);
    add_vectors(kW, &F::w);
    const Change in_w = after_t(&F::w, &F::after_w);
    const Change in_u = after_t(&F::u, &F::after_u);
    add(kW, "beta-index", "W has beta after T, on its rows", in_w);
    add(kU, "beta-index", "U has beta after T, on its rows", in_u);
    add(kZ, "beta-index", "W and U have beta after T, on their rows", both(in_w, in_u));
    add(kZ, "beta-missing", "W and U have no beta",
        both(setting(&F::w, &Operand::beta, 0), setting(&F::u, &Operand::beta, 0)));
    add(kZ, "beta-extra", "Z is multiplied by beta again",
        both(setting(&F::after_w, &Operand::beta, 1), setting(&F::after_u, &Operand::beta, 1)));
    add(kW, "inverse-missing", "W is not multiplied by T", setting(&F::t_in_w, false));
    add(kU, "inverse-missing", "U is not multiplied by T", setting(&F::t_in_u, false));
    if (!decays_) return;
    add(kW, "wrong-state", "W multiplies the state after its decay over the chunk",
        setting(&F::w_reads, StateRead::decayed));
    if (!one_decay) return;
    add(kW, "decay-index", "W has exp(G[i]) after T, on its rows",
        both(decaying(&F::w, {}), decaying(&F::after_w, {.own = 1})));
    add(kW, "decay-twice", "W has exp(G) both before and after T",
        decaying(&F::after_w, {.own = 1}));
  }

  void add_sums() {
    const auto add_sum = [&](const char* name, const char* what, GateSum sum) {
      add(kG, name, what, setting(&ChunkForm::sum, sum));
    };
    add_sum("exclusive", "G[i] lacks the token's own g", GateSum::exclusive);
    add_sum("missing", "it takes g itself for the running sum G", GateSum::none);
    add_sum("reversed", "G is summed from the chunk's end", GateSum::reversed);
    add_sum("not-reset", "G runs on from the chunks before", GateSum::from_sequence_start);
  }

  void add_ratios() {
    for (const double epsilon : {1e-6, 1e-8, 1e-10, 1e-12, 1e-20}) {
      add(kRatioEpsilon, "A, P, KZ", [=](ChunkForm& f) {
        for (Operand* o : {&f.a_columns, &f.p_columns, &f.k_hat}) o->decay.epsilon = epsilon;
      });
    }
  }

  /// A fault at the end of a chunk has another effect if a partial chunk is padded.
  void add_padded() {
    for (ChunkFault fault : std::vector(all)) {
      ChunkForm f;
      fault.apply(f);
      const bool at_the_end = f.gamma.decay.before_last != 0 || f.k_hat.decay.before_last != 0 ||
                              f.inverse == Inverse::no_last_row || f.sum == GateSum::exclusive ||
                              f.sum == GateSum::none;
      if (!at_the_end) continue;
      fault.apply = both(fault.apply, setting(&ChunkForm::padding, Padding::zeros));
      all.push_back(std::move(fault));
    }
  }

  bool decays_, erases_, own_x_, has_beta_;
};

}  // namespace qdelta::detail::checker
