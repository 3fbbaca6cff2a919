// The parts of the writes sum to the real outputs and states.
#include "memory/helpers.hpp"

namespace qdelta::test {
namespace {

/// scale · Σ w · content + rest, for every token and head.
Tensor summed(const memory::Weights& parts, HeadMap map) {
  Tensor sum = parts.rest;
  const Dims shape = sum.shape();
  const Index states = parts.contents.shape()[2];
  for (Index b = 0; b < shape[0]; ++b) {
    for (Index h = 0; h < shape[2]; ++h) {
      const Index state = map == HeadMap::tiled ? h % states : h / (shape[2] / states);
      const MutableView rows = sum.view().select(0, b).select(1, h);
      const Matrix weights = detail::to_matrix(parts.weights.view().select(0, b).select(0, h));
      const Matrix contents =
          detail::to_matrix(parts.contents.view().select(0, b).select(1, state));
      const Matrix read = weights * contents;
      detail::scatter<double>(parts.scale * read + detail::to_matrix(rows), rows);
    }
  }
  return sum;
}

Matrix summed(const memory::Retention& kept) {
  return Matrix(kept.keys.transpose()) * kept.contents + kept.rest;
}

void require_sums(const Recipe& recipe) {
  const Case c = generate(recipe);
  const Results want = evaluate(runtime::Reference{}, c);
  const memory::Place last{c.shape().sequences - 1, 1};
  const Head head = head_of(c, last);
  const View state = detail::key_first(want.final_state.view(), c.state_layout);
  for (const Write write : {Write::value, Write::residual}) {
    const memory::Weights parts = memory::weights(c.inputs(), c.states(), write);
    CHECK(relative_error(summed(parts, c.head_map), want.out) < 1e-11);
    CHECK(error_of(summed(head.retention(head.length(), write)),
                   detail::to_matrix(state.select(0, last.sequence).select(0, 1))) < 1e-11);
  }
}

TEST_CASE("writes sum to the results of every rule, decay and kind of input") {
  Recipe recipe = small_recipe(GENERATE(Rule::linear, Rule::deltanet, Rule::gdn, Rule::qdelta));
  recipe.decay = GENERATE(Decay::none, Decay::per_head, Decay::per_key);
  for (const InputKind kind : kInputKinds) {
    recipe.kind = kind;
    INFO(name_of(recipe.rule) << ", " << name_of(kind));
    require_sums(recipe);
  }
}

TEST_CASE("writes sum to the results with packing, grouped heads and a caller's x") {
  Recipe recipe = small_recipe(Rule::gdn);
  recipe.lengths = {3, 0, 70, 9};
  recipe.l2norm = true;
  recipe.state_layout = StateLayout::vk;
  recipe.head_map = GENERATE(HeadMap::interleaved, HeadMap::tiled);
  recipe.value_heads = 4;
  recipe.query_heads = GENERATE(2, 8);
  recipe.x_heads = GENERATE(0, 2, 4);
  require_sums(recipe);
}

TEST_CASE("a second write along one key erases its share of the first") {
  const double ones[] = {1, 1};
  const double values[] = {3, 5};
  const double halves[] = {0.5, 0.5};
  const View unit = view(ones, {1, 2, 1, 1}, {2, 1, 1, 1});
  const Head head({.q = unit,
                   .k = unit,
                   .v = view(values, {1, 2, 1, 1}, {2, 1, 1, 1}),
                   .beta = view(halves, {1, 2, 1}, {2, 1, 1})},
                  {}, {});
  CHECK(head.access_map() == Matrix{{0.5, 0}, {0.25, 0.5}});
  CHECK(head.access_map(Write::residual) == Matrix{{1, 0}, {1, 1}});
  CHECK(head.contents(Write::residual) == Matrix{{1.5}, {1.75}});
  CHECK(Matrix(head.fading(0)) == Matrix{{1.5}, {0.75}});
}

TEST_CASE("a write's part is what blocking its value takes away") {
  const Head clean = head_of(generate(small_recipe()));
  Head blocked = clean;
  blocked.block({4, 5}, Write::value);
  const Matrix lost = (clean.outputs() - blocked.outputs()).row(8);
  const double weight = clean.access(8).weights(4);
  CHECK((lost - clean.scale() * weight * clean.contents().row(4)).norm() < 1e-13);
  for (Index t = 0; t < clean.length(); ++t) {
    const double left = (clean.state(t + 1) - blocked.state(t + 1)).norm();
    CHECK(std::abs(clean.fading(4)(t) - left) < 1e-13);
  }
}

TEST_CASE("writes still sum under interventions") {
  const Head donor = head_of(generate(small_recipe(Rule::qdelta, 1)));
  Head head = head_of(generate(small_recipe()));
  head.add_to_state(0, donor.state(2));
  head.set_state(6, donor.state(6));
  head.add_to_state(6, donor.state(1));
  head.block({8, 10}, Write::residual);
  head.replace_writes({11, 13}, donor);
  head.add_to_state(20, donor.state(3));
  head.patch_outputs({15, 16}, donor.outputs().row(15));
  const Write write = GENERATE(Write::value, Write::residual);
  Matrix outputs = head.access_map(write) * head.contents(write);
  outputs *= head.scale();
  for (Index t = 0; t < 20; ++t) outputs.row(t) += head.access(t, write).rest;
  CHECK(error_of(outputs, head.outputs()) < 1e-13);
  for (Index t = 0; t <= 20; ++t) {
    CHECK(error_of(summed(head.retention(t, write)), head.state(t)) < 1e-13);
  }
  CHECK(head.fading(2, write)(5) > 0);
  CHECK(head.fading(2, write)(6) == 0);
}

TEST_CASE("a span of queries gives those rows of the map") {
  Recipe recipe = small_recipe();
  recipe.lengths = {6, 8, 6};
  const Case c = generate(recipe);
  const memory::Weights all = memory::weights(c.inputs(), c.states());
  const auto some = memory::weights(c.inputs(), c.states(), Write::value, memory::Span{9, 16});
  CHECK(relative_error(some.weights, all.weights.view().slice(2, 9, 16)) == 0);
  CHECK(relative_error(some.rest, all.rest.view().slice(1, 9, 16)) == 0);
}

TEST_CASE("a reading out of range is named") {
  const Case c = generate(small_recipe());
  const Head head = head_of(c);
  CHECK_THROWS_WITH(head_of(c, {.head = 2}), "head: expected 0 to 1, got 2");
  CHECK_THROWS_WITH(head_of(c, {.sequence = -1}), "sequence: expected 0 to 1, got -1");
  CHECK_THROWS_WITH(head.access(20), "query: expected 0 to 19, got 20");
  CHECK_THROWS_WITH(head.state(21), "tokens: expected 0 to 20, got 21");
  CHECK_THROWS_WITH(head.retention(-1), contains("tokens: "));
  CHECK_THROWS_WITH(head.fading(20), contains("token: "));
  CHECK_THROWS_WITH(head.outputs(1), contains("reader: "));
}

}  // namespace
}  // namespace qdelta::test
