// The chunked kernels, at the sizes and lengths where they change their ways.
#include <cmath>
#include <limits>

#include "cuda/gpu.hpp"
#include "cuda/recipes.hpp"
#include "properties/loss.hpp"
#include "reference/compiled.hpp"

namespace qdelta::test {
namespace {

void check_recipe(const Recipe& recipe) {
  const Trial trial = tensor_core_trial(recipe);
  const Case c = generate(trial.recipe);
  trial.check_close(trial.run(c), expected(c));
}

TEST_CASE("every head size, over more chunks than shared memory holds", "[sizes]") {
  const Index key_dim = GENERATE(64, 96, 128, 192, 256);
  const Decay decay = GENERATE(Decay::per_head, Decay::per_key);
  for (const Index value_dim : {64, 96, 128, 192, 256, 512}) {
    check_recipe({.decay = decay,
                  .tokens = 5 * 64 + 63,
                  .query_heads = 1,
                  .key_heads = 1,
                  .value_heads = 1,
                  .key_dim = key_dim,
                  .value_dim = value_dim,
                  .l2norm = value_dim % 128 == 0,
                  .dtype = value_dim % 96 == 0 ? DType::f16 : DType::bf16});
  }
}

TEST_CASE("more states than multiprocessors, so that warpgroups share a block", "[races]") {
  const Index key_dim = GENERATE(64, 128, 192, 256);
  check_recipe({.decay = key_dim == 192 ? Decay::per_key : Decay::per_head,
                .tokens = key_dim == 128 ? 4 * 64 + 1 : 2 * 64 + 1,
                .value_heads = 72,
                .key_dim = key_dim,
                .value_dim = key_dim == 64 ? 192 : 72});
}

TEST_CASE("a wave of blocks with two warpgroups, and then one of blocks with one", "[races]") {
  for (const Index heads : {80, 96, 112}) {  // some of these, on 100 to 150 multiprocessors
    check_recipe({.tokens = 17 * 64, .value_heads = heads, .key_dim = 8, .value_dim = 200});
  }
}

TEST_CASE("tails of every length, packed beside empty sequences", "[races]") {
  check_recipe(tails_recipe(GENERATE(Decay::per_head, Decay::per_key)));
}

TEST_CASE("a long sequence is cut into segments, whose maps compose", "[races]") {
  Recipe recipe = segmented_recipe();
  SECTION("in a batch") { recipe.batch = 2; }
  SECTION("packed") { recipe.lengths = {1, 2000, 0, 300, 2047, 40}; }
  SECTION("with per-key decay") {
    recipe.decay = Decay::per_key;
    recipe.key_dim = 96;
    recipe.state_layout = StateLayout::vk;
  }
  SECTION("with the most columns whose maps are found in reverse") {
    recipe.key_dim = recipe.value_dim = 128;
    recipe.dtype = DType::f16;
  }
  SECTION("with more columns than that") { recipe.value_dim = 136; }
  SECTION("with the widest state, from zeros") {
    recipe.key_dim = 256;
    recipe.initial_state = false;
    recipe.dtype = DType::f16;
  }
  SECTION("with several query heads for each state") {
    recipe.rule = Rule::gdn;
    recipe.query_heads = 4;
  }
  const Trial trial = tensor_core_trial(recipe);
  const Case c = with_slow_forgetting(trial.recipe);
  State state(c.shape(), DType::f32, c.state_layout);
  if (c.initial_state) copy(c.initial_state, state.view());
  Tensor out = poisoned(c.shape().output(), DType::f32);
  trial.backend.forward(c.inputs(), state, out, {});
  trial.check_close({out, Tensor(state.view())}, expected(c));
}

TEST_CASE("hard kinds of input go through segments", "[kinds]") {
  Recipe recipe = segmented_recipe();
  recipe.decay = GENERATE(Decay::per_head, Decay::per_key);
  recipe.kind = GENERATE(from_range(kInputKinds));
  check_recipe(recipe);
}

TEST_CASE("segments lose no accuracy on a repeated key that is never forgotten") {
  Recipe recipe = segmented_recipe();
  recipe.rule = Rule::gdn;
  recipe.kind = GENERATE(InputKind::identical_keys, InputKind::reflecting_keys);
  recipe.tokens = 8192;
  recipe.key_dim = recipe.value_dim = 128;
  Trial trial = tensor_core_trial(recipe);
  Case c = generate(trial.recipe);
  fill(c.log_decay, -1e-4);
  const Results want = expected(c);
  const double in_segments = relative_error(trial.run(c).final_state, want.final_state);
  trial.options.batch_invariant = true;
  const double in_one_piece = relative_error(trial.run(c).final_state, want.final_state);
  CHECK(in_segments < 1.5 * in_one_piece);
  CHECK(in_segments < 0.1);
}

TEST_CASE("snapshots fall within segments, on their ends, and between chunks", "[races]") {
  Recipe recipe = segmented_recipe();
  SECTION("in a batch") { recipe.batch = 2; }
  SECTION("packed, with per-key decay") {
    recipe.lengths = {1100, 0, 30, 2047};
    recipe.decay = Decay::per_key;
  }
  const Trial trial = tensor_core_trial(recipe);
  const Case c = with_slow_forgetting(trial.recipe);
  const Index every = GENERATE(64, 192, 16, 100, 528);
  const Dims shape = state_shape(c.shape()).with(1, c.shape().tokens / every);
  Tensor got(shape, DType::f32);
  Tensor want(shape, DType::f64);
  Tensor out = poisoned(c.shape().output(), DType::bf16);
  const States states{.initial = c.initial_state, .snapshots = got, .snapshot_every = every};
  CHECK_THAT(explain(gpu(), c.inputs(), states, out).kernel, contains("chunked-"));
  forward(gpu(), c.inputs(), states, out);
  Tensor want_out(out.shape(), DType::f64);
  forward(runtime::Reference{}, c.inputs(),
          {.initial = c.initial_state, .snapshots = want, .snapshot_every = every}, want_out);
  trial.check_close({out, got}, {want_out, want});
}

TEST_CASE("time may be the innermost axis of the vectors and the output", "[races]") {
  const Trial trial =
      tensor_core_trial({.batch = 2, .tokens = 133, .key_dim = 72, .value_dim = 136});
  const Case c = generate(trial.recipe);
  const auto turned = [](const View& tensor) { return Tensor(tensor.transposed(1, 3)); };
  const Tensor q = turned(c.q), k = turned(c.k), v = turned(c.v);
  Tensor out = turned(poisoned(c.shape().output(), DType::bf16));
  Inputs in = c.inputs();
  in.q = q.view().transposed(1, 3), in.k = k.view().transposed(1, 3),
  in.v = v.view().transposed(1, 3);
  forward(gpu(), in, c.states(), out.view().transposed(1, 3));
  CHECK(same_bits(turned(out), Tensor(trial.run(c).out, DType::bf16)));
}

TEST_CASE("with batch_invariant, a long sequence has the same bits alone and in a batch",
          "[backward]") {
  Recipe recipe = segmented_recipe();
  recipe.lengths = {4159, 3000, 7, 2500};
  Trial trial = tensor_core_trial(recipe);
  trial.options.batch_invariant = true;
  const Loss all{trial, with_slow_forgetting(trial.recipe)};
  const Results results = trial.run(all.c);
  const Gradients gradients = all.gradients(DType::f32);
  trial.check_close(results, expected(all.c));
  for (const detail::Sequence& sequence : sequences_of(all.c)) {
    const Index n = sequence.slot;
    const Loss alone{trial, sequence_alone(all.c, n), Tensor(tokens_of(all.d_out, sequence)),
                     Tensor(all.d_final.view().slice(0, n, n + 1))};
    CHECK(same_bits(trial.run(alone.c).out, tokens_of(results.out, sequence)));
    const Gradients own = alone.gradients(DType::f32);
    for (const auto field :
         {&Gradients::q, &Gradients::k, &Gradients::v, &Gradients::log_decay, &Gradients::beta}) {
      CHECK(same_bits(own.*field, tokens_of(gradients.*field, sequence)));
    }
  }
}

TEST_CASE("a NaN in a late segment leaves earlier outputs correct") {
  const Trial trial = tensor_core_trial(segmented_recipe());
  Case c = with_slow_forgetting(trial.recipe);
  const Results want = expected(c);
  constexpr Index kNaNToken = 3001;
  c.v.view().set(std::numeric_limits<double>::quiet_NaN(), 0, kNaNToken, 1, 20);
  const Results got = trial.run(c);
  trial.check_close(got.out.view().slice(1, 0, kNaNToken), want.out.view().slice(1, 0, kNaNToken));
  trial.check_close(got.out.view().slice(3, 0, 20), want.out.view().slice(3, 0, 20));
  CHECK(std::isnan(got.out.view().get(0, kNaNToken, 1, 20)));
}

TEST_CASE("a state too large for fp16 is still right") {
  const Trial trial = tensor_core_trial({.tokens = 100, .key_dim = 64, .dtype = DType::f16});
  Case c = generate(trial.recipe);
  c.scale = 1e-3;
  for (float& value : c.initial_state.elements<float>()) value *= 1e5F;
  trial.check_close(trial.run(c), expected(c));
}

TEST_CASE("hard kinds of input, over many chunks", "[kinds]") {
  const InputKind kind = GENERATE(from_range(kInputKinds));
  const DType type = GENERATE(DType::bf16, DType::f16);
  const Decay decay = GENERATE(Decay::per_head, Decay::per_key);
  check_recipe({.decay = decay,
                .tokens = 512,
                .key_dim = 128,
                .value_dim = 64,
                .dtype = type,
                .kind = kind});
}

TEST_CASE("more than 65,535 heads in a batch") {
  check_recipe({.batch = 1100,
                .tokens = GENERATE(1, 16),
                .query_heads = 1,
                .key_heads = 1,
                .value_heads = 60,
                .key_dim = 8,
                .value_dim = 8});
}

}  // namespace
}  // namespace qdelta::test
