// What <qdelta/check.hpp> promises.
#include "qdelta/check.hpp"
#include "qdelta/reference/executor.hpp"
#include "surface/pin.hpp"

namespace qdelta::test {
namespace {

TEST_CASE("the fields of cases") {
  using C = Case;
  Fields<C>()
      .next<Tensor>({&C::q, &C::k, &C::v, &C::log_decay, &C::beta, &C::lambda, &C::x,
                     &C::cu_seqlens, &C::initial_state})
      .next<Rule>(&C::rule, Rule::automatic)
      .next<std::optional<double>>({&C::scale})
      .next<bool>(&C::l2norm, false)
      .next<HeadMap>(&C::head_map, HeadMap::interleaved)
      .next<StateLayout>(&C::state_layout, StateLayout::kv)
      .next<bool>(&C::strided, false);
  Fields<Results>().next<Tensor>({&Results::out, &Results::final_state});
  using G = Gradients;
  Fields<G>().next<Tensor>(
      {&G::q, &G::k, &G::v, &G::log_decay, &G::beta, &G::lambda, &G::x, &G::initial_state});
  Fields<Recording>()
      .next<Case>({&Recording::inputs})
      .next<Results>({&Recording::results, &Recording::incoming})
      .next<Gradients>({&Recording::gradients});
}

TEST_CASE("the fields of a recipe, and the kinds of input") {
  using R = Recipe;
  Fields<R>()
      .next<Rule>(&R::rule, Rule::qdelta)
      .next<Decay>(&R::decay, Decay::per_head)
      .next<Index>(&R::batch, 1)
      .next<Index>(&R::tokens, 64)
      .next<std::vector<Index>>(&R::lengths, {})
      .next<Index>(&R::query_heads, 2)
      .next<Index>(&R::key_heads, 2)
      .next<Index>(&R::value_heads, 2)
      .next<Index>(&R::key_dim, 16)
      .next<Index>(&R::value_dim, 24)
      .next<Index>(&R::x_heads, 0)
      .next<bool>(&R::initial_state, true)
      .next<bool>(&R::l2norm, false)
      .next<HeadMap>(&R::head_map, HeadMap::interleaved)
      .next<StateLayout>(&R::state_layout, StateLayout::kv)
      .next<DType>(&R::dtype, DType::f32)
      .next<InputKind>(&R::kind, InputKind::ordinary)
      .next<std::uint64_t>(&R::seed, 0);
  using K = InputKind;
  static_assert(count_from_zero({K::ordinary, K::reset_gate, K::huge_gate, K::strong_decay,
                                 K::tiny_decay, K::identical_keys, K::reflecting_keys, K::long_keys,
                                 K::query_near_key, K::tiny_and_padded}));
  static_assert(kInputKinds.size() >= 10 && kInputKinds[0] == K::ordinary);
  CHECK(names_of<K>(10) ==
        "ordinary reset-gate huge-gate strong-decay tiny-decay identical-keys reflecting-keys "
        "long-keys query-near-key tiny-and-padded");
}

TEST_CASE("the fields of the checker's options") {
  Fields<CheckOptions>()
      .next<std::optional<double>>({&CheckOptions::tolerance})
      .next<Index>(&CheckOptions::chunk, 0)
      .next<bool>(&CheckOptions::transposed_gram, false)
      .next<int>(&CheckOptions::threads, 0)
      .next<std::function<void(Index, Index)>>({&CheckOptions::progress});
  using S = Support;
  Fields<S>()
      .next<std::vector<Rule>>(&S::rules, {Rule::qdelta})
      .next<std::vector<Decay>>(&S::decays, {Decay::per_head})
      .next<std::vector<DType>>(&S::dtypes, {DType::f32})
      .next<std::vector<Index>>(&S::key_dims, {})
      .next<std::vector<Index>>(&S::value_dims, {})
      .next<std::vector<HeadMap>>(&S::head_maps, {HeadMap::interleaved})
      .next<std::vector<StateLayout>>(&S::state_layouts, {StateLayout::kv})
      .next<bool>(&S::initial_state, true)
      .next<bool>(&S::scale, false)
      .next<bool>(&S::l2norm, false)
      .next<bool>(&S::packed, false)
      .next<bool>(&S::grouped_values, false)
      .next<bool>(&S::grouped_queries, false)
      .next<bool>(&S::x, false)
      .next<bool>(&S::hard_inputs, true)
      .next<bool>(&S::strided, false)
      .next<std::vector<InputKind>>(&S::skip, {})
      .next<std::vector<Index>>(&S::lengths, {});
  using O = KernelOptions;
  Fields<O>()
      .next<Support>({&O::supports})
      .next<BackwardKernel>({&O::backward})
      .next<Index>(&O::cases, 60)
      .next<std::uint64_t>(&O::seed, 0)
      .next<std::string>(&O::save_to, "")
      .next<CheckOptions>({&O::check});
}

TEST_CASE("the fields of reports") {
  Fields<Location>()
      .next<Index>(&Location::sequence, 0)
      .next<Index>(&Location::token, -1)
      .next<Index>(&Location::head, 0)
      .next<Index>(&Location::position, -1);
  Fields<Comparison>()
      .next<std::string>({&Comparison::tensor})
      .next<bool>(&Comparison::ok, true)
      .next<double>({&Comparison::error, &Comparison::tolerance})
      .next<std::optional<Location>>({&Comparison::first_bad})
      .next<bool>(&Comparison::conclusive, true);
  using R = Report;
  Fields<R>()
      .next<bool>(&R::ok, true)
      .next<std::string>({&R::diagnosis, &R::explanation, &R::remedy, &R::option})
      .next<Index>(&R::chunk, 0)
      .next<std::string>({&R::pattern})
      .next<std::vector<Comparison>>({&R::tensors})
      .next<std::vector<std::string>>({&R::notes})
      .next<std::string>({&R::term, &R::reason, &R::advice});
  static_assert(std::derived_from<KernelReport, Report>);
  Fields<KernelReport>(sizeof(Report))
      .next<Index>(&KernelReport::cases, 0)
      .next<std::string>({&KernelReport::origin})
      .next<std::optional<Recording>>({&KernelReport::failure})
      .next<std::vector<Comparison>>({&KernelReport::original})
      .next<std::vector<KindReport>>({&KernelReport::kinds});
  Fields<Stages>().next<Tensor>(
      {&Stages::a, &Stages::t, &Stages::w, &Stages::u, &Stages::p, &Stages::states, &Stages::z});
  CHECK(names_of<Verdict>(3) == "agrees disagrees cannot tell");
}

[[maybe_unused]] void pin_cases(const Case& c, Results& results, Gradients& gradients,
                                Random& random) {
  PIN_CALL(Inputs, c.inputs());
  PIN_CALL(Shape, c.shape());
  PIN_CALL(States, c.states());
  PIN_CALL(States, c.states(results.final_state));
  PIN_CALL(Results, c.blank_results(DType::bf16, DType::f32));
  PIN_CALL(Gradients, c.blank_gradients(DType::f32));
  PIN_CALL(InputGradients, gradients.views());
  PIN_CALL(Results, evaluate(Reference{}, c));
  PIN_CALL(Results, evaluate(Reference{}, c, DType::f32, Options()));
  PIN_CALL(Case, generate(Recipe()));
  PIN_CALL(double, relative_error(results.out, c.v));

  PIN_CALL(std::uint64_t, Random(1).bits());
  PIN_CALL(double, random.uniform() + random.uniform(1, 2) + random.normal());
  PIN_CALL(Index, random.integer(1, 6));
  PIN_CALL(bool, random.chance() && random.chance(0.1));
  PIN_CALL(Rule, random.pick({Rule::gdn, Rule::qdelta}));
  PIN_CALL(Tensor, random.normal({2, 3}));
  PIN_CALL(Tensor, random.normal({2, 3}, DType::f32));
  PIN_CALL(Tensor, random.uniform({2, 3}, 0, 1));
  PIN_CALL(Tensor, random.uniform({2, 3}, 0, 1, DType::f32));
}

[[maybe_unused]] void pin_checks(const Recording& recording, Results (*kernel)(const Case&),
                                 const KernelReport& report) {
  static_assert(std::same_as<Kernel, std::function<Results(const Case&)>>);
  static_assert(
      std::same_as<BackwardKernel, std::function<Gradients(const Case&, const Results&)>>);
  PIN_CALL(Report, check(recording));
  PIN_CALL(Report, check(recording, CheckOptions()));
  PIN_CALL(KernelReport, check(kernel));
  PIN_CALL(KernelReport, check(kernel, {.supports = Support::everything()}));
  PIN_CALL(Verdict, report.verdict());
  PIN_CALL(Verification, verify(Reference{}, to_case(recording.inputs.inputs(), States())));
  PIN_CALL(Verification, verify(recording.inputs, Results(), Results(), CheckOptions()));
  PIN_CALL(Report, check_stages(recording.inputs, stages(recording.inputs, 64), CheckOptions()));
  PIN_CALL(void, save("path", recording));
  PIN_CALL(void, save(std::filesystem::path(), recording, CheckOptions()));
  PIN_CALL(bool, static_cast<bool>(report));
  PIN_CALL(const Comparison*, report.first_wrong());
  PIN_CALL(std::string, to_string(report) + to_string(Report()) + to_string(Location()));
}

}  // namespace
}  // namespace qdelta::test
