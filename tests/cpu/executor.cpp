// The executor's own options, and the numbers at the edges of each type.
#include <cmath>

#include "properties/cases.hpp"
#include "runtime/runtime.hpp"

namespace qdelta::test {
namespace {

TEST_CASE("an executor says which instruction set it has") {
  for (const std::string& name : runtime::instruction_sets()) {
    CHECK(runtime::cpu({}, name).instruction_set() == name);
  }
  CHECK_THROWS_WITH(runtime::cpu({}, "mmx"), contains("instruction_set: expected one that"));
  CHECK_THROWS_WITH(runtime::cpu({.threads = -1}), "threads: expected 0 or more, got -1");
}

TEST_CASE("the report names the kernel, and what keeps a call off a faster one") {
  const auto report_for = [](Recipe recipe, const Options& options = {}, DType state = DType::f32) {
    recipe.key_dim = 32;
    const Case c = generate(recipe);
    Results results = c.blank_results(DType::f32, state);
    return explain(runtime::cpu(), c.inputs(), c.states(results.final_state), results.out, options);
  };
  const auto check = [](const KernelChoice& report, const std::string& kernel, Method method,
                        const std::string& obstacle) {
    CHECK(report.kernel == kernel);
    CHECK(report.method == method);
    CHECK(report.obstacle == obstacle);
    CHECK(*report.reason != '\0');
  };
  const Recipe step{.tokens = 1, .value_dim = 32};
  check(report_for({.tokens = 6}), "chunked", Method::chunked, "");
  check(report_for({.lengths = {40, 1}}), "chunked-and-recurrent", Method::automatic, "");
  check(report_for(step), "recurrent-key-major", Method::recurrent, "");
  check(report_for(step, {.method = Method::chunked}), "chunked", Method::chunked, "");
  check(report_for({.tokens = 5, .value_dim = 32, .state_layout = StateLayout::vk}),
        "recurrent-value-major", Method::recurrent, "");
  check(report_for({.tokens = 1, .value_dim = 33}), "recurrent-copy", Method::recurrent,
        "V is not a whole number of vectors");
  check(report_for(step, {}, DType::bf16), "recurrent-copy", Method::recurrent,
        "the initial and the final state differ in type");
  check(report_for({.value_dim = 32}, {.method = Method::recurrent}), "recurrent-key-major",
        Method::recurrent, "the options ask for the token loop");

  const Case c = generate({});
  check(explain_backward(runtime::cpu(), c.inputs(), c.states(), {c.v}, {}), "chunked-backward",
        Method::chunked, "");
}

TEST_CASE("precision follows the widest tensor, unless it is set") {
  const Case c = generate({.seed = seed()});
  const Results want = expected(c);
  const auto error = [&](DType type, Precision precision) {
    return relative_error(evaluate(runtime::cpu(), c, type, {.precision = precision}).out,
                          want.out);
  };
  CHECK(error(DType::f64, Precision::automatic) < 1e-14);
  CHECK(error(DType::f64, Precision::f32) > 1e-8);
  CHECK(error(DType::f32, Precision::f64) < error(DType::f32, Precision::automatic));
}

TEST_CASE("normalisation takes vectors whose squares overflow a float") {
  Case c = generate({.l2norm = true, .seed = seed()});
  for (float& value : c.k.elements<float>()) value *= 1e25F;
  CHECK(relative_error(evaluate(runtime::cpu(), c, DType::f32).out, expected(c).out) < 2e-6);
}

TEST_CASE("chunks do not drift over a million tokens of tiny decay") {
  constexpr Index kTokens = Index{1} << (QDELTA_SANITIZED ? 15 : 20);
  for (const Decay decay : {Decay::per_head, Decay::per_key}) {
    // Nothing is written, so the state has a closed form, and no write hides an error.
    Case c = generate({.rule = Rule::linear,
                       .decay = decay,
                       .tokens = 1,
                       .query_heads = 1,
                       .key_heads = 1,
                       .value_heads = 1,
                       .key_dim = 4,
                       .value_dim = 16});
    fill(c.log_decay, -1e-6);
    fill(c.v, 0);
    Inputs in = c.inputs();
    for (View* tensor : {&in.q, &in.k, &in.v, &in.log_decay, &in.beta}) {
      if (!*tensor) continue;
      tensor->shape[1] = kTokens;
      tensor->strides[1] = 0;
    }
    Tensor out(in.shape().output(), DType::bf16);
    Tensor want(c.initial_state, DType::f64);
    for (double& value : want.elements<double>()) value *= std::exp(-1e-6 * double(kTokens));
    for (const std::string& name : runtime::instruction_sets()) {
      Tensor got(want.shape());
      forward(runtime::cpu({}, name), in, c.states(got), out);
      CAPTURE(name, decay);
      CHECK(relative_error(got, want) < 1e-5);
    }
  }
}

TEST_CASE("neither method drifts over 16,384 tokens that write under tiny decay") {
  for (const StateLayout layout : {StateLayout::kv, StateLayout::vk}) {
    Case c = generate({.rule = Rule::linear,
                       .decay = layout == StateLayout::kv ? Decay::per_head : Decay::per_key,
                       .tokens = 16384,
                       .query_heads = 1,
                       .key_heads = 1,
                       .value_heads = 1,
                       .value_dim = 16,
                       .state_layout = layout});
    fill(c.log_decay, -1e-6);
    const Results want = expected(c);
    for (const std::string& name : runtime::instruction_sets()) {
      for (const Method method : {Method::chunked, Method::recurrent}) {
        const Results got = evaluate(runtime::cpu({}, name), c, DType::f32, {.method = method});
        CAPTURE(name, layout, method);
        CHECK(relative_error(got.final_state, want.final_state) < 5e-6);
      }
    }
  }
}

TEST_CASE("a step on 16-bit states is one on f32 states, rounded once") {
  for (const std::string& name : runtime::instruction_sets()) {
    for (int variant = 0; variant < 16; ++variant) {
      const DType type = (variant & 1) != 0 ? DType::bf16 : DType::f16;
      const StateLayout layout = (variant & 2) != 0 ? StateLayout::kv : StateLayout::vk;
      Case c = generate({.rule = (variant & 4) != 0 ? Rule::qdelta : Rule::linear,
                         .decay = (variant & 8) != 0 ? Decay::per_key : Decay::per_head,
                         .batch = 2,
                         .tokens = 1,
                         .key_dim = 64,
                         .value_dim = 224,
                         .state_layout = layout,
                         .seed = seed()});
      c.initial_state = Tensor(c.initial_state, type);
      runtime::Cpu cpu = runtime::cpu({}, name);
      Results got = c.blank_results(DType::f32, type);
      const States states = c.states(got.final_state);
      CAPTURE(name, variant);
      CHECK(explain(cpu, c.inputs(), states, got.out).kernel != std::string("recurrent-copy"));
      forward(cpu, c.inputs(), states, got.out);
      const Results want = expected(c);
      CHECK(relative_error(got.out, want.out) < 2e-6);
      // Rounding the other way in a few entries gives this much, and truncation 30 times more.
      CHECK(relative_error(got.final_state, Tensor(want.final_state, type)) <
            (type == DType::bf16 ? 1.5e-4 : 2e-5));

      // Rounding this NaN as a number would carry into its sign, and give zero.
      c.v.elements<float>()[0] = detail::bits_as<float>(0x7fffffffU);
      forward(cpu, c.inputs(), states, got.out);
      CHECK(std::isnan(got.final_state.view().get(0, 0, 0, 0)));
    }
  }
}

TEST_CASE("vector conversions agree with scalar ones on every 16-bit pattern and near each tie") {
  // A sequence of no tokens copies its state, through the same code as every other tensor.
  const Case none = generate({.tokens = 0,
                              .query_heads = 1,
                              .key_heads = 1,
                              .value_heads = 1,
                              .key_dim = 256,
                              .value_dim = 256});
  const Dims shape = state_shape(none.shape());
  std::vector<std::uint16_t> patterns(65536);
  for (std::size_t at = 0; at < patterns.size(); ++at) patterns[at] = std::uint16_t(at);
  const auto check_copy = [&](const std::string& name, const View& from, DType type) {
    Tensor got(shape, type);
    Tensor out(none.shape().output());
    forward(runtime::cpu({}, name), none.inputs(), {from, got}, out);
    const Tensor want(from, type);
    Index wrong = 0;
    for (Index at = 0; at < 65536; ++at) {
      const double a = got.view().get(0, 0, 0, at);
      const double b = want.view().get(0, 0, 0, at);
      wrong += a == b || (std::isnan(a) && std::isnan(b)) ? 0 : 1;
    }
    CHECK(wrong == 0);
  };
  for (const std::string& name : runtime::instruction_sets()) {
    for (const DType type : {DType::bf16, DType::f16}) {
      const View all{patterns.data(), type, shape, detail::row_major_strides(shape)};
      check_copy(name, all, DType::f32);
      for (const std::uint32_t nudge : {0x0fffU, 0x1000U, 0x1001U, 0x7fffU, 0x8000U, 0x8001U}) {
        Tensor near(all, DType::f32);
        for (float& value : near.elements<float>()) {
          value = detail::bits_as<float>(detail::bits_as<std::uint32_t>(value) | nudge);
        }
        check_copy(name, near, type);
      }
    }
  }
}

}  // namespace
}  // namespace qdelta::test
