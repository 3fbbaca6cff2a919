// Which kernel a call gets, and what the executor says keeps it off a faster one.
#include <string>

#include "cuda/gpu.hpp"
#include "properties/cases.hpp"

namespace qdelta::test {
namespace {

constexpr Index kPrompt = 100;

Recipe bf16_call(Index tokens) {
  return {.tokens = tokens, .key_dim = 64, .value_dim = 64, .dtype = DType::bf16};
}

KernelChoice choice_for(const Recipe& recipe, const Options& options = {}) {
  const Case c = generate(recipe);
  Results results = c.blank_results(recipe.dtype, DType::f32);
  return explain(gpu(), c.inputs(), c.states(results.final_state), results.out, options);
}

void check_choice(const KernelChoice& choice, const std::string& kernel,
                  const std::string& obstacle) {
  CHECK(choice.kernel == kernel);
  CHECK(choice.obstacle == obstacle);
  CHECK(choice.method == (kernel == "chunked-precise" ? Method::chunked : Method::recurrent));
}

TEST_CASE("a prompt in 16 bits is chunked, and decode steps are not") {
  const KernelChoice prompt = choice_for(bf16_call(kPrompt));
  CHECK_THAT(prompt.kernel, contains("chunked-"));
  CHECK(prompt.method == Method::chunked);
  CHECK(prompt.workspace_bytes > 0);
  CHECK(std::string(prompt.obstacle).empty());
  check_choice(choice_for(bf16_call(1)), "decode", "");
  check_choice(choice_for(bf16_call(5)), "decode-mma", "");
  CHECK(choice_for(bf16_call(1)).workspace_bytes == 0);
  CHECK(choice_for(bf16_call(1), {.method = Method::chunked}).method == Method::chunked);
}

TEST_CASE("a call that misses a faster kernel says why") {
  Recipe recipe = bf16_call(kPrompt);
  recipe.key_dim = 68;
  check_choice(choice_for(recipe), "chunked-precise", "K or V is not a multiple of 8");
  recipe.key_dim = 264;
  check_choice(choice_for(recipe), "general", "K is above 256");
  recipe = bf16_call(1);
  recipe.key_dim = 256;
  check_choice(choice_for(recipe), "step", "K is above 128");
  recipe = bf16_call(5);
  recipe.decay = Decay::per_key;
  check_choice(choice_for(recipe), "decode", "the decay is per key");
  recipe = bf16_call(kPrompt);
  recipe.dtype = DType::f32;
  check_choice(choice_for(recipe), "chunked-precise",
               "q, k, v, x and the output are not all bf16 or all fp16");
}

KernelChoice backward_choice_for(const Recipe& recipe, DType type) {
  const Case c = generate(recipe);
  Gradients gradients = c.blank_gradients(type);
  return explain_backward(gpu(), c.inputs(), c.states(), {}, gradients.views());
}

TEST_CASE("so does a backward pass", "[backward]") {
  Recipe recipe = bf16_call(kPrompt);
  check_choice(backward_choice_for(recipe, DType::f32), "chunked-precise",
               "the gradients of q, k, v, x and the output do not all have the type of v");
  recipe.key_dim = 264;
  check_choice(backward_choice_for(recipe, DType::bf16), "general", "K is above 256");
  recipe.key_dim = 3;
  check_choice(backward_choice_for(recipe, DType::bf16), "general", "K is below 8");
}

TEST_CASE("per-key decay and x have a fused epilogue, if it fits", "[backward]") {
  Recipe recipe = bf16_call(kPrompt);
  const bool with_x = GENERATE(false, true);
  recipe.decay = with_x ? Decay::per_head : Decay::per_key;
  recipe.x_heads = with_x ? recipe.value_heads : 0;
  const KernelChoice choice = backward_choice_for(recipe, DType::bf16);
  if (std::string(choice.kernel).ends_with("-unfused")) {
    CHECK_THAT(choice.obstacle, contains("does not fit this GPU's shared memory"));
    CHECK(std::string(backward_choice_for(bf16_call(kPrompt), DType::bf16).kernel) ==
          choice.kernel);
  } else {
    CHECK_THAT(choice.kernel, contains("-per-key"));
    CHECK(choice.obstacle == std::string(with_x ? "x is given" : "the decay is per key"));
  }
}

}  // namespace
}  // namespace qdelta::test
