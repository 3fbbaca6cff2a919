// The decode kernels, on the calls that engines make. Their f32 states are held to f32 accuracy.
#include <cmath>
#include <string>

#include "cuda/gpu.hpp"
#include "cuda/recipes.hpp"
#include "reference/compiled.hpp"

namespace qdelta::test {
namespace {

constexpr Options kRecurrent{.method = Method::recurrent};

/// Packed sequences that commit a random number of their tokens.
struct Drafts {
  Trial trial;
  Case c = generate(trial.recipe);
  Tensor commit{{std::ssize(trial.recipe.lengths)}, DType::i32};

  explicit Drafts(const Recipe& recipe) : trial(tensor_core_trial(recipe)) {
    for (const detail::Sequence& sequence : sequences_of(c)) {
      commit.view().set(trial.random.integer(0, sequence.length()), sequence.slot);
    }
  }

  template <class Where>
  Results run(Where&& executor, DType out_type, const Tensor& initial) const {
    Results results{poisoned(c.shape().output(), out_type), initial};
    forward(executor, c.inputs(), states(results.final_state), results.out, kRecurrent);
    return results;
  }

  [[nodiscard]] States states(Tensor& pool) const {
    return {.initial = pool, .final = pool, .layout = c.state_layout, .commit = commit};
  }

  void check(const std::string& kernel, DType state_type) const {
    const Tensor initial(c.initial_state, state_type);
    Results got = run(gpu(), c.v.dtype(), initial);
    CHECK(explain(gpu(), c.inputs(), states(got.final_state), got.out, kRecurrent).kernel ==
          kernel);
    const Results want = run(runtime::Reference{}, DType::f64, Tensor(initial, DType::f64));
    trial.check_close(got.out, want.out, 0.5);  // rounded once
    if (state_type != DType::f32) return trial.check_close(got.final_state, want.final_state, 0.5);
    INFO(trial.describe());
    CHECK(relative_error(got.final_state, want.final_state) <=
          (trial.recipe.kind == InputKind::ordinary ? 2e-6 : 1e-5));
  }
};

TEST_CASE("decode in each rule, layout and type of state", "[races]") {
  const bool drafts = GENERATE(false, true);
  const Decay decay = GENERATE(Decay::none, Decay::per_head, Decay::per_key);
  const StateLayout layout = GENERATE(StateLayout::kv, StateLayout::vk);
  const DType type = GENERATE(DType::bf16, DType::f16);
  for (const auto& [rule, key_dim] :
       {std::pair{Rule::qdelta, 128}, {Rule::gdn, 72}, {Rule::linear, 8}}) {
    const Drafts call({.rule = rule,
                       .decay = decay,
                       .lengths = drafts ? std::vector<Index>{5, 0, 8, 1, 9, 16, 17, 30, 4, 8, 12}
                                         : std::vector<Index>{1, 1, 0, 1, 1, 1, 1},
                       .value_heads = 4,
                       .key_dim = key_dim,
                       .value_dim = 80,
                       .l2norm = rule != Rule::gdn,
                       .state_layout = layout,
                       .dtype = type});
    const char* kernel = drafts && decay != Decay::per_key ? "decode-mma" : "decode";
    call.check(kernel, DType::f32);
    call.check(kernel, type);
  }
}

TEST_CASE("decode of a batch that is large enough for wide warps") {
  const StateLayout layout = GENERATE(StateLayout::kv, StateLayout::vk);
  const auto [type, key_dim] = GENERATE(std::pair{DType::bf16, 128}, std::pair{DType::f16, 72});
  const Decay decay =
      layout == StateLayout::kv && type == DType::f16 ? Decay::per_key : Decay::per_head;
  std::vector<Index> lengths(48, 1);
  lengths[3] = 0;
  lengths[7] = 2;
  const Drafts call({.rule = Rule::qdelta,
                     .decay = decay,
                     .lengths = lengths,
                     .value_heads = 32,
                     .key_dim = key_dim,
                     .value_dim = 96,
                     .l2norm = true,
                     .state_layout = layout,
                     .dtype = type});
  call.check("decode", DType::f32);
  call.check("decode", type);
}

TEST_CASE("drafts on hard kinds of input", "[kinds]") {
  const Drafts call({.lengths = {7, 8, 15, 3},
                     .key_dim = 128,
                     .value_dim = 32,
                     .kind = GENERATE(from_range(kInputKinds))});
  call.check("decode-mma", DType::f32);
}

TEST_CASE("a NaN in a rejected draft reaches neither the state nor earlier outputs") {
  Drafts call({.lengths = {8, 13}, .key_dim = 64, .value_dim = 32, .l2norm = true});
  fill(call.commit, 3);
  const Results clean = call.run(gpu(), DType::bf16, call.c.initial_state);
  const auto input = GENERATE(&Case::q, &Case::k, &Case::v, &Case::log_decay, &Case::beta);
  for (const Index token : {3, 11}) fill((call.c.*input).view().select(1, token), NAN);
  const Results got = call.run(gpu(), DType::bf16, call.c.initial_state);
  CHECK(same_bits(got.final_state, clean.final_state));
  for (const Index first : {0, 8}) {
    CHECK(same_bits(got.out.view().slice(1, first, first + 3),
                    clean.out.view().slice(1, first, first + 3)));
  }
  CHECK(std::isnan(got.out.view().get(0, 3, 0, 0)));
}

}  // namespace
}  // namespace qdelta::test
