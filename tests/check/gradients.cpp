// The checker says which gradient is wrong.
#include <cmath>
#include <limits>

#include "check/checker.hpp"
#include "runtime/runtime.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

Recording with_gradients(const Case& c, Random& random) {
  const DType type = c.v.dtype();
  Recording r{.inputs = c,
              .incoming = {random.normal(c.shape().output(), type),
                           random.normal(state_shape(c.shape(), c.state_layout), type)}};
  r.gradients = exact_gradients(c, r.incoming, type);
  return r;
}

std::string wrong_tensors(const Report& report) {
  std::string names;
  for (const Comparison& tensor : report.tensors) names += tensor.ok ? "" : tensor.tensor;
  return names;
}

/// Each element times `factor(its index)`.
template <class Factor>
void multiply(Tensor& tensor, const Factor& factor) {
  std::size_t at = 0;
  for (float& value : tensor.elements<float>()) value *= static_cast<float>(factor(at++));
}

TEST_CASE("correct gradients pass, in every type and on every kind of input") {
  Random random(seed());
  for (const InputKind kind : kInputKinds) {
    for (const DType type : {DType::f32, random.pick({DType::f64, DType::bf16, DType::f16})}) {
      Recipe recipe = random_recipe(random, random.pick({Rule::qdelta, Rule::gdn, Rule::linear}),
                                    random.pick({Decay::per_head, Decay::per_key}), type);
      recipe.kind = kind;
      Recording r = with_gradients(generate(recipe), random);
      backward(runtime::cpu({.threads = 1}), r.inputs.inputs(), r.inputs.states(),
               {r.incoming.out, r.incoming.final_state}, r.gradients.views());
      const Report report = checked(r);
      INFO(in_words(recipe) << "\n" << to_string(report));
      // Under strong decay, dg is a small difference of large terms.
      CHECK((report.ok || (report.diagnosis.empty() && kind == InputKind::strong_decay)));
    }
  }
}

TEST_CASE("the gradient of a state that is all but erased passes") {
  Random random(seed());
  Recording r = with_gradients(
      generate({.rule = Rule::deltanet, .tokens = 40, .key_dim = 1, .seed = seed()}), random);
  backward(runtime::cpu({.threads = 1}), r.inputs.inputs(), r.inputs.states(),
           {.final_state = r.incoming.final_state}, r.gradients.views());
  r.incoming.out = {};
  CHECK(checked(r).verdict() != Verdict::disagrees);
}

TEST_CASE("a wrong dg does not agree under strong decay, where its tolerance is wide") {
  Random random(seed());
  Case c = generate({.dtype = DType::bf16, .seed = seed()});
  fill(c.log_decay, -8.0);
  Recording r = with_gradients(c, random);
  CHECK(checked(r).ok);
  disturb(r.gradients.log_decay, 3.6, random);
  const Report report = checked(r);
  CHECK(report.verdict() == Verdict::cannot_tell);
  CHECK_THAT(report.advice, contains("milder decay"));
}

TEST_CASE("the one gradient that is wrong is named") {
  Random random(seed());
  const auto [type, size] =
      GENERATE(table<DType, double>({{DType::f32, 1e-3}, {DType::bf16, 0.3}}));
  for (const auto& [name, field] : detail::kGradientFields) {
    const Index x_heads = field == &Gradients::x ? 2 : 0;
    Recording r = with_gradients(
        generate({.tokens = 40, .x_heads = x_heads, .dtype = type, .seed = random.bits()}), random);
    disturb(r.gradients.*field, size, random);
    const Report report = checked(r);
    INFO(to_string(report));
    CHECK(wrong_tensors(report) == name);
    CHECK(report.diagnosis == "unknown");
    CHECK_THAT(report.pattern, contains(std::string("only ") + name));
  }
}

TEST_CASE("mistakes of the backward pass are named") {
  Random random(seed());
  Case c = generate({.tokens = 30, .seed = seed()});
  Recording r = with_gradients(c, random);
  SECTION("the final state's gradient is left out") {
    r.gradients = exact_gradients(c, {.out = r.incoming.out}, DType::f32);
    CHECK(checked(r).diagnosis == "final-gradient-ignored");
  }
  SECTION("the scale is left out") {
    multiply(r.gradients.q, [](std::size_t) { return 4; });
    CHECK(checked(r).diagnosis == "gradient-scale");
  }
  SECTION("dα for dg") {
    multiply(r.gradients.log_decay,
             [&](std::size_t at) { return std::exp(-c.log_decay.elements<float>()[at]); });
    CHECK(checked(r).diagnosis == "linear-gate-gradient");
  }
  SECTION("x is detached from q") {
    c.x = c.k;
    for (std::size_t at = 0; at < c.x.elements<float>().size(); ++at) {
      c.x.elements<float>()[at] += c.lambda.elements<float>()[at / 16] * c.q.elements<float>()[at];
    }
    c.lambda = {};
    r.gradients.q = exact_gradients(c, r.incoming, DType::f32).q;
    CHECK(checked(r).diagnosis == "lambda-path-missing");
  }
  SECTION("the normalisation is not differentiated") {
    r.inputs.l2norm = true;
    for (Tensor* raw : {&r.inputs.q, &r.inputs.k}) multiply(*raw, [](std::size_t) { return 8; });
    CHECK(checked(r).diagnosis == "l2norm-gradient-missing");
  }
  SECTION("a NaN") {
    r.gradients.beta.view().set(std::numeric_limits<double>::quiet_NaN(), 0, 3, 1);
    const Report report = checked(r);
    CHECK(report.diagnosis == "non-finite");
    CHECK(report.pattern == "only grad_beta; only token 3; only head 1");
  }
}

TEST_CASE("a callable's gradients are judged too") {
  Random random(seed());
  const auto kernel = [](const Case& c) { return exact_results(c, DType::f32); };
  bool faulty = false;
  const auto gradients = [&](const Case& c, const Results& incoming) {
    Gradients all = exact_gradients(c, incoming, DType::f32);
    if (faulty && c.shape().tokens > 4) fill(all.lambda.view().slice(1, 4, 5), 0.0);
    return all;
  };
  const KernelOptions options{.backward = gradients, .cases = 5, .seed = seed()};
  CHECK(driven(kernel, options).ok);
  CHECK(driven([&](const Case& c) { return Results{.out = kernel(c).out}; }, options).ok);
  faulty = true;
  const KernelReport report = driven(kernel, options);
  CHECK(wrong_tensors(report) == "grad_lambda");
  CHECK(report.failure.value_or(Recording{}).inputs.q.shape() == Dims{1, 5, 1, 2});
}

}  // namespace
}  // namespace qdelta::test
