// The fused kernel, on so few multiprocessors that it takes small calls, many jobs to a block.
#include <cmath>
#include <limits>

#include "cuda/gpu.hpp"
#include "cuda/recipes.hpp"
#include "reference/compiled.hpp"

namespace qdelta::test {
namespace {

constexpr Index kHeads = 4 * kFewMultiprocessors;

Recipe fused_recipe(Decay decay) {
  return {.decay = decay,
          .batch = 2,
          .tokens = 11 * 32 + 5,
          .value_heads = kHeads,
          .key_dim = 128,
          .value_dim = 128,
          .dtype = DType::bf16};
}

KernelChoice choice_on(runtime::StagedCuda& executor, const Case& c, const Options& options = {}) {
  Results results = c.blank_results(c.v.dtype(), DType::f32);
  return explain(executor, c.inputs(), c.states(results.final_state), results.out, options);
}

/// On other GPUs, these tests hold two passes to the same results.
bool has_fused_kernel() {
  return choice_on(gpu(), generate(fused_recipe(Decay::per_head))).kernel !=
         std::string("chunked-mma");
}

/// Updates the states in place.
Results run_fused(const Case& c, runtime::StagedCuda& executor = small_gpu()) {
  REQUIRE(choice_on(executor, c).kernel ==
          std::string(has_fused_kernel() ? "chunked-fused" : "chunked-mma"));
  State state(c.shape(), DType::f32, c.state_layout);
  if (c.initial_state) copy(c.initial_state, state.view());
  Tensor out = poisoned(c.shape().output(), c.v.dtype());
  forward(executor, c.inputs(), state, out);
  return {out, Tensor(state.view())};
}

void check_fused(const Recipe& recipe) {
  const Trial trial = tensor_core_trial(recipe);
  const Case c = generate(trial.recipe);
  trial.check_close(run_fused(c), expected(c));
}

TEST_CASE("the passes are fused where the states fill the GPU") {
  if (!has_fused_kernel()) return;
  Recipe recipe = fused_recipe(Decay::per_head);
  recipe.tokens = 1024;
  CHECK(choice_on(gpu(), generate(recipe)).kernel == std::string("chunked-wgmma"));
  CHECK(choice_on(small_gpu(), generate(recipe), {.batch_invariant = true}).kernel ==
        std::string("chunked-wgmma"));
  CHECK(choice_on(small_gpu(), generate(recipe)).kernel == std::string("chunked-fused"));
  recipe.key_dim = 136;
  CHECK(choice_on(small_gpu(), generate(recipe)).obstacle == std::string("K is above 128"));
}

TEST_CASE("fused: head sizes, types and rules", "[sizes]") {
  Recipe recipe = fused_recipe(GENERATE(Decay::per_head, Decay::per_key));
  recipe.key_dim = GENERATE(40, 64, 96, 128);
  recipe.l2norm = recipe.key_dim % 64 == 0;
  SECTION("one warpgroup") { recipe.value_dim = 56; }
  SECTION("fp16") { recipe.dtype = DType::f16; }
  SECTION("a caller's x") { recipe.x_heads = kHeads; }
  SECTION("no erasing") { recipe.rule = Rule::linear; }
  check_fused(recipe);
}

TEST_CASE("fused: several blocks to a state") {
  Recipe recipe = fused_recipe(Decay::per_head);
  recipe.tokens = 50;
  recipe.value_dim = 232;
  check_fused(recipe);
}

TEST_CASE("fused: a long sequence among many short ones is cut into segments") {
  Recipe recipe = segmented_recipe();
  recipe.decay = GENERATE(Decay::per_head, Decay::per_key);
  recipe.lengths.assign(400, 17);
  recipe.lengths[5] = 6000;
  const Trial trial = tensor_core_trial(recipe);
  const Case c = with_slow_forgetting(trial.recipe);
  trial.check_close(run_fused(c, gpu()), expected(c));
}

TEST_CASE("fused: the warpgroups of a long packed sequence get an SM each", "[races]") {
  gpu();
  runtime::StagedCuda eight({.limits = {gpu_limits().shared_bytes, 8}});
  Recipe recipe = fused_recipe(Decay::per_head);
  recipe.lengths = {17, 40, 1, 333, 0, 33, 64, 90};
  recipe.value_heads = 2;
  SECTION("through buffers") {}
  SECTION("with states that they do not take") { recipe.key_dim = 72; }
  SECTION("with several blocks to a state") {
    recipe.query_heads = recipe.key_heads = recipe.value_heads = 1;
    recipe.value_dim = 200;
  }
  const Trial trial = tensor_core_trial(recipe);
  const Case c = generate(trial.recipe);
  trial.check_close(run_fused(c, eight), expected(c));
}

TEST_CASE("fused: frequent snapshots pass through buffers", "[races]") {
  Recipe recipe = fused_recipe(Decay::per_head);
  recipe.key_dim = 112;
  recipe.value_dim = 104;
  const bool values_first = GENERATE(false, true);
  if (values_first) recipe.lengths = {200, 0, 16, 333, 90};
  const Trial trial = tensor_core_trial(recipe);
  const Case c = generate(trial.recipe);
  const Index every = GENERATE(16, 80);
  Dims shape = state_shape(c.shape()).with(1, c.shape().tokens / every);
  if (values_first) std::swap(shape[3], shape[4]);
  const auto states = [&](Tensor& snapshots, Tensor& final) {
    return States{.initial = c.initial_state,
                  .final = final,
                  .snapshots = values_first ? snapshots.view().transposed(3, 4) : snapshots.view(),
                  .snapshot_every = every};
  };
  Tensor got_snapshots(shape, DType::f32), want_snapshots(shape, DType::f64);
  Results got = c.blank_results(DType::bf16, DType::f32);
  Results want = c.blank_results(DType::f64, DType::f64);
  const States on_gpu = states(got_snapshots, got.final_state);
  if (has_fused_kernel())
    CHECK(explain(small_gpu(), c.inputs(), on_gpu, got.out).kernel == std::string("chunked-fused"));
  forward(small_gpu(), c.inputs(), on_gpu, got.out);
  forward(runtime::Reference{}, c.inputs(), states(want_snapshots, want.final_state), want.out);
  trial.check_close(got, want);
  trial.check_close(got_snapshots, want_snapshots);
}

TEST_CASE("fused or not, a per-key g in 16 bits gives the bits of the same numbers in f32",
          "[races]") {
  Recipe recipe = fused_recipe(Decay::per_key);
  recipe.key_dim = GENERATE(40, 64, 128);
  recipe.tokens = 3 * 32 + 5;
  const Trial trial = tensor_core_trial(recipe);
  Case narrow = generate(trial.recipe), wide = narrow;
  narrow.log_decay = Tensor(narrow.log_decay.view(), GENERATE(DType::bf16, DType::f16));
  wide.log_decay = Tensor(narrow.log_decay.view(), DType::f32);
  const auto in_two_passes = [&](const Case& c) {
    Results results = c.blank_results(DType::bf16, DType::f32);
    forward(gpu(), c.inputs(), c.states(results.final_state), results.out,
            {.batch_invariant = true});
    return results;
  };
  for (const bool fused : {true, false}) {
    const Results got = fused ? run_fused(narrow) : in_two_passes(narrow);
    const Results want = fused ? run_fused(wide) : in_two_passes(wide);
    trial.check_close(got, expected(wide));
    CHECK(same_bits(got.out, want.out));
    CHECK(same_bits(got.final_state, want.final_state));
  }
}

TEST_CASE("fused: hard kinds of input", "[kinds]") {
  Recipe recipe = fused_recipe(GENERATE(Decay::per_head, Decay::per_key));
  recipe.kind = GENERATE(from_range(kInputKinds));
  recipe.dtype = GENERATE(DType::bf16, DType::f16);
  recipe.batch = 1;
  check_fused(recipe);
}

TEST_CASE("fused: short sequences, whose states pass through buffers", "[races]") {
  Recipe recipe = tails_recipe(GENERATE(Decay::per_head, Decay::per_key));
  recipe.state_layout = GENERATE(StateLayout::kv, StateLayout::vk);
  recipe.initial_state = GENERATE(true, false);
  recipe.key_dim = 112;
  recipe.value_dim = 104;
  check_fused(recipe);
}

TEST_CASE("fused: inputs with time innermost need no copy, and give the same bits", "[races]") {
  Recipe recipe = fused_recipe(GENERATE(Decay::per_head, Decay::per_key));
  recipe.tokens = 5 * 32 + 8;
  recipe.key_dim = 72;
  recipe.value_dim = GENERATE(56, 120);
  const Case c = generate(tensor_core_trial(recipe).recipe);
  const Results want = run_fused(c);

  const auto turned = [](const View& tensor) { return Tensor(tensor.transposed(1, 3)); };
  const Tensor q = turned(c.q), k = turned(c.k), v = turned(c.v);
  Inputs in = c.inputs();
  in.q = q.view().transposed(1, 3);
  in.k = k.view().transposed(1, 3);
  in.v = v.view().transposed(1, 3);
  Results got = c.blank_results(c.v.dtype(), DType::f32);
  const States states = c.states(got.final_state);
  if (has_fused_kernel())
    CHECK(explain(small_gpu(), in, states, got.out).reason ==
          std::string(choice_on(small_gpu(), c).reason));
  forward(small_gpu(), in, states, got.out);
  CHECK(same_bits(got.out, want.out));
  CHECK(same_bits(got.final_state, want.final_state));
}

TEST_CASE("fused: so do runs of tokens that start anywhere", "[races]") {
  const Index stride = GENERATE(range(117, 125));
  const Index skipped = stride % 3;
  Recipe recipe = fused_recipe(Decay::per_head);
  recipe.tokens = stride - 2 * skipped;
  recipe.key_dim = stride % 2 == 0 ? 40 : 120;
  recipe.value_dim = stride < 120 ? 56 : (stride < 123 ? 128 : 200);
  const Case c = generate(tensor_core_trial(recipe).recipe);
  const Results want = run_fused(c);

  std::vector<Tensor> buffers;  // with NaN between the runs
  buffers.reserve(3);
  Inputs in = c.inputs();
  for (View* input : {&in.q, &in.k, &in.v}) {
    const Dims& s = input->shape;
    const MutableView runs =
        buffers.emplace_back(poisoned({s[0], s[2], s[3], stride}, input->dtype))
            .view()
            .slice(3, skipped, skipped + s[1])
            .transposed(1, 3)
            .transposed(2, 3);
    copy(*input, runs);
    *input = runs;
  }
  Results got = c.blank_results(c.v.dtype(), DType::f32);
  const States states = c.states(got.final_state);
  if (has_fused_kernel())
    CHECK(explain(small_gpu(), in, states, got.out).reason ==
          std::string(choice_on(small_gpu(), c).reason));
  forward(small_gpu(), in, states, got.out);
  CHECK(same_bits(got.out, want.out));
  CHECK(same_bits(got.final_state, want.final_state));
}

TEST_CASE("fused: a NaN leaves earlier outputs and other columns of the state correct") {
  const Trial trial = tensor_core_trial(fused_recipe(GENERATE(Decay::per_head, Decay::per_key)));
  Case c = generate(trial.recipe);
  const Results want = expected(c);
  constexpr Index kNaNToken = 201;
  c.v.view().set(std::numeric_limits<double>::quiet_NaN(), 0, kNaNToken, 1, 20);
  const Results got = run_fused(c);
  trial.check_close(got.out.view().slice(1, 0, kNaNToken), want.out.view().slice(1, 0, kNaNToken));
  trial.check_close(got.final_state.view().slice(3, 0, 20),
                    want.final_state.view().slice(3, 0, 20));
  CHECK(std::isnan(got.out.view().get(0, kNaNToken, 1, 20)));
}

}  // namespace
}  // namespace qdelta::test
