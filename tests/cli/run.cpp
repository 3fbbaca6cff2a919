// qdelta run.
#include "casefile/casefile.hpp"
#include "cli/program.hpp"
#include "qdelta/check/distance.hpp"
#include "qdelta/check/generate.hpp"
#include "reference/compiled.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

struct RunFiles : CommandFiles {
  explicit RunFiles(casefile::CaseFile file) : CommandFiles("run", std::move(file)) {}

  [[nodiscard]] casefile::CaseFile result(const std::vector<std::string>& flags) const {
    return casefile::to_case(saved(flags));
  }
};

double error_of_results(const Results& got, const Case& c) {
  const Results want = evaluate(runtime::Reference{}, c);
  return std::max(relative_error(got.out, want.out),
                  relative_error(got.final_state, want.final_state));
}

TEST_CASE("run computes the worked example by every method") {
  const auto tensor = [](std::vector<double> values, const Dims& shape) {
    return Tensor(view(values, shape));
  };
  const RunFiles files({Case{.q = tensor({0, 1}, {1, 1, 1, 2}),
                             .k = tensor({1, 0}, {1, 1, 1, 2}),
                             .v = tensor({3}, {1, 1, 1, 1}),
                             .beta = tensor({0.5}, {1, 1, 1}),
                             .lambda = tensor({0.5}, {1, 1, 1}),
                             .initial_state = tensor({1, 2}, {1, 1, 2, 1}),
                             .scale = 1.0}});
  for (const char* method : {"auto", "reference", "recurrent", "chunked"}) {
    const Results got = files.result({"--method", method}).results;
    CHECK(got.out.view().get() == 2.0);
    CHECK(got.final_state.view().get(0, 0, 0) == 1.5);
    CHECK(got.final_state.view().get(0, 0, 1) == 2.0);
  }
}

TEST_CASE("run writes the inputs, and results of the stated types") {
  const DType type = GENERATE(DType::f64, DType::f32, DType::f16, DType::bf16);
  const Case c = generate({.lengths = {5, 0, 70}, .dtype = type, .seed = seed()});
  const RunFiles files({c});
  const casefile::CaseFile fast = files.result({"--chunk", "8", "--threads", "2"});
  CHECK(fast.problem.q.dtype() == type);
  CHECK(relative_error(fast.problem.q, c.q) == 0);
  CHECK(fast.results.out.dtype() == type);
  CHECK(fast.results.final_state.dtype() == (type == DType::f64 ? DType::f64 : DType::f32));
  const double rounding[] = {1e-14, 2e-6, 5e-4, 4e-3};
  CHECK(error_of_results(fast.results, c) < rounding[static_cast<int>(type)]);

  const Results exact = files.result({"--method", "reference"}).results;
  CHECK((exact.out.dtype() == DType::f64 && exact.final_state.dtype() == DType::f64));
  CHECK(error_of_results(exact, c) < 1e-15);
}

TEST_CASE("one F64 gate makes run compute in F64") {
  Case c = generate({.seed = seed()});
  c.beta = Tensor(c.beta, DType::f64);
  const Results got = RunFiles({c}).result({}).results;
  CHECK(got.out.dtype() == DType::f32);
  CHECK(relative_error(got.final_state, evaluate(runtime::Reference{}, c).final_state) < 1e-14);
}

TEST_CASE("flags override the metadata, and the output records them") {
  Case c = generate({.value_heads = 4, .value_dim = 16, .seed = seed()});
  const RunFiles files({c});
  const casefile::CaseFile got = files.result(
      {"--rule", "gdn", "--scale", "-0.5", "--l2norm", "--head-map", "tiled", "--state-layout=vk"});
  c.lambda = {};
  c.rule = Rule::gdn;
  c.scale = -0.5;
  c.l2norm = true;
  c.head_map = HeadMap::tiled;
  c.state_layout = StateLayout::vk;
  CHECK(error_of_results(got.results, c) < 2e-6);
  CHECK(error_of_results(got.results, got.problem) < 2e-6);
  CHECK_THAT(files.run({"--rule", "linear"}).err, contains("note: lambda is not used"));
  CHECK_FALSE(RunFiles({c}).result({"--l2norm", "False"}).problem.l2norm);
  CHECK(run_program({"run", "--l2norm", files.input, "-o", files.output}).code == 0);
}

TEST_CASE("run writes gradients when it is given grad_o, and drops stale ones when not") {
  casefile::CaseFile file{generate({.seed = seed()})};
  const Case& c = file.problem;
  file.gradients = c.blank_gradients(DType::f64);
  CHECK_FALSE(RunFiles(file).result({}).gradients.q);

  file.incoming.out = Random(seed()).normal(c.shape().output(), DType::f32);
  const RunFiles files(file);
  backward(runtime::Reference{}, c.inputs(), c.states(), {file.incoming.out},
           file.gradients.views());
  for (const char* method : {"reference", "recurrent", "chunked"}) {
    const Gradients got = files.result({"--method", method, "--repeat", "2"}).gradients;
    for (const auto field : {&Gradients::q, &Gradients::k, &Gradients::v, &Gradients::log_decay,
                             &Gradients::beta, &Gradients::lambda, &Gradients::initial_state}) {
      CHECK(relative_error(got.*field, file.gradients.*field) < 1e-5);
    }
  }
}

