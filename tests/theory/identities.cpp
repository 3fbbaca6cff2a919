// What the step is, stated without the step: each identity is asked of every executor.
#include <cmath>
#include <functional>
#include <vector>

#include "qdelta/check/distance.hpp"
#include "qdelta/qdelta.hpp"
#include "theory/property.hpp"

namespace qdelta::test {
namespace {

using Compute = std::function<Results(const Case&)>;

template <class Property>
void for_executors(int rounds, const Property& property) {
  Cpu cpu{{.threads = 1}};
  for_rounds(rounds, [&](Random& random) {
    for (const Method method : {Method::recurrent, Method::chunked}) {
      const Options options{method, random.integer(2, 20)};
      INFO(name_of(method) << ", chunk " << options.chunk);
      property(random,
               [&](const Case& c) { return evaluate(Reference{}, c, DType::f64, options); });
      INFO("on the CPU executor");
      property(random, [&](const Case& c) { return evaluate(cpu, c, DType::f64, options); });
    }
  });
}

void require_same(const Results& a, const Results& b) {
  REQUIRE(relative_error(a.out, b.out) < 1e-13);
  REQUIRE(relative_error(a.final_state, b.final_state) < 1e-13);
}

/// The tensors of a one-head case, as numbers.
struct Numbers {
  const Case& c;
  Index keys = c.shape().key_dim;
  Index values = c.shape().value_dim;

  [[nodiscard]] double q(Index t, Index d) const { return c.q.view().get(0, t, 0, d); }
  [[nodiscard]] double k(Index t, Index d) const { return c.k.view().get(0, t, 0, d); }
  [[nodiscard]] double v(Index t, Index j) const { return c.v.view().get(0, t, 0, j); }
  [[nodiscard]] double beta(Index t) const { return c.beta.view().get(0, t); }
  [[nodiscard]] double x(Index t, Index d) const {
    return k(t, d) + c.lambda.view().get(0, t) * q(t, d);
  }
  [[nodiscard]] double alpha(Index t, Index d) const {
    return c.log_decay ? std::exp(c.log_decay.view().get(0, t, 0, d)) : 1;
  }
  [[nodiscard]] double initial(Index d, Index j) const {
    return c.initial_state.view().get(0, 0, d, j);
  }

  /// ‖S − S'‖² − 2β ⟨Sᵀk, v − S'ᵀx⟩, for the first token.
  [[nodiscard]] double objective(const View& state) const {
    double total = 0;
    for (Index j = 0; j < values; ++j) {
      double read = 0;
      double error = v(0, j);
      for (Index d = 0; d < keys; ++d) {
        const double decayed = alpha(0, d) * initial(d, j);
        total += std::pow(state.get(0, 0, d, j) - decayed, 2);
        read += state.get(0, 0, d, j) * k(0, d);
        error -= decayed * x(0, d);
      }
      total -= 2 * beta(0) * read * error;
    }
    return total;
  }

  /// Σ w_i v_i + S₀ᵀu for token t, by one sweep back. It returns the smallest weight.
  double sum_of_values(Index t, const MutableView& out) const {
    std::vector<double> u;
    for (Index d = 0; d < keys; ++d) u.push_back(q(t, d));
    const auto add = [&](Index j, double term) { out.set(out.get(0, t, 0, j) + term, 0, t, 0, j); };
    double smallest = 0;
    for (Index i = t; i >= 0; --i) {
      double w = 0;
      for (Index d = 0; d < keys; ++d) w += beta(i) * u.data()[d] * k(i, d);
      for (Index d = 0; d < keys; ++d) u.data()[d] = alpha(i, d) * (u.data()[d] - w * x(i, d));
      for (Index j = 0; j < values; ++j) add(j, w * v(i, j));
      smallest = std::fmin(smallest, w);
    }
    for (Index d = 0; d < keys; ++d) {
      for (Index j = 0; j < values; ++j) add(j, initial(d, j) * u.data()[d]);
    }
    return smallest;
  }
};

Case one_token(Random& random, Decay decay) {
  Recipe recipe = one_head(random, decay);
  recipe.tokens = 1;
  return generate(recipe);
}

TEST_CASE("lambda = 0 is Gated DeltaNet, alpha = 1 then DeltaNet, and x = 0 linear attention") {
  for_executors(5, [](Random& random, const Compute& compute) {
    Case c = generate(one_head(random, random.pick({Decay::per_head, Decay::per_key})));
    fill(c.lambda, 0);
    Case simpler = c;
    simpler.rule = Rule::gdn;
    simpler.lambda = {};
    require_same(compute(c), compute(simpler));

    fill(c.log_decay, 0);
    simpler.rule = Rule::deltanet;
    simpler.log_decay = {};
    require_same(compute(c), compute(simpler));

    c.lambda = {};
    c.x = Tensor(c.k.shape(), DType::f64);
    simpler.rule = Rule::linear;
    require_same(compute(c), compute(simpler));
  });
}

TEST_CASE("the step minimises its objective") {
  for_executors(10, [](Random& random, const Compute& compute) {
    const Case c = one_token(random, any_decay(random));
    const Numbers numbers{c};
    Tensor state = compute(c).final_state;
    const double least = numbers.objective(state);
    // The Hessian is 2 I, so from the minimum, and only from there, a move costs its square.
    double squares = 0;
    for (double& value : state.elements<double>()) {
      const double move = random.normal();
      value += move;
      squares += move * move;
    }
    REQUIRE(numbers.objective(state) - least == Approx(squares).epsilon(1e-11).margin(1e-12));
  });
}

TEST_CASE("the step is a gradient step on the squared error only for lambda = 0") {
  for_executors(5, [](Random& random, const Compute& compute) {
    for (const double lambda : {0.0, 0.5}) {
      const Case c = [&] {
        Case drawn = one_token(random, Decay::none);
        fill(drawn.lambda, lambda);
        return drawn;
      }();
      const Numbers n{c};
      Tensor descended = c.initial_state;  // S + β x (v − Sᵀx)ᵀ
      for (Index j = 0; j < n.values; ++j) {
        double error = n.v(0, j);
        for (Index d = 0; d < n.keys; ++d) error -= n.initial(d, j) * n.x(0, d);
        for (Index d = 0; d < n.keys; ++d) {
          descended.view().set(n.initial(d, j) + n.beta(0) * n.x(0, d) * error, 0, 0, d, j);
        }
      }
      REQUIRE((relative_error(compute(c).final_state, descended) < 1e-13) == (lambda == 0));
    }
  });
}

TEST_CASE("an output is a signed sum of past values") {
  double smallest = 0;
  for_executors(10, [&](Random& random, const Compute& compute) {
    Case c = generate(one_head(random, any_decay(random)));
    Tensor sums(c.shape().output(), DType::f64);
    for (Index t = 0; t < c.shape().tokens; ++t) {
      smallest = std::fmin(smallest, Numbers{c}.sum_of_values(t, sums));
    }
    c.scale = random.uniform(0.2, 2);
    for (double& value : sums.elements<double>()) value *= *c.scale;
    REQUIRE(relative_error(compute(c).out, sums) < 1e-12);
  });
  CHECK(smallest < -0.1);
}

}  // namespace
}  // namespace qdelta::test
