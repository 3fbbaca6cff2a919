// Results agree with the reference, on every kind of input and shape.
#include <cmath>
#include <limits>

#include "properties/cases.hpp"

namespace qdelta::test {
namespace {

void check_against_reference(const Trial& trial) {
  const Case c = generate(trial.recipe);
  trial.check_close(trial.run(c), expected(c));
}

TEST_CASE("the worked example") {
  const std::vector<float> q{0, 1}, k{1, 0}, v{3}, half{0.5F}, before{1, 2};
  const Inputs in{.q = view(q, {1, 1, 1, 2}),
                  .k = view(k, {1, 1, 1, 2}),
                  .v = view(v, {1, 1, 1, 1}),
                  .beta = view(half, {1, 1, 1}),
                  .lambda = view(half, {1, 1, 1}),
                  .scale = 1.0};
  for (const Backend& backend : backends()) {
    for (const Method method : {Method::recurrent, Method::chunked}) {
      std::vector<float> after(2), out(1);
      backend.forward(in, {view(before, {1, 1, 2, 1}), view(after, {1, 1, 2, 1})},
                      view(out, {1, 1, 1, 1}), {.method = method});
      CHECK(after == std::vector<float>{1.5F, 2});
      CHECK(out[0] == 2);
    }
  }
}

TEST_CASE("ordinary input, in every rule, shape and convention") {
  for_each_trial(check_against_reference, 3);
}

TEST_CASE("the kinds of input that have broken other kernels") {
  for_each_trial(
      [](Trial& trial) {
        const auto last = static_cast<Index>(kInputKinds.size()) - 1;
        trial.recipe.kind = kInputKinds[static_cast<std::size_t>(trial.random.integer(1, last))];
        if (trial.recipe.decay == Decay::none) trial.recipe.decay = Decay::per_head;
        check_against_reference(trial);
      },
      4);
}

TEST_CASE("packed sequences, empty ones among them") {
  for_each_trial([](Trial& trial) {
    trial.pack_sequences();
    Case c = generate(trial.recipe);
    if (trial.random.chance()) c.cu_seqlens = Tensor(c.cu_seqlens, DType::i64);
    trial.check_close(trial.run(c), expected(c));
  });
}

TEST_CASE("the largest and the most lopsided heads") {
  for_each_trial(
      [](Trial& trial) {
        Recipe& r = trial.recipe;
        r.key_dim = trial.random.pick<Index>({1, 129, 256, 512, 513});
        r.value_dim = trial.random.pick<Index>({127, 256, 512, 515});
        if (trial.random.chance()) std::swap(r.key_dim, r.value_dim);
        r.query_heads = r.key_heads = r.value_heads = r.batch = 1;
        r.x_heads = 0;
        r.tokens = 35;
        check_against_reference(trial);
      },
      0.1);
}

TEST_CASE("no tokens, and no sequences") {
  for_each_trial(
      [](Trial& trial) {
        (trial.random.chance(0.7) ? trial.recipe.tokens : trial.recipe.batch) = 0;
        const Case c = generate(trial.recipe);
        CHECK(relative_error(trial.run(c).final_state, expected(c).final_state) == 0);
      },
      0.3);
}

TEST_CASE("a scale, and gates that all heads share") {
  for_each_trial(
      [](Trial& trial) {
        Case c = generate(trial.recipe);
        c.scale = trial.random.uniform(-2, 2);
        if (!c.beta) c.beta = trial.random.uniform(c.v.shape().without(3), 0, 1, DType::f32);
        c.beta = Tensor(c.beta.view().slice(2, 0, 1));
        c.lambda = Tensor(c.lambda.view().slice(2, 0, 1));
        trial.check_close(trial.run(c), expected(c));
      },
      0.5);
}

TEST_CASE("each tensor in a type of its own") {
  for_each_trial([](Trial& trial) {
    const auto any_type = [&] { return trial.random.pick({DType::f32, DType::bf16, DType::f16}); };
    trial.recipe.dtype = DType::f32;
    Case c = generate(trial.recipe);
    for (Tensor* tensor :
         {&c.q, &c.k, &c.v, &c.log_decay, &c.beta, &c.lambda, &c.x, &c.initial_state}) {
      *tensor = Tensor(*tensor, any_type());
    }
    trial.recipe.dtype = c.q.dtype();
    const Results want = expected(c);
    Results got = c.blank_results(any_type(), any_type());
    trial.backend.forward(c.inputs(), c.states(got.final_state), got.out, trial.options);
    const auto check_rounded = [&](const Tensor& result, const Tensor& exact) {
      const double rounding = relative_error(Tensor(exact, result.dtype()), exact);
      trial.check_close(result, exact, 2 + rounding / trial.tolerance());
    };
    check_rounded(got.out, want.out);
    check_rounded(got.final_state, want.final_state);
  });
}

TEST_CASE("any strides, with nothing between the elements read or written") {
  for_each_trial([](Trial& trial) {
    const Case c = generate(trial.recipe);
    const Results want = expected(c);
    Random& random = trial.random;
    const Scattered q(c.q, random), k(c.k, random), v(c.v, random), g(c.log_decay, random);
    const Scattered beta(c.beta, random), lambda(c.lambda, random), x(c.x, random);
    const Scattered initial(c.initial_state, random);
    Scattered out(poisoned(want.out.shape(), trial.result_type()), random);
    Scattered final(poisoned(want.final_state.shape(), trial.result_type()), random);
    Inputs in = c.inputs();
    in.q = q.view(), in.k = k.view(), in.v = v.view(), in.log_decay = g.view();
    in.beta = beta.view(), in.lambda = lambda.view(), in.x = x.view();
    trial.backend.forward(in, {initial.view(), final.view(), c.state_layout}, out.view(),
                          trial.options);
    trial.check_close(out.view(), want.out);
    trial.check_close(final.view(), want.final_state);
    CHECK(out.gaps_untouched());
    CHECK(final.gaps_untouched());
  });
}

}  // namespace
}  // namespace qdelta::test