TEST_CASE("--repeat prints a time, and changes no result") {
  const RunFiles files({generate({.seed = seed()})});
  CHECK(files.run({}).out.empty());
  const std::string once = read_file(files.output);
  CHECK_THAT(files.run({"--repeat", "3"}).out, contains(" ms (fastest of 3"));
  CHECK(read_file(files.output) == once);
}

TEST_CASE("the variant transposed-gram is opt-in, and recorded") {
  const Case c = generate({.seed = seed()});
  const RunFiles files({c});
  const casefile::CaseFile got = files.result({"--variant", "transposed-gram"});
  CHECK((got.transposed_gram && got.variant_chunk == 64));
  CHECK(error_of_results(got.results, c) > 1e-2);
  // A chunk of one token has no Gram matrix to transpose.
  CHECK(error_of_results(files.result({"--variant=transposed-gram", "--chunk=1"}).results, c) <
        1e-14);
}

TEST_CASE("run can write over its input, and keeps what it does not know") {
  casefile::CaseFile file{generate({.seed = seed()})};
  file.rest.opaque["mask"] = {"BOOL", {3}, "\1\1\1"};
  file.rest.metadata["layer"] = "7";
  RunFiles files(file);
  files.output = files.input;
  const casefile::CaseFile got = files.result({});
  CHECK(error_of_results(got.results, file.problem) < 2e-6);
  CHECK(got.rest.opaque.at("mask").bytes == "\1\1\1");
  CHECK(got.rest.metadata.at("layer") == "7");
}

TEST_CASE("a failed run exits with 2, names the cause, and leaves the output alone") {
  const RunFiles files({generate({.seed = seed()})});
  write_file(files.output, "earlier");
  const auto refused = [&](const Outcome& outcome, const char* cause) {
    CHECK(outcome.code == 2);
    CHECK_THAT(outcome.err, contains(cause));
    CHECK(read_file(files.output) == "earlier");
    CHECK(files.scratch.file_count() == 2);
  };
  refused(files.run({"--method", "fast"}), "--method");
  refused(files.run({"--chunk", "-1"}), "--chunk: expected a whole number");
  refused(files.run({"--threads", "two"}), "--threads");
  refused(files.run({"--repeat", "0"}), "--repeat");
  refused(files.run({"--scale", "big"}), "scale: expected");
  refused(files.run({"--colour"}), "--colour");
  refused(files.run({"--method", "reference", "--device", "cuda"}), "--device");
  refused(files.run({"--device", "cuda"}, "export CUDA_VISIBLE_DEVICES="), "CUDA");
  refused(files.run({}, "export QDELTA_ISA=mmx"), "QDELTA_ISA");
  refused(files.run({}, "ulimit -f 4"), "cannot write: File too large");
  write_file(files.input, read_file(files.input).substr(0, 2000));
  refused(files.run({}), "my case.safetensors: truncated");
}

/// 256 MiB of addresses.
constexpr const char* kLittleMemory = kMemoryCanRunOut ? "ulimit -v 262144" : ":";

TEST_CASE("a damaged file is refused with its cause, without the memory that it claims") {
  const auto tensor = [](const std::string& name, const char* shape, const char* offsets) {
    return '"' + name + R"(":{"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets +
           "}";
  };
  const std::pair<std::string, const char*> damaged[] = {
      {"{" + tensor("q", "[1073741824]", "[0,4294967296]") + "}", "truncated"},
      {"{" + tensor("q", "[2]", "[0,8]") + "," + tensor("k", "[2]", "[4,12]") + "}", "overlap"},
      {"{" + tensor("q", "[4294967296,4294967296]", "[0,0]") + "}", "overflows"},
      {"{}" + std::string(casefile::kMaxHeaderBytes, ' '), "header too large"},
      {R"({"q":)" + std::string(casefile::kMaxHeaderBytes / 2, '['), "nested too deeply"}};
  const RunFiles files({generate({.tokens = 1})});
  for (const auto& [header, cause] : damaged) {
    write_file(files.input, safetensors_bytes(header, std::string(16, '\0')));
    const Outcome outcome = files.run({}, kLittleMemory);
    CHECK(outcome.code == 2);
    CHECK_THAT(outcome.err, contains(cause));
  }
}

TEST_CASE("running out of memory is reported") {
  if (!kMemoryCanRunOut) return;
  const Tensor wide({1, 1, 1, 1 << 13});  // a state of 256 MiB
  const RunFiles files({Case{wide, wide, wide}});
  const Outcome outcome = files.run({}, kLittleMemory);
  CHECK(outcome.code == 2);
  CHECK_THAT(outcome.err, contains("out of memory"));
}

}  // namespace
}  // namespace qdelta::test
