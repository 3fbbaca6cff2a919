// qdelta writes.
#include "casefile/casefile.hpp"
#include "cli/program.hpp"
#include "qdelta/check/distance.hpp"
#include "qdelta/check/generate.hpp"
#include "reference/compiled.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

struct WritesFiles : CommandFiles {
  explicit WritesFiles(const Case& c) : CommandFiles("writes", {c}) {}
};

/// scale · Σ w · content + rest, for one row and interleaved heads.
Tensor outputs_from_writes(const casefile::Archive& file) {
  const View weights = file.tensors.at("weights");
  const View contents = file.tensors.at("contents");
  const double scale = std::stod(file.metadata.at("scale"));
  Tensor sum = file.tensors.at("rest");
  const Index heads = sum.shape()[2];
  const Index width = sum.shape()[3];
  for (Index at = 0; double& value : sum.elements<double>()) {
    const Index h = at / width % heads;
    for (Index i = 0; i < weights.shape[3]; ++i) {
      value += scale * weights.get(0, h, at / width / heads, i) *
               contents.get(0, i, h / (heads / contents.shape[2]), at % width);
    }
    ++at;
  }
  return sum;
}

TEST_CASE("writes saves weights that sum to the output") {
  const Case c = generate(GENERATE(
      Recipe{.tokens = 19},
      Recipe{.decay = Decay::per_key, .lengths = {4, 0, 15}, .value_heads = 4, .l2norm = true},
      Recipe{.rule = Rule::gdn, .tokens = 19, .query_heads = 4, .x_heads = 2}));
  const WritesFiles files(c);
  const Results want = evaluate(runtime::Reference{}, c);
  for (const char* write : {"value", "residual"}) {
    const casefile::Archive file = files.saved({"--write", write});
    CHECK(file.tensors.at("weights").shape() == Dims{1, c.shape().output_heads(), 19, 19});
    CHECK(relative_error(outputs_from_writes(file), want.out) < 1e-12);
  }
  CHECK(relative_error(files.saved({}).tensors.at("contents"), c.v) == 0);
  CHECK(relative_error(outputs_from_writes(files.saved({"--last", "3"})),
                       want.out.view().slice(1, 16, 19)) < 1e-12);
}

TEST_CASE("writes refuses a map that would not fit, and serves its last query") {
  const WritesFiles files(generate({.tokens = 40000, .key_dim = 1, .value_dim = 1}));
  const Outcome outcome = files.run({});
  CHECK(outcome.code == 2);
  CHECK_THAT(outcome.err, contains("24415 MiB for [1, 2, 40000, 40000]") && contains("--last"));
  CHECK(files.scratch.file_count() == 1);
  CHECK(files.saved({"--last", "1"}).tensors.at("weights").shape() == Dims{1, 2, 1, 40000});
}

TEST_CASE("writes refuses the variant, and to replace its case") {
  const WritesFiles files(generate({.tokens = 5}));
  const Outcome variant = files.run({"--variant", "transposed-gram"});
  CHECK(variant.code == 2);
  CHECK_THAT(variant.err, contains("only the recurrence is a sum of writes"));
  const std::string before = read_file(files.input);
  CHECK(run_program({"writes", files.input, "-o", files.input}).code == 2);
  CHECK(read_file(files.input) == before);
}

TEST_CASE("writes takes a case without tokens") {
  const WritesFiles files(generate({.tokens = 0}));
  CHECK(files.saved({}).tensors.at("weights").shape() == Dims{1, 2, 0, 0});
}

}  // namespace
}  // namespace qdelta::test
