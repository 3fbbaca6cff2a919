// Both methods against the reference, and a kernel's stages against the reference's.
#include <cmath>
#include <stdexcept>
#include <utility>

#include "check/checker.hpp"
#include "check/suspect.hpp"
#include "qdelta/check/distance.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

TEST_CASE("verify finds that the two methods agree, and would see it if one did not") {
  Random random(seed());
  const DType type = GENERATE(DType::f64, DType::f32, DType::bf16);
  const Case c = generate(random_recipe(random, Rule::qdelta, Decay::per_head, type));
  const Verified right = verified(c);
  CHECK(right.verdict == Verdict::agrees);
  CHECK(right.out_apart < right.chunked.tensors.at(0).tolerance);

  const Verified wrong = verified(c, Suspect{.chunk = 0}(c), Suspect{"a-beta-index"}(c));
  CHECK(wrong.verdict == Verdict::disagrees);
  CHECK(wrong.recurrent.ok);
  CHECK(wrong.chunked.diagnosis == "a-beta-index");
  CHECK(wrong.out_apart > 0.01);
}

TEST_CASE("threads change no verdict, and progress is reported and can stop the work") {
  const Case c =
      generate({.tokens = 128, .value_heads = 4, .key_dim = 64, .value_dim = 128, .seed = seed()});
  Index last = 0;
  const auto counting = [&](Index done, Index total) {
    CHECK((done > last && total == 4));
    last = done;
  };
  const Verified threaded = verified(c, {.threads = 3, .progress = counting});
  CHECK(last == 4);
  CHECK(threaded.verdict == Verdict::agrees);
  CHECK(threaded.chunked.tensors.at(0).tolerance < 5e-6);
  CHECK(to_string(threaded.chunked) == to_string(verified(c, {.threads = 1}).chunked));
  const auto stopping = [](Index, Index) { throw std::runtime_error("stop"); };
  CHECK_THROWS_WITH(verified(c, {.threads = 2, .progress = stopping}), "stop");
}

TEST_CASE("a case is made from a call with raw gates, but not from one with a pool") {
  const Case c = generate({.tokens = 5, .seed = seed()});
  Inputs in = c.inputs();
  in.raw.beta_logit = std::exchange(in.beta, {});
  const Case copied = to_case(in, c.states());
  CHECK(copied.beta.view().get(0, 3, 1) ==
        static_cast<float>(1 / (1 + std::exp(-c.beta.view().get(0, 3, 1)))));
  CHECK(relative_error(copied.initial_state, c.initial_state) == 0);
  const Tensor slots({1}, DType::i32);
  CHECK_THROWS_WITH(to_case(in, {.initial = c.initial_state, .slots = slots}),
                    contains("slots: expected none"));
}

TEST_CASE("the first stage that differs is found") {
  Random random(seed());
  const Case c = generate(
      {.lengths = {5, 40}, .value_heads = 4, .key_dim = 6, .value_dim = 8, .seed = seed()});
  const char* names[] = {"A", "T", "W", "U", "P", "states", "Z"};
  const std::size_t first = GENERATE(0U, 1U, 2U, 3U, 4U, 5U, 6U, 7U);
  const Report report = checked_stages(c, 16, [&](const std::vector<Tensor*>& all) {
    for (Tensor* stage : all) *stage = Tensor(*stage, DType::f32);
    for (std::size_t i = first; i < all.size(); ++i) disturb(*all[i], 1e-3, random);
  });
  CHECK(report.term == (first < 7 ? names[first] : ""));
  CHECK(report.ok == (first == 7));
}

TEST_CASE("a wrong chunk state is located, and a stage of another shape is refused") {
  const Case c = generate({.lengths = {5, 40}, .seed = seed()});
  const Report report = checked_stages(c, 16, [](const std::vector<Tensor*>& all) {
    fill(all[5]->view().select(0, 3).select(0, 1), 0.0);
  });
  CHECK_THAT(to_string(report), contains("first at token 32, head 1, sequence 1"));
  CHECK_THROWS_WITH(
      checked_stages(c, 16, [](const std::vector<Tensor*>& all) { *all[0] = *all[3]; }),
      contains("A: expected"));
}

}  // namespace
}  // namespace qdelta::test
