// The paper's chunk form equals the recurrence once it is corrected, and not before.
#include "qdelta/reference/chunk.hpp"
#include "qdelta/reference/paper.hpp"
#include "theory/property.hpp"
#include "theory/rational.hpp"

namespace qdelta::test {
namespace {

using reference::Head;
using reference::Matrix;
using reference::Misprints;

/// A head and the state that it starts from.
template <class Scalar>
struct Run {
  Head<Scalar> head;
  Matrix<Scalar> state;

  /// The outputs, with the final state below them.
  template <class Form>
  [[nodiscard]] Matrix<Scalar> by(const Form& form) const {
    Matrix<Scalar> final = state;
    Matrix<Scalar> all = form(head, final);
    all.conservativeResize(all.rows() + final.rows(), Eigen::NoChange);
    all.bottomRows(final.rows()) = final;
    return all;
  }
  [[nodiscard]] Matrix<Scalar> recurrent() const { return by(reference::recurrent<Scalar>); }
  [[nodiscard]] Matrix<Scalar> paper(Index size, const Misprints& misprints = {}) const {
    return by([&](auto& h, auto& s) { return reference::paper_chunked(h, s, size, misprints); });
  }
  [[nodiscard]] Matrix<Scalar> ours(Index size) const {
    return by([&](auto& h, auto& s) { return reference::chunked(h, s, size); });
  }
};

/// Q-Delta with one decay per head. `entry` draws from the vectors' range, `gate` from (0, 1).
template <class Scalar, class Entry, class Gate>
Run<Scalar> draw_run(Index tokens, Index keys, Index values, Entry entry, Gate gate) {
  const auto draw = [](Index rows, Index columns, auto& from) {
    Matrix<Scalar> matrix(rows, columns);
    for (Index i = 0; i < matrix.size(); ++i) matrix(i) = from();
    return matrix;
  };
  Head<Scalar> h;
  h.q = draw(tokens, keys, entry);
  h.k = draw(tokens, keys, entry);
  h.v = draw(tokens, values, entry);
  h.x = h.k + draw(tokens, 1, gate).replicate(1, keys).cwiseProduct(h.q);
  h.alpha = draw(tokens, 1, gate).replicate(1, keys);
  h.beta = draw(tokens, 1, gate);
  h.scale = gate();
  return {h, draw(keys, values, entry)};
}

Run<double> real_run(Random& random, Index tokens, Index keys, Index values) {
  return draw_run<double>(
      tokens, keys, values, [&] { return random.uniform(-0.5, 0.5); },
      [&] { return random.uniform(0.5, 0.9); });
}

/// K = 2 and V = 1 from a zero state, with β = 1, no decay and v = 1.
Run<Rational> two_tokens(const Matrix<Rational>& q, const Matrix<Rational>& k, Rational lambda) {
  using M = Matrix<Rational>;
  return {{q, k, M::Ones(2, 1), k + lambda * q, M::Ones(2, 2), M::Ones(2, 1)}, M::Zero(2, 1)};
}

Matrix<Rational> rows(Rational a, Rational b, Rational c, Rational d) {
  return (Matrix<Rational>(2, 2) << a, b, c, d).finished();
}

double distance(const Matrix<double>& got, const Matrix<double>& want) {
  return (got - want).norm() / want.norm();
}

TEST_CASE("the corrected chunk form equals the recurrence to rounding") {
  for_rounds(30, [](Random& random) {
    const Index tokens = random.integer(1, 50);
    const Index keys = random.integer(1, 8);
    const Run<double> run = real_run(random, tokens, keys, random.integer(1, 8));
    const Index size = random.integer(1, 20);
    REQUIRE(distance(run.paper(size), run.recurrent()) < 1e-13);
    REQUIRE(distance(run.ours(size), run.recurrent()) < 1e-13);
  });
}

TEST_CASE("the corrected chunk form equals the recurrence exactly on rational numbers") {
  for_rounds(30, [](Random& random) {
    const Index tokens = random.integer(1, 7);
    const Index keys = random.integer(1, 3);
    const Run<Rational> run = draw_run<Rational>(
        tokens, keys, random.integer(1, 3), [&] { return Rational(random.integer(-3, 3), 3); },
        [&] { return Rational(random.integer(1, 4), 5); });
    const Index size = random.integer(1, 7);
    REQUIRE(bool(run.paper(size) == run.recurrent()));
    REQUIRE(bool(run.ours(size) == run.recurrent()));
  });
}

TEST_CASE("each misprint, taken as printed, differs from the recurrence") {
  for_rounds(20, [](Random& random) {
    const Index dim = random.integer(4, 8);
    const Run<double> run = real_run(random, random.integer(8, 40), dim, dim);
    const Index size = random.integer(4, 20);
    const Matrix<double> right = run.recurrent();
    REQUIRE(distance(run.paper(size, {.transposed_gram = true}), right) > 1e-3);
    for (const Misprints eq26 :
         {Misprints{.missing_decay_ratios = true}, Misprints{.untransposed_state = true}}) {
      const Matrix<double> printed = run.paper(size, eq26);
      REQUIRE(distance(printed, right) > 1e-3);
      REQUIRE(distance(printed.bottomRows(dim), right.bottomRows(dim)) < 1e-13);
    }
  });
}

TEST_CASE("the misprints hide where lambda = 0 and where there is no decay") {
  for_rounds(5, [](Random& random) {
    Run<double> run = real_run(random, 20, 4, 3);
    run.head.x = run.head.k;
    REQUIRE(distance(run.paper(8, {.transposed_gram = true}), run.recurrent()) < 1e-13);
    run.head.alpha.setOnes();
    REQUIRE(distance(run.paper(8, {.missing_decay_ratios = true}), run.recurrent()) < 1e-13);
  });
}

TEST_CASE("the counterexamples of the errata") {
  const Rational half(1, 2);
  Run<Rational> run = two_tokens(rows(0, 1, 0, 1), rows(1, 0, 0, 1), half);
  CHECK(bool(run.recurrent()(1) == 1));
  CHECK(bool(run.paper(2, {.transposed_gram = true})(1) == half));

  run = two_tokens(rows(1, 0, 1, 0), rows(1, 0, 0, 1), 0);
  run.head.alpha *= half;
  CHECK(bool(run.recurrent()(1) == half));
  CHECK(bool(run.paper(2, {.missing_decay_ratios = true})(1) == 1));
}

TEST_CASE("the paper's form refuses what it does not cover") {
  Random random(seed());
  Run<double> run = real_run(random, 4, 3, 2);
  CHECK_THROWS_WITH(run.paper(2, {.untransposed_state = true}), contains("K = V"));
  CHECK_THROWS_WITH(run.paper(0), contains("chunk: expected 1 or more"));
  run.head.alpha(1, 1) = 1;
  CHECK_THROWS_WITH(run.paper(2), contains("one decay per head"));
}

}  // namespace
}  // namespace qdelta::test
