// Each mistake gets its name, and what is no known mistake gets none.
#include <cmath>

#include "check/checker.hpp"
#include "check/suspect.hpp"
#include "qdelta/check/distance.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

/// A bug of `Suspect`, and what a case needs for it to show.
struct Bug {
  std::string name;
  std::string needs{};  ///< letters: see `case_for`
};

const Bug kBugs[] = {{"wrong-head-map", "ho"},
                     {"transposed-state", "s"},
                     {"wrong-scale", "o"},
                     {"scale-inside-x", "q"},
                     {"lambda-ignored", "q"},
                     {"linear-gate", "ga"},
                     {"transposed-gram", "qc"},
                     {"initial-state-ignored", "so"},
                     {"missing-decay-ratios", "gco"},
                     {"missing-ratios-in-solve", "gce"},
                     {"missing-l2norm", "n"},
                     {"unexpected-l2norm", "u"},
                     {"decay-after-write", "gte"},
                     {"undecayed-prediction", "gte"},
                     {"read-before-write", "o"},
                     {"state-leak", "po"},
                     {"first-state-reused", "spo"},
                     {"lambda-sign", "q"},
                     {"write-along-x", "q"},
                     {"x-ignored", "ex"},
                     {"missing-erase", "e"},
                     {"beta-ignored", "e"},
                     {"beta-on-value-only", "et"},
                     {"decay-ignored", "g"},
                     {"gate-base-2", "g"},
                     {"shifted-gate", "gb"},
                     {"missing-solve", "ec"},
                     {"solve-sign", "ec"},
                     {"state-not-carried", "co"},
                     {"tail-dropped", "cl"},
                     {"a-beta-index", "ec"},
                     {"inverse-cut-short", "ec"},
                     {"qs-scale-missing", "co"}};

bool needs(const Bug& bug, char letter) { return bug.needs.find(letter) != std::string::npos; }

void transform(Tensor& tensor, double (*change)(double)) {
  Tensor wide(tensor, DType::f64);
  for (double& value : wide.elements<double>()) value = change(value);
  copy(wide, tensor);
}

/// q: Q-Delta. e: a rule that erases. g: a decay. a: g holds α. h: grouped heads. s: an initial
/// state. p: packed. x: the caller's x. n, u: with and without l2norm. l: a tail after any chunk.
Case case_for(const Bug& bug, DType type, Random& random, std::string& words) {
  Rule rule = random.pick({Rule::qdelta, Rule::gdn, Rule::deltanet, Rule::linear});
  Decay decay = random.pick({Decay::per_head, Decay::per_key, Decay::none});
  if (needs(bug, 'q') || (needs(bug, 'e') && rule == Rule::linear)) rule = Rule::qdelta;
  if (needs(bug, 'g') && rule == Rule::deltanet) rule = Rule::gdn;
  if (needs(bug, 'g') && decay == Decay::none) decay = Decay::per_head;
  Recipe recipe = random_recipe(random, rule, decay, type);
  if (needs(bug, 'h')) {
    const bool queries = rule != Rule::qdelta && random.chance();
    recipe.key_heads = 2;
    recipe.query_heads = queries ? 4 : 2;
    recipe.value_heads = queries ? 2 : 4;
  }
  if (needs(bug, 'l')) recipe.tokens |= 3;  // a tail of one token could be a stale state
  if (needs(bug, 'p') || !recipe.lengths.empty()) recipe.lengths = {9, recipe.tokens, 0, 5};
  if (needs(bug, 'x')) recipe.x_heads = recipe.key_heads;
  if (needs(bug, 'n') || needs(bug, 'u') || needs(bug, 'x')) recipe.l2norm = false;
  recipe.initial_state = recipe.initial_state || needs(bug, 's');
  words = in_words(recipe);
  Case c = generate(recipe);
  if (needs(bug, 'a')) transform(c.log_decay, [](double g) { return std::exp(g); });
  if (needs(bug, 'n') || needs(bug, 'u')) transform(c.k, [](double k) { return 0.8 * k; });
  c.l2norm = c.l2norm || needs(bug, 'n');
  if (random.chance(0.3)) c.scale = 0.4;
  return c;
}

