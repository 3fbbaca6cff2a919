// qdelta check.
#include <algorithm>
#include <limits>

#include "casefile/casefile.hpp"
#include "cli/program.hpp"
#include "qdelta/check/generate.hpp"
#include "reference/compiled.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

/// A file that says one thing, with the results of another.
std::string saved_for_check(const std::string& path, const Case& said, const Case& done) {
  casefile::save(path, {said, evaluate(runtime::Reference{}, done, DType::f32)});
  return path;
}

TEST_CASE("check judges each file, and exits by the gravest") {
  const Scratch scratch;
  const Case c = generate({.tokens = 20, .value_heads = 4, .seed = seed()});
  Case tiled = c;
  tiled.head_map = HeadMap::tiled;
  const std::string right = saved_for_check(scratch / "right", c, c);
  const std::string wrong = saved_for_check(scratch / "a \"wrong\"\none", c, tiled);
  CHECK(run_program({"check", right}).code == 0);
  CHECK(run_program({"check", wrong, "--head-map", "tiled"}).code == 0);
  CHECK(run_program({"check", right, "--tolerance", "1e-12"}).code == 1);

  const Outcome text = run_program({"check", right, wrong});
  CHECK(text.code == 1);
  CHECK_THAT(text.out, contains("right: agrees") && contains("DISAGREES: wrong-head-map") &&
                           contains("--head-map tiled"));

  const Outcome json = run_program({"check", "--json", scratch / "absent", wrong, right});
  CHECK(json.code == 2);
  CHECK(std::ranges::count(json.out, '\n') == 3);
  CHECK_THAT(json.err, contains("absent"));
  CHECK_THAT(json.out, contains(R"(right", "ok": true, "diagnosis": null)"));
  CHECK_THAT(json.out,
             contains(R"(a \"wrong\"\none", "ok": false, "diagnosis": "wrong-head-map")"));
  CHECK_THAT(json.out, contains(R"({"tensor": "o", "token": 0, "head": 1, "sequence": 0,)"));
}

TEST_CASE("a check that cannot tell exits with 3, unless another file disagrees") {
  const Scratch scratch;
  Case c = generate({.rule = Rule::gdn, .tokens = 20, .seed = seed()});
  Case scaled = c;
  scaled.scale = 2;
  const std::string wrong = saved_for_check(scratch / "wrong", c, scaled);
  c.q.view().set(std::numeric_limits<double>::quiet_NaN(), 0, 3, 0, 0);
  const std::string unsure = saved_for_check(scratch / "unsure", c, c);
  const Outcome outcome = run_program({"check", "--json", unsure});
  CHECK(outcome.code == 3);
  CHECK_THAT(outcome.out,
             contains(R"("ok": false, "diagnosis": null)") &&
                 contains(R"("verdict": "cannot tell", "term": null, "reason": "1 of)"));
  CHECK(run_program({"check", wrong, unsure}).code == 1);
  CHECK(run_program({"verify", unsure}).code == 3);
}

TEST_CASE("verify takes inputs alone, and holds both methods to the tolerance") {
  const Scratch scratch;
  casefile::save(scratch / "in", {generate({.lengths = {70, 0, 3}, .seed = seed()})});
  const Outcome text = run_program({"verify", scratch / "in", "--chunk", "16", "--threads", "2"});
  CHECK(text.code == 0);
  CHECK_THAT(text.out, contains("chunked against the reference: agrees"));
  const Outcome json = run_program({"verify", scratch / "in", "--json", "--tolerance", "1e-12"});
  CHECK(json.code == 1);
  CHECK_THAT(json.out,
             contains(R"("ok": false, "verdict": "disagrees")") && contains(R"("apart": {"o")"));
  CHECK(run_program({"verify", scratch / "in", "--variant", "transposed-gram"}).code == 2);
}

TEST_CASE("a verdict that cannot be printed is a failure") {
  const Scratch scratch;
  const Case c = generate({.tokens = 3});
  const std::string path = saved_for_check(scratch / "right", c, c);
  const Outcome outcome = run_program({"check", "--json", path}, "exec >/dev/full");
  CHECK(outcome.code == 2);
  CHECK_THAT(outcome.err, contains("cannot write to standard output"));
}

TEST_CASE("check refuses a file with no results, or with results of another shape") {
  const Scratch scratch;
  const Case c = generate({.tokens = 3});
  casefile::save(scratch / "inputs", {c});
  casefile::save(scratch / "short", {c, {.out = Tensor({1, 2, 2, 24})}});
  const Outcome outcome = run_program({"check", scratch / "inputs", scratch / "short"});
  CHECK(outcome.code == 2);
  CHECK_THAT(outcome.err, contains("got only inputs") && contains("short: o: expected"));
}

TEST_CASE("what run writes passes check, gradients included") {
  const Scratch scratch;
  Random random(seed());
  for (const DType type : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    const Case c =
        generate({.lengths = {70, 0, 3},
                  .key_dim = 8,
                  .value_dim = 8,
                  .dtype = type,
                  .kind = random.pick({InputKind::reflecting_keys, InputKind::reset_gate}),
                  .seed = random.bits()});
    casefile::save(scratch / "in", {.problem = c, .incoming = {random.normal(c.v.shape(), type)}});
    for (const char* method : {"reference", "recurrent", "chunked"}) {
      REQUIRE(
          run_program({"run", scratch / "in", "-o", scratch / "out", "--method", method}).code ==
          0);
      const Outcome verdict = run_program({"check", scratch / "out"});
      INFO(name_of(type) << ", " << method << ": " << verdict.out);
      CHECK(verdict.code == 0);
      CHECK_THAT(verdict.out, contains("grad_lambda"));
    }
  }
}

TEST_CASE("a file of the authors' variant passes only under that label") {
  const Scratch scratch;
  casefile::save(scratch / "in", {generate({.tokens = 40, .seed = seed()})});
  REQUIRE(run_program({"run", scratch / "in", "-o", scratch / "out", "--variant", "transposed-gram",
                       "--chunk", "16"})
              .code == 0);
  const Outcome labelled = run_program({"check", scratch / "out"});
  CHECK(labelled.code == 0);
  CHECK_THAT(labelled.out, contains("which is not Q-Delta"));
  const Outcome unlabelled = run_program({"check", scratch / "out", "--variant", "none"});
  CHECK(unlabelled.code == 1);
  CHECK_THAT(unlabelled.out, contains("--variant transposed-gram --chunk 16"));
}

TEST_CASE("each extra case in the folder wrong is named for its mistake", "[.][extra]") {
  const char* folder = std::getenv("QDELTA_EXTRA_CASES");
  if (folder == nullptr || *folder == '\0') skip_all("QDELTA_EXTRA_CASES is not set");
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (entry.path().parent_path().filename() != "wrong") continue;
    const std::string name = entry.path().stem();
    const std::string mistake = name.starts_with("authors-") ? "transposed-gram" : name;
    CHECK_THAT(run_program({"check", entry.path()}).out, contains("DISAGREES: " + mistake + "\n"));
  }
}

}  // namespace
}  // namespace qdelta::test
