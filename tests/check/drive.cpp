// The checker on callables: what it feeds them, and how it shrinks a failure.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <stdexcept>

#include "casefile/casefile.hpp"
#include "check/checker.hpp"
#include "check/suspect.hpp"
#include "qdelta/check/distance.hpp"
#include "qdelta/check/save.hpp"
#include "support/scratch.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

const Case& failing_case(const KernelReport& report) {
  REQUIRE(report.failure.has_value());
  return report.failure->inputs;
}

TEST_CASE("a correct kernel passes, having met all that it supports") {
  std::set<std::string> met;
  const auto kernel = [&](const Case& c) {
    const Shape s = c.shape();
    met.insert({name_of(c.rule), name_of(c.v.dtype()), c.x ? "x" : "", c.l2norm ? "l2norm" : "",
                c.cu_seqlens ? "packed" : "", c.scale ? "scale" : "",
                c.log_decay.shape().rank() == 4 ? "per key" : "",
                s.value_heads > s.key_heads ? "grouped" : ""});
    return Suspect{.chunk = 0}(c);
  };
  const KernelReport report = driven(kernel, {.supports = Support::everything(), .cases = 30});
  INFO(to_string(report));
  CHECK(report.ok);
  CHECK(report.cases == 30);
  CHECK(met == std::set<std::string>{"", "qdelta", "gdn", "deltanet", "linear", "f64", "f32", "f16",
                                     "bf16", "x", "l2norm", "packed", "scale", "per key",
                                     "grouped"});
}

TEST_CASE("a kernel is given nothing that it does not support, even while shrinking") {
  bool kept_to_it = true;
  const auto kernel = [&](const Case& c) {
    const Shape s = c.shape();
    kept_to_it = kept_to_it && c.rule == Rule::gdn && c.log_decay.shape().rank() == 3 &&
                 !c.initial_state && !c.cu_seqlens && !c.l2norm && !c.scale && !c.x &&
                 s.key_dim == 8 && s.value_dim % 6 == 0 && s.key_heads == s.value_heads;
    return Suspect{"gate-sum-in-f32"}(c);
  };
  const Support support{
      .rules = {Rule::gdn}, .key_dims = {8}, .value_dims = {6, 12}, .initial_state = false};
  const KernelReport report = driven(kernel, {.supports = support, .cases = 8, .seed = seed()});
  CHECK(kept_to_it);
  // Only the hard kinds of input find this one.
  CHECK(report.diagnosis == "non-finite");
  CHECK_THAT(report.origin, contains("reset-gate"));
  CHECK(failing_case(report).v.shape() == Dims{1, 1, 1, 6});
}

Verdict verdict_on(const KernelReport& report, InputKind kind) {
  const auto found = std::ranges::find(report.kinds, kind, &KindReport::kind);
  REQUIRE(found != report.kinds.end());
  return found->verdict();
}

TEST_CASE("each kind of input has its own verdict, and can be skipped") {
  const Suspect kernel{"gate-sum-in-f32"};
  KernelOptions options{.supports = {.key_dims = {4}, .value_dims = {4}}, .cases = 26};
  const KernelReport report = driven(kernel, options);
  CHECK(verdict_on(report, InputKind::ordinary) == Verdict::agrees);
  CHECK(verdict_on(report, InputKind::fast_decay) == Verdict::agrees);
  CHECK(verdict_on(report, InputKind::reset_gate) == Verdict::disagrees);
  CHECK_THAT(to_string(report), contains("huge-gate           DISAGREES"));
  options.supports.skip = {InputKind::reset_gate, InputKind::huge_gate, InputKind::extreme_gates};
  CHECK(driven(kernel, options).ok);
}

TEST_CASE("a kind that cannot tell fails no kernel, unless it is all that is run") {
  const Suspect kernel{.inverse = true};
  KernelOptions options{.supports = {.dtypes = {DType::bf16}, .key_dims = {8}, .value_dims = {8}},
                        .cases = 16};
  const KernelReport report = driven(kernel, options);
  CHECK(verdict_on(report, InputKind::reflecting_keys) == Verdict::cannot_tell);
  CHECK(report.ok);
  for (int kind = 0; kind <= static_cast<int>(InputKind::trailing_tokens); ++kind) {
    options.supports.skip.push_back(static_cast<InputKind>(kind));
  }
  CHECK_THROWS_WITH(driven(kernel, options), contains("supports.skip"));
  std::erase(options.supports.skip, InputKind::reflecting_keys);
  options.cases = 2;
  CHECK(driven(kernel, options).verdict() == Verdict::cannot_tell);
}

TEST_CASE("a kernel is given only the lengths that it takes, even while shrinking") {
  std::set<Index> lengths;
  const auto kernel = [&](const Case& c) {
    const View bounds = c.cu_seqlens;
    if (!bounds) lengths.insert(c.shape().tokens);
    for (Index n = 1; n < bounds.size(); ++n)
      lengths.insert(bounds.get<Index>(n) - bounds.get<Index>(n - 1));
    return Suspect{"lambda-ignored", 0}(c);
  };
  const KernelReport report =
      driven(kernel, {.supports = {.packed = true, .lengths = {48, 16}}, .cases = 8});
  CHECK(lengths == std::set<Index>{16, 48});
  CHECK(failing_case(report).shape().tokens == 16);
  CHECK(report.original.at(0).error > 0.05);
  CHECK_THAT(to_string(report), contains("before shrinking), tolerance"));
}

