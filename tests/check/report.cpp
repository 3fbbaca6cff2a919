// Where a report says the error is, and what the checker refuses.
#include <limits>

#include "check/checker.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

Recording right_recording(Recipe recipe) {
  recipe.key_dim = recipe.value_dim = 6;
  recipe.seed = seed();
  const Case c = generate(recipe);
  return {c, exact_results(c, DType::f32)};
}

std::string pattern_after(Index tokens, Index begin, Index end) {
  Random random(seed());
  Recording r = right_recording({.tokens = tokens});
  r.results.final_state = {};
  disturb(r.results.out.view().slice(1, begin, end), 0.1, random);
  return checked(r).pattern;
}

TEST_CASE("a report gives the first bad token, head and sequence") {
  Random random(seed());
  Recording r = right_recording({.lengths = {10, 0, 30, 8}, .value_heads = 4});
  disturb(r.results.out.view().slice(1, 17, 20).slice(2, 3, 4), 1e-3, random);
  const Report report = checked(r);
  REQUIRE(report.first_wrong() != nullptr);
  CHECK(report.first_wrong()->tensor == "o");
  CHECK(to_string(report.first_wrong()->first_bad.value_or(Location{})) ==
        "token 7, head 3, sequence 2 (position 17)");
  CHECK(report.pattern ==
        "only tokens 7 to 9; only head 3; only sequence 2; the final state is right");
}

TEST_CASE("a report gives the pattern in time") {
  CHECK(pattern_after(150, 64, 150) == "from the second chunk on, for chunks of 64");
  CHECK(pattern_after(150, 16, 150) == "from the second chunk on, for chunks of 16");
  CHECK(pattern_after(150, 128, 150) ==
        "only the tail, after whole chunks of 128: from the second chunk on");
  CHECK(pattern_after(110, 96, 110) == "only the tail, after whole chunks of 32");
  CHECK(pattern_after(40, 0, 40) == "from the start on");
  CHECK(pattern_after(40, 21, 22) == "only token 21");
}

TEST_CASE("a report says when only the final state is wrong") {
  Random random(seed());
  Recording r = right_recording({.batch = 3, .tokens = 10});
  disturb(r.results.final_state.view().slice(0, 1, 3), 0.1, random);
  const Report report = checked(r);
  CHECK(report.pattern == "only the final state; every sequence but the first");
  CHECK_THAT(to_string(report), contains("WRONG, first at head 0, sequence 1"));
}

TEST_CASE("one value that is not finite is found") {
  using Limits = std::numeric_limits<double>;
  Recording r = right_recording({.batch = 2, .tokens = 20});
  r.results.out.view().set(GENERATE(Limits::quiet_NaN(), -Limits::infinity()), 1, 12, 0, 5);
  const Report report = checked(r, {.tolerance = GENERATE(std::optional<double>{}, 1e30)});
  CHECK(report.diagnosis == "non-finite");
  CHECK_THAT(to_string(report), contains("first at token 12, head 0, sequence 1"));
}

TEST_CASE("what cannot be judged is refused, with its cause") {
  Recording r = right_recording({.tokens = 5});
  CHECK_THROWS_WITH(checked({r.inputs}), contains("final_state or a gradient"));
  CHECK_THROWS_WITH(checked(r, {.tolerance = -1}), contains("tolerance: expected 0 or more"));
  CHECK_THROWS_WITH(
      checked({r.inputs, {.out = Tensor({1, 4, 2, 6})}}),
      contains("o: expected [B, T, max(Hq, Hv), V] = [1, 5, 2, 6], got [1, 4, 2, 6]"));
  CHECK_THROWS_WITH(checked({r.inputs, {.final_state = Tensor({1, 2, 6, 5})}}),
                    contains("final_state: expected [N, Hv, K, V]"));
  CHECK_THROWS_WITH(checked({r.inputs, {.out = Tensor({1, 5, 2, 6}, DType::i32)}}),
                    contains("o: expected f64, f32, f16 or bf16"));
  r.gradients.q = r.inputs.q;
  CHECK_THROWS_WITH(checked(r), contains("grad_o: expected"));
  r.incoming = r.results;
  r.gradients.x = r.inputs.q;
  CHECK_THROWS_WITH(checked(r), contains("grad_x: expected none"));
}

}  // namespace
}  // namespace qdelta::test