// In `needs`, c and t ask for chunks and for the token loop. With o the bug may show only in
// the output, and with b it takes both results to tell it from another.
TEST_CASE("each mistake is named, whatever the shape, rule, type and chunk") {
  Random random(seed());
  for (const Bug& bug : kBugs) {
    for (const DType type : {random.pick({DType::f32, DType::f64}), DType::bf16}) {
      std::string words;
      const Case c = case_for(bug, type, random, words);
      Index chunk = random.pick<Index>({16, 32, 64});
      if (needs(bug, 't') || (!needs(bug, 'c') && random.chance())) chunk = 0;
      Recording r{c, Suspect{bug.name, chunk}(c)};
      if (!needs(bug, 'b') && random.chance(0.25)) {
        r.results.final_state = {};
      } else if (!needs(bug, 'o') && !needs(bug, 'b') && random.chance(0.33)) {
        r.results.out = {};
      }
      const Report report = checked(r);
      INFO(bug.name << " with chunk " << chunk << " on " << words << "\n" << to_string(report));
      const bool ratios = bug.name == "missing-ratios-in-solve";
      CHECK(report.diagnosis == (ratios ? "missing-decay-ratios" : bug.name));
    }
  }
}

TEST_CASE("a mistake in the last chunk alone is named as that") {
  const std::string bug = GENERATE("a-beta-index", "carry-decay-index", "qs-scale-missing");
  const Case c = generate({.tokens = 84, .key_dim = 8, .value_dim = 8, .seed = seed()});
  const Report report = checked({c, Suspect{.bug = bug, .chunk = 32, .last_chunk_only = true}(c)});
  CHECK(report.diagnosis == bug + "-in-last-chunk");
}

TEST_CASE("two mistakes at once are both named") {
  const std::string bugs =
      GENERATE("a-beta-index+qs-scale-missing", "inverse-cut-short+lambda-ignored");
  const Case c = generate({.tokens = 70, .key_dim = 8, .value_dim = 8, .seed = seed()});
  CHECK(checked({c, Suspect{bugs, 32}(c)}).diagnosis == bugs);
}

TEST_CASE("a mistake with no name is traced to its term") {
  const Case c = generate({.tokens = 70, .key_dim = 8, .seed = seed()});
  const Report report = checked({c, Suspect{"qs-too-small", 32}(c)});
  CHECK(report.diagnosis == "unknown");
  CHECK(report.term == "QS");
  CHECK_THAT(to_string(report), contains("QS explains 100% of the error, with chunks of 32"));
}

TEST_CASE("a rounded beta is named in f32, and is no mistake in bf16") {
  const auto with_rounded_beta = [](DType type, InputKind kind) {
    const Case c = generate({.tokens = 100, .dtype = type, .kind = kind, .seed = seed()});
    Case theirs = c;
    theirs.beta = Tensor(c.beta, DType::bf16);
    return checked({c, exact_results(theirs, type)});
  };
  const InputKind kind = GENERATE(InputKind::ordinary, InputKind::reflecting_keys);
  CHECK(with_rounded_beta(DType::f32, kind).diagnosis == "beta-in-bf16");
  CHECK(with_rounded_beta(DType::bf16, kind).diagnosis.empty());
}

TEST_CASE("the chunk size of a mistake is found, or can be given") {
  const Case c = generate({.tokens = 140, .key_dim = 8, .value_dim = 8, .seed = seed()});
  const Index chunk = GENERATE(8, 48, 128);
  const Report report = checked({c, Suspect{"transposed-gram", chunk}(c)});
  CHECK(report.chunk == chunk);
  CHECK(report.option == "variant=transposed-gram variant_chunk=" + std::to_string(chunk));
  if (chunk != 8) return;
  const Recording odd{c, Suspect{"transposed-gram", 37}(c)};
  CHECK(checked(odd).diagnosis == "unknown");
  CHECK(checked(odd, {.chunk = 37}).diagnosis == "transposed-gram");
}

TEST_CASE("the variant is the authors' formula, and is judged as such only on request") {
  Random random(seed());
  const Decay decay = GENERATE(Decay::per_head, Decay::per_key);
  const Case c = generate(random_recipe(random, Rule::qdelta, decay, DType::f64));
  const Results theirs = Suspect{"transposed-gram", 64}(c);
  const Results ours = authors_results(c);
  CHECK(relative_error(ours.out, theirs.out) < 1e-13);
  CHECK(relative_error(ours.final_state, theirs.final_state) < 1e-13);
  CHECK(checked({c, ours}).diagnosis == "transposed-gram");
  CHECK(checked({c, ours}, {.transposed_gram = true}).ok);
  CHECK_FALSE(checked({c, exact_results(c, DType::f64)}, {.transposed_gram = true}).ok);
  CHECK(checked({c, authors_results(c, {.chunk = 1})}).ok);
  CHECK_THROWS_WITH(authors_results(c, {Method::recurrent}), contains("a chunk formula"));
}

