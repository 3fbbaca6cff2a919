// The backward pass on tensor cores, at the sizes and lengths where it changes its ways.
#include "cuda/recipes.hpp"
#include "properties/loss.hpp"

namespace qdelta::test {
namespace {

/// A gradient is rounded about twice as often as an output.
constexpr double kGradientSlack = 1.5;

void check_gradients(const Recipe& recipe) {
  Trial trial = tensor_core_trial(recipe);
  Loss{trial}.check(kGradientSlack);
}

TEST_CASE("gradients at every head size", "[sizes][backward]") {
  const Index key_dim = GENERATE(64, 96, 128, 192, 256);
  const Decay decay = GENERATE(Decay::per_head, Decay::per_key);
  for (const Index value_dim : {64, 96, 192, 512}) {
    check_gradients({.decay = decay,
                     .tokens = 4 * 64 + 63,
                     .query_heads = 1,
                     .key_heads = 1,
                     .value_heads = value_dim < 128 ? 3 : 1,
                     .key_dim = key_dim,
                     .value_dim = value_dim,
                     .l2norm = value_dim % 96 != 0,
                     .dtype = value_dim % 192 == 0 ? DType::f16 : DType::bf16});
  }
}

TEST_CASE("gradients of more chunks than there are multiprocessors", "[races][backward]") {
  const Index key_dim = GENERATE(64, 128, 256);
  check_gradients({.decay = key_dim == 64 ? Decay::per_key : Decay::per_head,
                   .tokens = 3 * 64 + 1,
                   .query_heads = 36,
                   .key_heads = 36,
                   .value_heads = 72,
                   .key_dim = key_dim,
                   .value_dim = 72,
                   .l2norm = true});
}

TEST_CASE("the per-key epilogue, with a caller's x and shared heads", "[races][backward]") {
  const Index key_dim = GENERATE(24, 128, 200);
  const Decay decay = GENERATE(Decay::per_head, Decay::per_key);
  check_gradients({.rule = Rule::gdn,
                   .decay = decay,
                   .tokens = 2 * 64 + 21,
                   .query_heads = key_dim == 24 ? 24 : 48,
                   .key_heads = 24,
                   .value_heads = 48,
                   .key_dim = key_dim,
                   .value_dim = key_dim == 24 ? 72 : 8,
                   .x_heads = decay == Decay::per_key ? 24 : 48,
                   .l2norm = true,
                   .dtype = key_dim == 200 ? DType::f16 : DType::bf16});
}

TEST_CASE("gradients of few chunks, where many heads share q and k", "[races][backward]") {
  check_gradients({.rule = GENERATE(Rule::linear, Rule::qdelta),
                   .tokens = 64 + 21,
                   .query_heads = 2,
                   .key_heads = 2,
                   .value_heads = 30,
                   .key_dim = 128,
                   .value_dim = 64,
                   .l2norm = true,
                   .head_map = GENERATE(HeadMap::interleaved, HeadMap::tiled)});
}

TEST_CASE("gradients of tails of every length, beside empty sequences", "[races][backward]") {
  check_gradients(tails_recipe(GENERATE(Decay::per_head, Decay::per_key)));
}

TEST_CASE("the gradient of the state goes back through segments", "[backward]") {
  Recipe recipe = segmented_recipe();
  SECTION("in a batch") { recipe.batch = 2; }
  SECTION("packed") { recipe.lengths = {1, 2000, 0, 300, 2047, 40}; }
  SECTION("with per-key decay") {
    recipe.decay = Decay::per_key;
    recipe.state_layout = StateLayout::vk;
  }
  Trial trial = tensor_core_trial(recipe);
  Loss{trial, with_slow_forgetting(trial.recipe)}.check(kGradientSlack);
}

TEST_CASE("gradients on hard kinds of input, over many chunks", "[kinds][backward]") {
  Trial trial = tensor_core_trial({.decay = GENERATE(Decay::per_head, Decay::per_key),
                                   .tokens = 512,
                                   .key_dim = 128,
                                   .value_dim = 64,
                                   .dtype = GENERATE(DType::bf16, DType::f16),
                                   .kind = GENERATE(from_range(kInputKinds))});
  Loss{trial}.check();
}

TEST_CASE("gradients of more than 65,535 heads in a batch", "[backward]") {
  check_gradients({.batch = 1100,
                   .tokens = 2,
                   .query_heads = 1,
                   .key_heads = 1,
                   .value_heads = 60,
                   .key_dim = 8,
                   .value_dim = 8});
}

}  // namespace
}  // namespace qdelta::test
