// The chunked kernels in f32 and f64, at sizes and lengths that the property tests do not reach.
#include "cuda/gpu.hpp"
#include "cuda/recipes.hpp"
#include "properties/loss.hpp"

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

void check_unrounded_gradients(Recipe recipe) {
  recipe.seed = seed();
  Trial trial{backends().front(), Random(seed()), recipe, {}};
  Loss{trial}.check(1);
}

TEST_CASE("their gradients, with tails of every length", "[races][backward]") {
  Recipe recipe = tails_recipe(GENERATE(Decay::per_head, Decay::per_key));
  recipe.dtype = GENERATE(DType::f32, DType::f64);
  recipe.key_dim = GENERATE(20, 125, 256);
  recipe.value_dim = 37;
  check_unrounded_gradients(recipe);
}

TEST_CASE("their gradients, where several query heads read one state", "[backward]") {
  check_unrounded_gradients({.rule = Rule::gdn,
                             .batch = 2,
                             .tokens = 3 * 64 + 17,
                             .query_heads = 6,
                             .key_heads = 1,
                             .value_heads = 2,
                             .key_dim = 96,
                             .value_dim = 72,
                             .l2norm = true,
                             .head_map = GENERATE(HeadMap::interleaved, HeadMap::tiled)});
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
