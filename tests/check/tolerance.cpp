// Correct results pass, whatever the type and the conditioning. Slightly wrong ones do not.
#include <cmath>
#include <limits>

#include "check/checker.hpp"
#include "check/suspect.hpp"
#include "runtime/runtime.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

constexpr DType kTypes[] = {DType::f64, DType::f32, DType::f16, DType::bf16};
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

Results on_cpu(const Case& c, const Options& options) {
  const DType type = c.v.dtype();
  Results results = c.blank_results(type, type == DType::f64 ? type : DType::f32);
  forward(runtime::cpu({.threads = 1}), c.inputs(), c.states(results.final_state), results.out,
          options);
  return results;
}

void expect_no_disagreement(const Recording& recording) {
  const Report report = checked(recording);
  INFO(to_string(report));
  CHECK(report.verdict() != Verdict::disagrees);
}

void expect_agreement(const Recording& recording) {
  const Report report = checked(recording);
  INFO(to_string(report));
  CHECK(report.ok);
}

double tolerance_of(const Recipe& recipe) {
  const Case c = generate(recipe);
  return checked({c, exact_results(c, recipe.dtype)}).tensors[0].tolerance;
}

TEST_CASE("correct kernels pass, in every type and on every kind of input") {
  Random random(seed());
  for (const DType type : kTypes) {
    for (const InputKind kind : kInputKinds) {
      Recipe recipe = random_recipe(random, random.pick({Rule::qdelta, Rule::gdn, Rule::linear}),
                                    random.pick({Decay::per_head, Decay::per_key}), type);
      recipe.kind = kind;
      INFO(in_words(recipe));
      const Case c = generate(recipe);
      const bool hopeless = kind == InputKind::reflecting_keys && size_of(type) == 2;
      (hopeless ? expect_no_disagreement
                : expect_agreement)({c, Suspect{.chunk = random.pick<Index>({0, 16, 32, 64})}(c)});
      expect_agreement({c, on_cpu(c, {random.pick({Method::recurrent, Method::chunked})})});
    }
  }
}

TEST_CASE("a kernel that rounds the inverse of its system passes where that is harmless") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const InputKind kind = GENERATE(InputKind::ordinary, InputKind::identical_keys);
  const Case c = generate({.tokens = 131, .dtype = type, .kind = kind, .seed = seed()});
  expect_agreement({c, Suspect{.inverse = true}(c)});
}

TEST_CASE("correct results pass at the smallest sizes, where terms cancel") {
  Random random(seed());
  for (int round = 0; round < 200; ++round) {
    const Recipe recipe{.tokens = random.integer(0, 3),
                        .key_dim = random.integer(1, 2),
                        .value_dim = random.integer(1, 2),
                        .dtype = kTypes[round % 4],
                        .seed = random.bits()};
    INFO(in_words(recipe));
    const Case c = generate(recipe);
    expect_no_disagreement({c, Suspect{.chunk = 2}(c)});
  }
}

TEST_CASE("the rounding of a single token is not taken for a mistake") {
  Random random(seed());
  for (int round = 0; round < 200; ++round) {
    const Case c = generate({.tokens = 1,
                             .query_heads = 1,
                             .key_heads = 1,
                             .value_heads = 1,
                             .initial_state = false,
                             .l2norm = true,
                             .dtype = DType::bf16,
                             .seed = random.bits()});
    expect_no_disagreement({c, Suspect{.chunk = 0}(c)});
  }
}

TEST_CASE("the tolerance follows the type and the conditioning") {
  const auto ordinary = [](DType type) { return tolerance_of({.dtype = type, .seed = seed()}); };
  CHECK(ordinary(DType::f64) < 1e-13);
  CHECK(ordinary(DType::f32) < 5e-6);
  CHECK(ordinary(DType::f16) < 2e-3);
  CHECK(ordinary(DType::bf16) < 1.6e-2);
  const double reflecting = tolerance_of({.tokens = 131, .kind = InputKind::reflecting_keys});
  CHECK(reflecting > 2e-5);
  CHECK(reflecting < 5e-4);
}

TEST_CASE("an f32 token loop may drift under a decay near 1") {
  Case c = generate({.rule = Rule::linear,
                     .tokens = 4096,
                     .query_heads = 1,
                     .key_heads = 1,
                     .value_heads = 1,
                     .key_dim = 4,
                     .value_dim = 4,
                     .seed = seed()});
  fill(c.log_decay, -1.04e-6);  // exp of this is almost half-way between two floats
  const Report report = checked({c, Suspect{.chunk = 0}(c)});
  CHECK(report.ok);
  CHECK(report.tensors[0].error > 1e-5);
}

TEST_CASE("an error a little over rounding fails, everywhere or in a single row") {
  const auto [type, everywhere, one_row] =
      GENERATE(table<DType, double, double>({{DType::f64, 1e-12, 1e-11},
                                             {DType::f32, 1e-5, 5e-5},
                                             {DType::f16, 4e-3, 2e-2},
                                             {DType::bf16, 3e-2, 0.15}}));
  Random random(seed());
  const Case c = generate({.tokens = 300, .initial_state = false, .dtype = type, .seed = seed()});
  Recording r{c, {.out = Suspect{}(c).out}};
  if (GENERATE(false, true)) {
    disturb(r.results.out, everywhere, random);
  } else {
    disturb(r.results.out.view().slice(1, 200, 201).slice(2, 1, 2), one_row, random);
  }
  CHECK(checked(r).diagnosis == "unknown");
}

