// The chunked kernels in f32 and f64, at sizes and lengths that the property tests do not reach.
#include "cuda/gpu.hpp"
#include "cuda/recipes.hpp"

namespace qdelta::test {
namespace {

void check_unrounded(Recipe recipe) {
  recipe.seed = seed();
  const Trial trial{backends().front(), Random(seed()), recipe, {}};
  const Case c = generate(recipe);
  trial.check_close(trial.run(c), expected(c));
}

TEST_CASE("chunks in f32 and f64, with tails of every length", "[races]") {
  Recipe recipe = tails_recipe(GENERATE(Decay::per_head, Decay::per_key));
  recipe.dtype = GENERATE(DType::f32, DType::f64);
  recipe.key_dim = GENERATE(125, 256);
  recipe.value_dim = 37;
  check_unrounded(recipe);
}

TEST_CASE("a decay close to 1 does not drift in f32") {
  check_unrounded({.rule = Rule::linear,
                   .tokens = 16384,
                   .query_heads = 1,
                   .key_heads = 1,
                   .value_heads = 1,
                   .kind = InputKind::tiny_decay});
}

}  // namespace
}  // namespace qdelta::test
