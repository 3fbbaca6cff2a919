// The backward pass on tensor cores, at the sizes and lengths where it changes its ways.
#include "cuda/gpu.hpp"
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

TEST_CASE("a per-key dg keeps its relative precision on both sides of a mild decay", "[backward]") {
  Trial trial = tensor_core_trial(
      {.decay = Decay::per_key, .tokens = 2 * 64 + 21, .key_dim = 128, .value_dim = 64});
  // Every third token decays this strongly, so its dg is far below those of the others.
  const float strong = GENERATE(-5.2F, -5.3F, -20.0F);
  Case c = generate(trial.recipe);
  const auto row = static_cast<std::size_t>(c.shape().value_heads * c.shape().key_dim);
  const std::span<float> g = c.log_decay.elements<float>();
  for (std::size_t i = 0; i < g.size(); ++i) g[i] = i / row % 3 == 1 ? strong : g[i];
  const Loss loss{trial, c};
  Gradients got = loss.gradients(DType::f32);
  loss.check(got, kGradientSlack);
  const Gradients want = expected_gradients(c, {loss.d_out, loss.d_final});
  for (Index t = 1; t < c.shape().tokens; t += 3) {
    trial.check_close(got.log_decay.view().slice(1, t, t + 1),
                      want.log_decay.view().slice(1, t, t + 1), 2 * kGradientSlack);
  }
}

/// Linear attention, on the kernel that Hopper has for its gradients.
Trial linear_trial(Recipe recipe) {
  recipe.rule = Rule::linear;
  Trial trial = tensor_core_trial(recipe);
  trial.options.batch_invariant = true;  // or so few heads would take the general way
  const Case c = generate(trial.recipe);
  Results results = c.blank_results(c.v.dtype(), DType::f32);
  const std::string forward = explain(gpu(), c.inputs(), {}, results.out, trial.options).kernel;
  Gradients wanted = c.blank_gradients(c.v.dtype());
  if (forward == "chunked-wgmma" && !c.inputs().l2norm &&
      std::getenv("QDELTA_SHARED_KIB") == nullptr) {
    CHECK(
        explain_backward(gpu(), c.inputs(), c.states(), {}, wanted.views(), trial.options).kernel ==
        std::string("chunked-wgmma-linear"));
  }
  return trial;
}

TEST_CASE("linear attention: gradients at each size, packed or in a batch", "[races][backward]") {
  const auto [key_dim, value_dim] =
      GENERATE(std::pair{128, 128}, std::pair{40, 64}, std::pair{96, 24}, std::pair{64, 120});
  Recipe recipe{.decay = GENERATE(Decay::none, Decay::per_head),
                .lengths = {9 * 64 + 5, 0, 1, 64, 130, 128},
                .key_dim = key_dim,
                .value_dim = value_dim,
                .state_layout = key_dim == 96 ? StateLayout::vk : StateLayout::kv,
                .dtype = key_dim == 64 ? DType::f16 : DType::bf16};
  if (key_dim == 128) recipe.lengths = {}, recipe.batch = 2, recipe.tokens = 9 * 64 + 5;
  Trial trial = linear_trial(recipe);
  Loss{trial}.check(kGradientSlack);
}

TEST_CASE("linear attention: gradients where heads share q and k", "[backward]") {
  const Index query_heads = GENERATE(1, 2, 12);
  Trial trial = linear_trial({.tokens = 3 * 64 + 7,
                              .query_heads = query_heads,
                              .value_heads = 6,
                              .key_dim = 128,
                              .value_dim = 64,
                              .initial_state = query_heads > 1,
                              .head_map = GENERATE(HeadMap::interleaved, HeadMap::tiled)});
  Loss{trial}.check(kGradientSlack);
}

TEST_CASE("linear attention: gradients on hard kinds of input", "[kinds][backward]") {
  Trial trial = linear_trial({.tokens = 512,
                              .key_dim = 128,
                              .value_dim = 64,
                              .dtype = GENERATE(DType::bf16, DType::f16),
                              .kind = GENERATE(from_range(kInputKinds))});
  Loss{trial}.check();
}

TEST_CASE("linear attention: a gradient is the same when no other is wanted", "[backward]") {
  Trial trial = linear_trial({.tokens = 2 * 64 + 7, .key_dim = 64, .value_dim = 64});
  const Loss loss{trial};
  const Tensor d_out(loss.d_out, DType::bf16);
  const auto run = [&](const InputGradients& wanted) {
    backward(gpu(), loss.c.inputs(), loss.c.states(), {d_out, loss.d_final}, wanted, trial.options);
  };
  Gradients all = loss.c.blank_gradients(DType::bf16), singly = loss.c.blank_gradients(DType::bf16);
  run(all.views());
  run({.q = singly.q});
  run({.k = singly.k});
  run({.v = singly.v});
  run({.log_decay = singly.log_decay});
  for (const auto field : {&Gradients::q, &Gradients::k, &Gradients::v, &Gradients::log_decay}) {
    CHECK(same_bits(singly.*field, all.*field));
  }
}

TEST_CASE("gradients where several query heads read one state", "[backward]") {
  const Decay decay = GENERATE(Decay::per_head, Decay::per_key);
  const Recipe recipe{.rule = Rule::gdn,
                      .decay = decay,
                      .lengths = {64 + 21, 0, 130},
                      .query_heads = 12,
                      .key_heads = 2,
                      .value_heads = 4,
                      .key_dim = decay == Decay::per_key ? 136 : 64,
                      .value_dim = 24,
                      .x_heads = decay == Decay::per_key ? 2 : 0,
                      .l2norm = true,
                      .head_map = GENERATE(HeadMap::interleaved, HeadMap::tiled),
                      .dtype = DType::bf16};
  const Case c = generate(recipe);
  Gradients wanted = c.blank_gradients(recipe.dtype);
  CHECK_THAT(explain_backward(gpu(), c.inputs(), c.states(), {}, wanted.views()).reason,
             contains("each query head has a copy"));
  check_gradients(recipe);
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