TEST_CASE("a convention is told from a bug by the option that makes the case agree") {
  Case c = generate({.value_heads = 4, .key_dim = 8, .value_dim = 8, .seed = seed()});
  Case theirs = c;
  theirs.head_map = HeadMap::tiled;
  theirs.state_layout = StateLayout::vk;
  theirs.scale = 1.0;
  CHECK(checked({c, Suspect{}(theirs)}).option == "head_map=tiled state_layout=vk scale=1");
  CHECK(checked({c, Suspect{"scale-inside-x"}(c)}).option.empty());

  Recording r{c, Suspect{}(c)};
  r.results.final_state = Tensor(r.results.final_state.view().transposed(2, 3));
  const Report only_final = checked(r);
  CHECK(only_final.diagnosis == "transposed-state");
  CHECK(only_final.option.empty());
}

TEST_CASE("a final state in the shape of the other layout is a transposed state") {
  const Case c = generate({.initial_state = false, .seed = seed()});
  Case theirs = c;
  theirs.state_layout = StateLayout::vk;
  const Report report = checked({c, Suspect{}(theirs)});
  CHECK(report.diagnosis == "transposed-state");
  CHECK(report.option == "state_layout=vk");
}

TEST_CASE("mistakes of rounding are named") {
  const Index chunk = GENERATE(0, 32);
  const Case c = generate({.tokens = 100, .initial_state = chunk == 0, .seed = seed()});
  Recording r{c, Suspect{"state-in-bf16", chunk}(c)};
  CHECK(checked(r).diagnosis == "state-in-bf16");
  CHECK(checked({c, {.out = r.results.out}}).diagnosis == "state-in-bf16");
  CHECK(checked({c, {.final_state = r.results.final_state}}).diagnosis == "state-in-bf16");
}

TEST_CASE("a sum of gates in f32 is at fault only after a huge gate") {
  const Index chunk = GENERATE(64, 128);
  const auto diagnosis = [&](InputKind kind) {
    const Case c =
        generate({.tokens = 131, .key_dim = 8, .value_dim = 8, .kind = kind, .seed = seed()});
    return checked({c, Suspect{"gate-sum-in-f32", chunk}(c)}).diagnosis;
  };
  CHECK(diagnosis(InputKind::ordinary).empty());
  CHECK(diagnosis(InputKind::strong_decay).empty());
  CHECK(diagnosis(InputKind::huge_gate) == "gate-sum-in-f32");
  CHECK(diagnosis(InputKind::reset_gate) == "non-finite");
}

TEST_CASE("an overflow is traced to the mistake behind it") {
  const Case c = generate({.rule = Rule::gdn,
                           .tokens = 700,
                           .key_dim = 4,
                           .value_dim = 4,
                           .l2norm = true,
                           .seed = seed()});
  const Report report = checked({c, Suspect{"missing-l2norm", 0}(c)});
  CHECK(report.diagnosis == "non-finite");
  CHECK_THAT(to_string(report), contains("the finite values fit missing-l2norm"));
}

TEST_CASE("arbitrary corruption is unknown") {
  Random random(seed());
  for (int round = 0; round < 14; ++round) {
    const DType type = round < 7 ? DType::f32 : DType::bf16;
    const Recipe recipe = random_recipe(random, random.pick({Rule::qdelta, Rule::gdn}),
                                        random.pick({Decay::per_head, Decay::per_key}), type);
    const Case c = generate(recipe);
    Recording r{c, Suspect{round % 7 == 6 ? "lambda-ignored" : ""}(c)};
    const MutableView out = r.results.out;
    const double small = type == DType::f32 ? 3e-3 : 0.1;  // in f32, as much as a bf16 state costs
    switch (round % 7) {
      case 0: fill(out, 0.0); break;
      case 1: copy(random.normal(out.shape), out); break;
      case 2: out.set(5.0, 0, 33, 0, 2); break;
      case 3: disturb(out.slice(1, 64, out.shape[1]), 0.5, random); break;
      case 4: transform(r.results.final_state, [](double s) { return 1.1 * s; }); break;
      default: disturb(out, small, random), disturb(r.results.final_state, small, random);
    }
    const Report report = checked(r);
    INFO("round " << round << " on " << in_words(recipe) << "\n" << to_string(report));
    CHECK(report.diagnosis == "unknown");
  }
}

}  // namespace
}  // namespace qdelta::test