TEST_CASE("bad conditioning does not excuse everything") {
  Random random(seed());
  const auto [type, size] =
      GENERATE(table<DType, double>({{DType::f32, 2e-3}, {DType::bf16, 0.6}}));
  const Case c = generate({.tokens = 131, .dtype = type, .kind = InputKind::reflecting_keys});
  Recording r{c, exact_results(c, type)};
  disturb(r.results.out, size, random);
  CHECK_FALSE(checked(r).ok);
}

TEST_CASE("a known mistake is caught even within the tolerance") {
  Case c = generate({.tokens = 100, .dtype = DType::bf16, .seed = seed()});
  fill(c.lambda, 0.017);
  Case gdn = c;
  fill(gdn.lambda, 0.0);
  const Recording r{c, {.out = exact_results(gdn, DType::bf16).out}};
  const Report report = checked(r);
  CHECK(report.tensors[0].error < checked({c, exact_results(c, DType::bf16)}).tensors[0].tolerance);
  CHECK(report.diagnosis == "lambda-ignored");
}

TEST_CASE("a tolerance that is given is the only test") {
  Random random(seed());
  const Case c = generate({.seed = seed()});
  Recording r{c, exact_results(c, DType::f32)};
  const Report too_tight = checked(r, {.tolerance = 1e-12});
  CHECK(too_tight.diagnosis == "unknown");
  CHECK_THAT(to_string(too_tight), contains("the tolerance given is tighter"));
  disturb(r.results.out, 1e-3, random);
  CHECK(checked(r, {.tolerance = 1.1e-3}).ok);
  CHECK_FALSE(checked(r, {.tolerance = 0.9e-3}).ok);
}

TEST_CASE("bf16 values that were saved as f32 are judged as bf16") {
  Case c = generate({.dtype = DType::bf16, .seed = seed()});
  Results results = Suspect{}(c);
  for (Tensor* tensor : {&c.q, &c.k, &c.v, &results.out}) *tensor = Tensor(*tensor, DType::f32);
  expect_agreement({c, results});

  // With f32 input, an output of that precision is a loss.
  const Case wide = generate({.seed = seed()});
  const Tensor narrowed(exact_results(wide, DType::bf16).out, DType::f32);
  CHECK(checked({wide, {.out = narrowed}}).diagnosis == "unknown");
}

TEST_CASE("a NaN in the input excuses only what comes after it") {
  Case c = generate({.seed = seed()});
  c.v.view().set(kNan, 0, 40, 1, 3);
  Recording r{c, on_cpu(c, {})};
  CHECK(checked(r).verdict() == Verdict::cannot_tell);
  CHECK_THAT(checked(r).reason, contains("24 of 128 rows of o are not judged"));
  r.results.out.view().set(kNan, 0, 39, 1, 3);
  CHECK(checked(r).diagnosis == "non-finite");
}

TEST_CASE("a NaN in one query excuses no other token") {
  Random random(seed());
  Case c = generate({.rule = Rule::gdn, .seed = seed()});
  c.q.view().set(kNan, 0, 0, 1, 3);
  Recording r{c, exact_results(c, DType::f32)};
  CHECK_THAT(checked(r).reason, contains("1 of 128 rows of o are not judged"));
  disturb(r.results.out.view().slice(1, 9, 10).slice(2, 1, 2), 1e-3, random);
  CHECK(checked(r).diagnosis == "unknown");
}

TEST_CASE("a state that grows hides no earlier token, and names no mistake for noise") {
  Random random(seed());
  Case c = generate(
      {.rule = Rule::gdn, .tokens = 32, .key_dim = 64, .dtype = DType::bf16, .seed = seed()});
  c.k = random.normal(c.k.shape(), DType::bf16);
  Recording r{c, {.out = on_cpu(c, {}).out}};
  expect_agreement(r);
  fill(r.results.out.view().slice(1, 20, 21), 0.0);
  CHECK_FALSE(checked(r).ok);
  fill(r.results.out.view().slice(1, 0, 24), 0.0);
  CHECK(checked(r).diagnosis == "unknown");
  r.results.out = random.normal(r.results.out.shape(), DType::bf16);
  CHECK(checked(r).diagnosis == "unknown");
}

TEST_CASE("a large error within a wide tolerance cannot be told from rounding") {
  Random random(seed());
  const Case c =
      generate({.tokens = 131, .dtype = DType::bf16, .kind = InputKind::reflecting_keys});
  Recording r{c, exact_results(c, DType::bf16)};
  expect_agreement(r);
  disturb(r.results.out.view().slice(1, 64, 131), 0.1, random);
  const Report report = checked(r);
  CHECK(report.verdict() == Verdict::cannot_tell);
  CHECK(report.tensors[0].verdict() == Verdict::cannot_tell);
  CHECK_THAT(to_string(report), contains("CANNOT TELL") && contains("the same call in f32"));
}

TEST_CASE("results that are all zero show nothing") {
  Case c = generate({.initial_state = false, .seed = seed()});
  fill(c.v, 0.0);
  CHECK(checked({c, c.blank_results(DType::f32, DType::f32)}).verdict() == Verdict::cannot_tell);
}

TEST_CASE("a state that outgrows its type may overflow, but may not stay small") {
  const DType type = GENERATE(DType::f16, DType::f32, DType::f64);
  Case c = generate({.tokens = 400, .key_dim = 4, .value_dim = 4, .dtype = type, .seed = seed()});
  const Tensor tame = exact_results(c, type).final_state;
  fill(c.log_decay, 2.5);
  const Results results = on_cpu(c, {GENERATE(Method::recurrent, Method::chunked)});
  CHECK(checked({c, results}).verdict() == Verdict::cannot_tell);
  CHECK_FALSE(checked({c, {.final_state = tame}}).ok);
}

}  // namespace
}  // namespace qdelta::test