TEST_CASE("a kernel that reads past the last bound is caught, and one that refuses to is not") {
  bool refuses = false;
  const auto kernel = [&](Case c) {
    const MutableView bounds = c.cu_seqlens.view();
    if (bounds && bounds.get<Index>(bounds.size() - 1) < c.shape().tokens) {
      if (refuses) throw std::runtime_error("cu_seqlens must end at T");
      bounds.set(c.shape().tokens, bounds.size() - 1);
    }
    return Suspect{.chunk = 0}(c);
  };
  const KernelOptions options{.supports = {.key_dims = {4}, .value_dims = {4}, .packed = true},
                              .cases = 30};
  CHECK_THAT(driven(kernel, options).origin, contains("trailing-tokens"));
  refuses = true;
  const KernelReport report = driven(kernel, options);
  CHECK(report.ok);
  CHECK(verdict_on(report, InputKind::trailing_tokens) == Verdict::cannot_tell);
}

TEST_CASE("a failure shrinks to a small case file that fails in the same way") {
  const Scratch scratch;
  const std::string path = scratch / "shrunk.safetensors";
  Support support = Support::everything();
  support.dtypes = {GENERATE(DType::f32, DType::bf16)};
  const KernelReport report =
      driven(Suspect{"transposed-gram", 32},
             {.supports = support, .cases = 6, .seed = seed(), .save_to = path});
  const casefile::CaseFile file = casefile::load(path);
  INFO(to_string(report));
  CHECK(report.diagnosis == "transposed-gram");
  CHECK(report.chunk == 32);
  CHECK(file.problem.shape().tokens <= (support.dtypes[0] == DType::f32 ? 3 : 16));
  CHECK(file.problem.shape().value_heads == 1);
  CHECK(relative_error(file.results.out,
                       Suspect{"transposed-gram", 32}(failing_case(report)).out) == 0);
  CHECK(checked({file.problem, file.results}).diagnosis == "transposed-gram");
}

TEST_CASE("saving follows a link, writes into a pipe, and leaves no draft") {
  const Scratch scratch;
  const Recording recording{generate({.tokens = 1, .key_dim = 2, .value_dim = 2})};
  write_file(scratch / "target", "old");
  std::filesystem::create_symlink("target", scratch / "link");
  save(scratch / "link", recording);
  CHECK(std::filesystem::is_symlink(scratch / "link"));
  CHECK(relative_error(casefile::load(scratch / "target").problem.q, recording.inputs.q) == 0);

  REQUIRE(mkfifo((scratch / "pipe").c_str(), 0600) == 0);
  const int reader = open((scratch / "pipe").c_str(), O_RDONLY | O_NONBLOCK);
  save(scratch / "pipe", recording);
  std::string piped(4096, '\0');
  piped.resize(
      static_cast<std::size_t>(std::max<Index>(read(reader, piped.data(), piped.size()), 0)));
  close(reader);
  CHECK(piped == read_file(scratch / "target"));

  CHECK_THROWS_WITH(save(scratch / "absent/case", recording), contains("No such file"));
  CHECK_THROWS_WITH(save(scratch / ".", recording), contains("Is a directory"));
  CHECK(scratch.file_count() == 3);
}

TEST_CASE("shrinking keeps what the mistake needs") {
  KernelOptions options{
      .supports = {.key_dims = {4}, .value_dims = {4}}, .cases = 6, .seed = seed()};
  CHECK(failing_case(driven(Suspect{"state-not-carried", 16}, options)).shape().tokens == 17);
  options.supports.grouped_values = true;
  options.supports.hard_inputs = false;
  options.cases = 60;
  CHECK(failing_case(driven(Suspect{"wrong-head-map"}, options)).v.shape() == Dims{1, 1, 4, 4});
}

TEST_CASE("a kernel that throws, or gives the wrong shape, is reported") {
  const auto no_empty_sequences = [](const Case& c) {
    const View bounds = c.cu_seqlens;
    for (Index n = 1; n < bounds.size(); ++n) {
      if (bounds.get(n) == bounds.get(n - 1)) throw std::runtime_error("an empty grid");
    }
    return Suspect{.chunk = 0}(c);
  };
  const KernelReport report = driven(no_empty_sequences, {.supports = {.packed = true}});
  CHECK(report.diagnosis == "exception");
  CHECK_THAT(to_string(report), contains("an empty grid"));
  CHECK(failing_case(report).shape().sequences == 2);

  CHECK(driven([](const Case&) { return Results{Tensor({7})}; }).diagnosis == "wrong-shape");
  CHECK(driven([](const Case&) { return Results{}; }).diagnosis == "wrong-shape");
}

TEST_CASE("options that leave nothing to run are refused") {
  const Suspect kernel;
  CHECK_THROWS_WITH(driven({}), contains("kernel: expected something to call"));
  CHECK_THROWS_WITH(driven(kernel, {.cases = 0}), contains("cases: expected 1 or more"));
  CHECK_THROWS_WITH(driven(kernel, {.supports = {.rules = {}}}), contains("supports.rules"));
  CHECK_THROWS_WITH(driven(kernel, {.supports = {.rules = {Rule::gdn}, .decays = {Decay::none}}}),
                    contains("supports.decays: expected one that gdn takes"));
  CHECK_THROWS_WITH(driven(kernel, {.supports = {.dtypes = {DType::i32}}}), contains("got i32"));
  CHECK_THROWS_WITH(driven(kernel, {.supports = {.key_dims = {0}}}), contains("supports.key_dims"));
  CHECK_THROWS_WITH(driven(Suspect{"wrong-scale"}, {.cases = 1, .save_to = "no/such/folder/case"}),
                    contains("cannot write no/such/folder/case"));
}

}  // namespace
}  // namespace qdelta::test
