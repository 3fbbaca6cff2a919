// Each intervention is what a plain run on changed inputs gives.
#include <vector>

#include "memory/helpers.hpp"

namespace qdelta::test {
namespace {

using Interventions = std::vector<memory::Intervention>;
constexpr memory::Place kPlace{.sequence = 1, .head = 1};

Results intervened(const Case& c, const Interventions& list, DType type = DType::f64) {
  Results results = c.blank_results(type, type);
  memory::intervene(runtime::Reference{}, c.inputs(), c.states(results.final_state), results.out,
                    list, {.method = Method::chunked});
  return results;
}

void require_results_of(const Results& got, const Case& changed) {
  const Results want = evaluate(runtime::Reference{}, changed);
  CHECK(relative_error(got.out, want.out) < 1e-13);
  CHECK(relative_error(got.final_state, want.final_state) < 1e-13);
}

/// Tokens [begin, end) of kPlace.
MutableView at_place(Tensor& tensor, Index begin, Index end) {
  return tensor.view().select(0, 1).slice(0, begin, end).slice(1, 1, 2);
}

TEST_CASE("what an intervention cannot reach is the executor's result, bit for bit") {
  const Case c = generate(small_recipe());
  Results clean = evaluate(runtime::Reference{}, c, DType::f64, {.method = Method::chunked});
  const auto empty = [](Head& h) {
    h.block({3, 3}, Write::value);
    h.replace_writes({5, 5}, h);
    h.turn_keys({0, 9}, h.keys().row(2), 0);
  };
  for (const Interventions& list : {Interventions{}, Interventions{{kPlace, empty}}}) {
    const Results same = intervened(c, list);
    CHECK(relative_error(same.out, clean.out) == 0);
    CHECK(relative_error(same.final_state, clean.final_state) == 0);
  }
  Results got = intervened(c, {{kPlace, [](Head& h) { h.block({7, 8}, Write::value); }}});
  CHECK(relative_error(got.out, clean.out) > 1e-6);
  copy(at_place(clean.out, 7, 20), at_place(got.out, 7, 20));
  CHECK(relative_error(got.out, clean.out) == 0);
}

TEST_CASE("to block is to zero v, or beta") {
  Case c = generate(small_recipe(GENERATE(Rule::deltanet, Rule::gdn, Rule::qdelta)));
  const Write write = GENERATE(Write::value, Write::residual);
  const Results got = intervened(c, {{kPlace, [&](Head& h) { h.block({4, 9}, write); }}});
  fill(at_place(write == Write::value ? c.v : c.beta, 4, 9), 0);
  require_results_of(got, c);
}

TEST_CASE("a donor's write has its k, v and beta, and the recipient's decay") {
  Case c = generate(small_recipe(Rule::gdn));
  Case donor = generate(small_recipe(Rule::gdn, 1));
  const auto replace = [&](Head& h) { h.replace_writes({4, 7}, head_of(donor, kPlace), 10); };
  const Results got = intervened(c, {{kPlace, replace}});
  for (Tensor Case::*part : {&Case::k, &Case::v, &Case::beta}) {
    copy(at_place(donor.*part, 10, 13), at_place(c.*part, 4, 7));
  }
  require_results_of(got, c);
}

TEST_CASE("a turned key keeps its norm, and x moves with it") {
  Case c = generate(small_recipe(GENERATE(Rule::linear, Rule::gdn, Rule::qdelta)));
  const MutableView key = at_place(c.k, 6, 7).select(1, 0);
  detail::scatter<double>(0.5 * detail::to_matrix(key), key);
  Head head = head_of(c, kPlace);
  const memory::Vector toward = 3 * head.keys().row(2);
  const auto angle = [&] { return std::acos(head.keys().row(6).dot(toward) / 1.5); };
  const auto turn = [&](Head& h) { h.turn_keys({6, 7}, toward, 0.25); };
  const double before = angle();
  turn(head);
  CHECK(std::abs(angle() - 0.75 * before) < 1e-9);
  CHECK(std::abs(head.keys().row(6).norm() - 0.5) < 1e-14);
  const Results got = intervened(c, {{kPlace, turn}});
  detail::scatter<double>(head.keys().row(6), key);
  require_results_of(got, c);
}

TEST_CASE("a swapped state carries the other run on, and a restored output hides it") {
  const Case c = generate(small_recipe());
  Case other = c;
  fill(other.v.view().slice(1, 2, 3), 4);
  const Head clean = head_of(c);
  const Head donor = head_of(other);
  Head first = clean;
  Head second = donor;
  swap_states(first, second, 10);
  CHECK(first.outputs().topRows(10) == clean.outputs().topRows(10));
  CHECK(first.outputs().bottomRows(10) == donor.outputs().bottomRows(10));
  CHECK(second.state(20) == clean.state(20));
  first.patch_outputs({12, 14}, clean.outputs().middleRows(12, 2));
  CHECK(first.outputs().row(13) == clean.outputs().row(13));
  CHECK(first.outputs().row(14) == donor.outputs().row(14));

  Head added = clean;
  added.add_to_state(10, donor.state(10) - clean.state(10));
  CHECK(error_of(added.state(20), donor.state(20)) < 1e-13);
}

TEST_CASE("interventions work on packed sequences whose states are updated in place") {
  Recipe recipe = small_recipe(Rule::gdn);
  recipe.lengths = {5, 15};
  recipe.query_heads = 4;
  recipe.state_layout = StateLayout::vk;
  Case c = generate(recipe);
  Results got{Tensor(c.shape().output(), DType::f64), c.initial_state};
  const Interventions list{{kPlace,
                            [](Head& h) {
                              h.block({1, 2}, Write::value);
                            }},
                           {kPlace, [](Head& h) {
                              h.block({2, 3}, Write::value);
                            }}};
  memory::intervene(runtime::Reference{}, c.inputs(),
                    {got.final_state, got.final_state, StateLayout::vk}, got.out, list);
  fill(c.v.view().slice(1, 6, 8).slice(2, 1, 2), 0);
  require_results_of(got, c);
}

TEST_CASE("a bad intervention is named before anything is written") {
  const Case c = generate(small_recipe());
  Tensor out(c.shape().output(), DType::f64);
  const auto attempt = [&](const std::function<void(Head&)>& change) {
    memory::intervene(runtime::Reference{}, c.inputs(), {}, out, Interventions{{kPlace, change}});
  };
  CHECK_THROWS_WITH(attempt([](Head& h) {
                      h.block({18, 21}, Write::value);
                    }),
                    "tokens: expected a span within [0, 20), got [18, 21)");
  CHECK_THROWS_WITH(attempt([](Head& h) { h.replace_writes({0, 3}, h, 18); }), contains("donor"));
  CHECK_THROWS_WITH(attempt([](Head& h) { h.set_state(2, Matrix::Zero(3, 5)); }),
                    "state: expected [5, 3], got [3, 5]");
  CHECK_THROWS_WITH(attempt([](Head& h) {
                      h.patch_outputs({0, 2}, Matrix::Zero(1, 3));
                    }),
                    contains("outputs"));
  CHECK_THROWS_WITH(attempt([](Head& h) {
                      h.turn_keys({0, 1}, h.keys().row(1), 2);
                    }),
                    contains("amount"));
  CHECK_THROWS_WITH(attempt([](Head& h) {
                      h.turn_keys({0, 1}, -h.keys().row(0), 0.5);
                    }),
                    contains("opposite"));
  CHECK(relative_error(out, Tensor(out.shape())) == 0);
}

}  // namespace
}  // namespace qdelta::test
