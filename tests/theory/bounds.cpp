// Lemma 3.1, Theorem 3.2 and the growth of the state, as the trace measures them.
#include <cmath>
#include <limits>

#include "qdelta/theory/summary.hpp"
#include "qdelta/theory/tracer.hpp"
#include "theory/property.hpp"

namespace qdelta::test {
namespace {

Trace trace_of(const Case& c) { return trace(c.inputs(), c.states()); }
double at(const Tensor& values, Index t) { return values.view().get(0, t, 0); }
Approx about(double value) { return Approx(value).epsilon(1e-10).margin(1e-12); }

/// K = 2 and V = 1, with v = 1 and α = 1. Even tokens have k = (1, 0) and q = (0, 1), and odd ones
/// the same pair turned to k = (cosine, sine), with q mirrored if it is turned at all.
Case planar(Index tokens, double beta, double lambda, double cosine = 1, double sine = 0) {
  const auto constant = [&](const Dims& shape, double value) {
    Tensor tensor(shape, DType::f64);
    fill(tensor, value);
    return tensor;
  };
  const Dims gate{1, tokens, 1};
  Case c{constant(gate.with(3, 2), 0), constant(gate.with(3, 2), 0),
         constant(gate.with(3, 1), 1), constant(gate, 0),
         constant(gate, beta),         constant(gate, lambda)};
  for (Index t = 0; t < tokens; ++t) {
    const bool turned = t % 2 == 1 && sine != 0;
    c.k.view().set(turned ? cosine : 1, 0, t, 0, 0);
    c.k.view().set(turned ? sine : 0, 0, t, 0, 1);
    c.q.view().set(turned ? sine : 0, 0, t, 0, 0);
    c.q.view().set(turned ? -cosine : 1, 0, t, 0, 1);
  }
  return c;
}

TEST_CASE("the worked example") {
  Case c = planar(1, 0.5, 0.5);
  fill(c.v, 3);
  const std::array start{1.0, 2.0};
  c.initial_state = Tensor(view(start, {1, 1, 2, 1}));
  const Trace t = trace_of(c);
  CHECK(at(t.beta_a, 0) == 0.5);
  CHECK(at(t.error_before, 0) == 1);
  CHECK(at(t.error_after, 0) == 0.5);
  CHECK(at(t.state_norm, 0) == 2.5);
  CHECK(at(t.cosine, 0) == 1);
}

TEST_CASE("Lemma 3.1: a write multiplies the error by 1 - beta a") {
  for_rounds(30, [](Random& random) {
    Case c = generate(one_head(random, any_decay(random)));
    c.beta = random.uniform(c.beta.shape(), -0.5, 2.5);
    const Trace trace = trace_of(c);
    for (Index t = 0; t < c.shape().tokens; ++t) {
      const double expected = std::abs(1 - at(trace.beta_a, t)) * at(trace.error_before, t);
      REQUIRE(std::abs(at(trace.error_after, t) - expected) <= at(trace.slack, t));
    }
  });
}

TEST_CASE("Lemma 3.1: the error contracts exactly for 0 < beta a < 2") {
  for_rounds(10, [](Random& random) {
    Recipe recipe = one_head(random, Decay::per_head);
    recipe.tokens = 1;
    Case c = generate(recipe);
    const double a = at(trace_of(c).beta_a, 0) / at(c.beta, 0);
    for (const double edge : {0.0, 2.0}) {
      for (const double side : {-1e-6, 1e-6}) {
        fill(c.beta, (edge + side) / a);
        const Trace trace = trace_of(c);
        const bool inside = (edge == 0) == (side > 0);
        REQUIRE((at(trace.error_after, 0) < at(trace.error_before, 0)) == inside);
        REQUIRE((at(trace.contracts, 0) == 1) == inside);
      }
    }
  });
  for (const double edge : {0.0, 2.0}) {
    const Trace trace = trace_of(planar(1, edge, 0.5));
    CHECK(at(trace.error_after, 0) == at(trace.error_before, 0));
    CHECK(at(trace.contracts, 0) == 0);
  }
}

TEST_CASE("Lemma 3.1: for unit q and k, a lies in [1 - lambda, 1 + lambda], ends included") {
  for_rounds(20, [](Random& random) {
    Case c = generate(one_head(random, Decay::none));
    fill(c.beta, 1);
    const Trace any = trace_of(c);
    c.q = c.k;
    const Trace along = trace_of(c);
    for (double& value : c.q.elements<double>()) value = -value;
    const Trace against = trace_of(c);
    for (Index t = 0; t < c.shape().tokens; ++t) {
      REQUIRE(std::abs(at(any.beta_a, t) - 1) <= at(c.lambda, t) + 1e-15);
      REQUIRE(at(along.beta_a, t) == about(1 + at(c.lambda, t)));
      REQUIRE(at(against.beta_a, t) == about(1 - at(c.lambda, t)));
    }
  });
}

TEST_CASE("Theorem 3.2: the error is under the running bound, and that under the closed one") {
  for_rounds(40, [](Random& random) {
    const Decay decay = any_decay(random);
    const Case c = generate(one_head(random, decay));
    const Trace trace = trace_of(c);
    for (Index t = 0; t < c.shape().tokens; ++t) {
      REQUIRE(at(trace.error_after, t) <= at(trace.running_bound, t) + at(trace.slack, t));
      REQUIRE(at(trace.running_bound, t) <= at(trace.closed_bound, t) * (1 + 1e-12));
      REQUIRE(std::isfinite(at(trace.closed_bound, t)));
      REQUIRE(at(trace.slack, t) < 1e-11);
      if (decay == Decay::none) REQUIRE(at(trace.gated_drift, t) == at(trace.drift, t));
    }
  });
}

TEST_CASE("Theorem 3.2: a target that moves at a steady pace attains the bound") {
  for_rounds(10, [](Random& random) {
    const double rho = random.uniform(0.05, 0.95);
    const double pace = random.uniform(0.1, 2);
    Case c = planar(800, 1 - rho, 0.5);
    for (Index t = 0; t < 800; ++t) c.v.view().set(1 + pace * static_cast<double>(t), 0, t);
    const Trace trace = trace_of(c);
    REQUIRE(at(trace.drift, 9) == about(pace));
    REQUIRE(at(trace.error_after, 9) == about(at(trace.running_bound, 9)));
    // From its first error on, every step adds the whole drift, so the formula is met exactly.
    REQUIRE(at(trace.error_after, 9) == about(theory::tracking_bound(9, rho, rho, pace)));
    REQUIRE(at(trace.error_after, 799) == about(at(trace.closed_bound, 799)));
    REQUIRE(at(trace.closed_bound, 799) == about(rho / (1 - rho) * pace));
  });
}

TEST_CASE("with decay the paper's bound fails, and the corrected one holds") {
  Case c = planar(60, 0.5, 0.5);
  fill(c.log_decay, std::log(0.5));
  const Trace trace = trace_of(c);
  CHECK(summarize(trace).drift.max == 0);
  CHECK(at(trace.error_after, 1) == about(3.0 / 8));
  CHECK(theory::tracking_bound(2, 0.5, 1, 0) == about(1.0 / 4));
  CHECK(at(trace.error_after, 59) == about(1.0 / 3));
  CHECK(at(trace.closed_bound, 59) == about(1.0 / 3));
  CHECK(summarize(trace).over_bound == 0);
}

TEST_CASE("the running bound holds where the closed one says nothing") {
  for_rounds(10, [](Random& random) {
    Case c = generate(one_head(random, any_decay(random)));
    c.beta.view().set(-0.5, 0, 0, 0);
    const TraceSummary summary = summarize(trace_of(c));
    REQUIRE(std::isinf(summary.closed_bound.min));
    REQUIRE(std::isfinite(summary.running_bound.max));
    REQUIRE(summary.over_bound == 0);
    REQUIRE(summary.contracting == summary.steps - 1);
  });
}

TEST_CASE("the state can diverge while every write is perfect") {
  Case c = planar(600, 1, 0.75, 0.8, 0.6);
  const Trace trace = trace_of(c);
  for (Index t = 0; t < 40; ++t) {
    REQUIRE(at(trace.beta_a, t) == about(1));
    REQUIRE(at(trace.error_after, t) <= at(trace.slack, t));
  }
  CHECK(at(trace.state_norm, 599) / at(trace.state_norm, 597) == about(1.25 * 1.25));
  CHECK(summarize(trace).growth.max == about(1.25));

  fill(c.log_decay, std::log(0.81));
  const Trace over = trace_of(c);
  CHECK_FALSE(summarize(over).state_is_bounded());
  const auto gain = [&](Index t) { return at(over.state_norm, t) - at(over.state_norm, t - 2); };
  CHECK(gain(599) / gain(597) == Approx(std::pow(0.81 * 1.25, 2)).epsilon(1e-6));
  fill(c.log_decay, std::log(0.79));
  const TraceSummary under = summarize(trace_of(c));
  CHECK(under.state_is_bounded());
  CHECK(under.state_norm.max <= 1 / (1 - 0.79 * 1.25));
}

TEST_CASE("the norm of a transition is its largest singular value") {
  using Matrix = reference::Matrix<double>;
  for_rounds(40, [](Random& random) {
    const Index size = random.integer(1, 6);
    const Matrix k =
        detail::to_matrix(random.normal({size, 1})) * random.pick({0.0, 1.0, 1.0, 1.0});
    const Matrix x = detail::to_matrix(random.normal({size, 1}));
    const double beta = random.uniform(-1, 2);
    const Matrix step = Matrix::Identity(size, size) - beta * k.lazyProduct(x.transpose());
    const Eigen::SelfAdjointEigenSolver<Matrix> squares(Matrix(step.transpose().lazyProduct(step)));
    REQUIRE(theory::transition_norm(beta, k, x) ==
            about(std::sqrt(squares.eigenvalues().maxCoeff())));
  });
}

TEST_CASE("the state stays under its bound, and the sufficient condition caps that") {
  for_rounds(20, [](Random& random) {
    Recipe recipe = one_head(random, random.pick({Decay::per_head, Decay::per_key}));
    recipe.initial_state = false;
    Case c = generate(recipe);
    c.log_decay = random.uniform(c.log_decay.shape(), -1, -0.7);  // ‖I − β k xᵀ‖ ≤ 1 + βλ < 2
    const Trace trace = trace_of(c);
    const TraceSummary summary = summarize(trace);
    REQUIRE(summary.state_is_bounded());
    double longest_value = 0;
    for (Index t = 0; t < recipe.tokens; ++t) {
      const View v = c.v.view().select(0, 0).select(0, t);
      longest_value = std::fmax(longest_value, detail::to_matrix(v).norm());
      REQUIRE(at(trace.state_norm, t) <= at(trace.state_bound, t) * (1 + 1e-12));
      REQUIRE(at(trace.state_bound, t) <= longest_value / (1 - summary.growth.max));
    }
  });
}

TEST_CASE("the readouts' cosine and energies") {
  // With β = 0 the state stays Diag(3, 1). q reads (0, 1) or (1.8, −0.8), and k (3, 0) or (2.4,
  // 0.6).
  Case c = planar(2, 0, 0.5, 0.8, 0.6);
  c.v = Tensor({1, 2, 1, 2}, DType::f64);
  const std::array start{3.0, 0.0, 0.0, 1.0};
  c.initial_state = Tensor(view(start, {1, 1, 2, 2}));
  const Trace both = trace_of(c);
  CHECK(at(both.cosine, 0) == 0);
  CHECK(at(both.cosine, 1) == about(3.84 / std::sqrt(3.88 * 6.12)));
  // The moments of Sᵀq have trace 4.88 and determinant 1.8².
  CHECK(both.query_energy.view().get(0, 0) == about(0.5 + std::sqrt(0.25 - 3.24 / (4.88 * 4.88))));

  const Trace first = trace(c.inputs().tokens(0, 1), c.states());
  CHECK(first.key_energy.view().get(0, 0) == about(1));
  CHECK(first.key_energy_on_query.view().get(0, 0) == about(0));
  CHECK(first.key_energy_on_query.view().get(0, 1) == about(1));
  CHECK(summarize(first).query_energy == about(1));
}

TEST_CASE("energies do not depend on whether there are fewer tokens than directions") {
  // Tokens whose q and k are zero add no energy, and make the readouts more than V.
  Case c = generate({.tokens = 30, .value_dim = 12, .seed = seed()});
  for (Tensor* vectors : {&c.q, &c.k}) fill(vectors->view().slice(1, 5, 30), 0);
  const Trace many = trace_of(c);
  const Trace few = trace(c.inputs().tokens(0, 5), c.states());
  for (const auto& [name, field] : Trace::per_head()) {
    double total = 0;
    for (Index i = 0; i < 12; ++i) {
      INFO(name << ' ' << i);
      CHECK(std::abs((few.*field).view().get(1, i) - (many.*field).view().get(1, i)) < 1e-9);
      total += (few.*field).view().get(1, i);
    }
    CHECK(total == about(1));
  }
}

TEST_CASE("each head and packed sequence is traced as it would be alone") {
  const Case c = generate({.lengths = {5, 0, 9},
                           .value_heads = 4,
                           .key_dim = 3,
                           .value_dim = 5,
                           .l2norm = true,
                           .state_layout = StateLayout::vk,
                           .seed = seed()});
  const auto part = [](const Tensor& tensor, Index head) {
    return tensor.view().slice(1, 5, 14).slice(2, head, head + 1);
  };
  const Trace whole = trace_of(c);
  const Trace alone = trace(
      {.q = part(c.q, 1),
       .k = part(c.k, 1),
       .v = part(c.v, 2),
       .log_decay = part(c.log_decay, 2),
       .beta = part(c.beta, 2),
       .lambda = part(c.lambda, 2),
       .l2norm = true},
      {.initial = c.initial_state.view().slice(0, 2, 3).slice(1, 2, 3), .layout = StateLayout::vk});
  for (const auto& named : Trace::per_token()) {
    INFO(named.first);
    CHECK(part(whole.*named.second, 2).get(0, 8, 0) == at(alone.*named.second, 8));
  }
  CHECK(summarize(whole, 2).steps == 14);
  CHECK_THROWS_WITH(summarize(whole, 4), contains("head: expected 0 to 3, got 4"));
}

TEST_CASE("hard input is traced without a false alarm, and a NaN is counted") {
  for (const InputKind kind : kInputKinds) {
    Case c = generate({.key_dim = 4, .value_dim = 4, .kind = kind, .seed = seed()});
    INFO(name_of(kind));
    const TraceSummary summary = summarize(trace_of(c));
    CHECK(summary.over_bound + summary.not_finite == 0);
    c.v.view().set(std::numeric_limits<double>::quiet_NaN(), 0, 60, 1, 0);
    CHECK(summarize(trace_of(c)).not_finite == 4);
  }
}

}  // namespace
}  // namespace qdelta::test
