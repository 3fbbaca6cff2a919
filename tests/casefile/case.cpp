// From named tensors and strings to a case, and back.
#include "casefile/casefile.hpp"
#include "qdelta/check/distance.hpp"
#include "qdelta/check/generate.hpp"
#include "support/test.hpp"

namespace qdelta::casefile {
namespace {

using test::contains;

/// Q-Delta, with 40 tokens of 2 heads of 16 × 24, and no metadata.
Archive sample_archive() {
  Archive archive = to_archive({generate({.tokens = 40, .seed = test::seed()})});
  archive.metadata.clear();
  return archive;
}

Archive swapped(Archive archive, std::initializer_list<const char*> names, int axis = 1) {
  for (const char* name : names) {
    archive.tensors[name] = Tensor(archive.tensors[name].view().transposed(axis, axis + 1));
  }
  return archive;
}

Archive replaced(const char* name, const Tensor& tensor) {
  Archive archive = sample_archive();
  archive.tensors.erase(name);
  if (tensor) archive.tensors[name] = tensor;
  return archive;
}

std::string all_notes(const CaseFile& file) {
  std::string text;
  for (const std::string& note : file.notes) text += note + '\n';
  return text;
}

TEST_CASE("without metadata every option has its default") {
  const CaseFile file = to_case(sample_archive());
  CHECK(file.problem.rule == Rule::automatic);
  CHECK(file.problem.head_map == HeadMap::interleaved);
  CHECK(file.problem.state_layout == StateLayout::kv);
  CHECK_FALSE((file.problem.scale || file.problem.l2norm || file.tolerance));
  CHECK(all_notes(file).empty());
}

TEST_CASE("each name reaches its field, and comes back") {
  Archive archive = sample_archive();
  Random random(test::seed());
  archive.tensors["o"] = random.normal({1, 40, 2, 24});
  archive.tensors["final_state"] = random.normal({1, 2, 16, 24});
  for (const auto& [name, tensor] : Archive(archive).tensors) {
    archive.tensors["grad_" + name] = random.normal(tensor.shape());
  }
  archive.metadata = {
      {"rule", "qdelta"},    {"scale", "0.30000000000000004"}, {"l2norm", "true"},
      {"head_map", "tiled"}, {"state_layout", "kv"},           {"tolerance", "1e-05"},
      {"format", "pt"},      {"variant", "transposed-gram"},   {"variant_chunk", "32"}};
  const CaseFile file = to_case(archive);
  const auto same = [&](const Tensor& field, const char* name) {
    return relative_error(field, archive.tensors.at(name)) == 0;
  };
  CHECK(same(file.problem.log_decay, "g"));
  CHECK(same(file.results.out, "o"));
  CHECK(same(file.incoming.out, "grad_o"));
  CHECK(same(file.incoming.final_state, "grad_final_state"));
  CHECK(same(file.gradients.log_decay, "grad_g"));
  CHECK(same(file.gradients.lambda, "grad_lambda"));
  CHECK(file.rest.tensors.empty());

  const Archive again = to_archive(file);
  CHECK(again.metadata == archive.metadata);
  REQUIRE(again.tensors.size() == archive.tensors.size());
  for (const auto& item : again.tensors) CHECK(same(item.second, item.first.c_str()));
}

TEST_CASE("options are read as people spell them") {
  const auto with = [](const char* key, const char* value) {
    return to_case(sample_archive(), {{key, value}}).problem;
  };
  for (const char* name : {"gdn", "GDN", " Gated DeltaNet", "gated_delta"}) {
    CHECK(with("rule", name).rule == Rule::gdn);
  }
  CHECK(with("rule", "Q-Delta").rule == Rule::qdelta);
  for (const char* word : {"True", "TRUE", "1"}) CHECK(with("l2norm", word).l2norm);
  for (const char* word : {"False", "0", "None"}) CHECK_FALSE(with("l2norm", word).l2norm);
  CHECK(with("head_map", "Tiled").head_map == HeadMap::tiled);
  CHECK(with("scale", " +2.5E-1\n").scale == 0.25);
  CHECK(with("scale", "0").scale == 0.0);
  CHECK_FALSE(with("scale", "None").scale);
}

TEST_CASE("an option that cannot be read is refused by name") {
  const Metadata::value_type faults[] = {
      {"rule", "kda"},         {"rule", ""},      {"l2norm", "maybe"}, {"head_map", "mod"},
      {"state_layout", "k"},   {"scale", "0,25"}, {"scale", "1/8"},    {"scale", "nan"},
      {"scale", "1e999"},      {"scale", " "},    {"tolerance", "-1"}, {"variant", "other"},
      {"variant_chunk", "1.5"}};
  for (const auto& fault : faults) {
    CHECK_THROWS_WITH(to_case(sample_archive(), {fault}), contains(fault.first + ": expected"));
  }
}

TEST_CASE("errors use the file's names") {
  CHECK_THROWS_WITH(to_case(replaced("g", Tensor({1, 40, 3}))),
                    "g: expected [B, T, Hv, K] or [B, T, Hv] = [1, 40, 2], got [1, 40, 3]");
  CHECK_THROWS_WITH(to_case(replaced("g", {}), {{"rule", "gdn"}}), contains("g: expected"));
  CHECK_THROWS_WITH(to_case(replaced("grad_o", Tensor({1, 40}))), contains("grad_o: expected"));
  CHECK_THROWS_WITH(to_case(replaced("beta", Tensor({1, 40, 2}, DType::i32))),
                    "beta: expected F64, F32, F16 or BF16, got I32");
  CHECK_THROWS_WITH(to_case(replaced("cu_seqlens", Tensor(Dims{2}))),
                    "cu_seqlens: expected I32 or I64, got F32");
  CHECK_THROWS_WITH(to_case(replaced("k", {})), contains("k: missing") && contains("\"beta\""));

  Archive scalar = replaced("lambda", {});
  scalar.opaque["lambda"] = {"F32", {}, "1234"};
  CHECK_THROWS_WITH(to_case(scalar), "lambda: expected 1 to 4 axes, got 0");
}

TEST_CASE("another layout is named as the likely cause") {
  const Archive heads_first = swapped(sample_archive(), {"q", "k", "v"});
  Archive all_heads_first = swapped(heads_first, {"g", "beta", "lambda"});
  CHECK_THROWS_WITH(to_case(heads_first), contains("[B, H, T, D]"));
  CHECK_THROWS_WITH(to_case(all_heads_first), contains("[B, H, T, D]"));
  CHECK_THROWS_WITH(to_case(swapped(sample_archive(), {"g", "beta", "lambda"})),
                    contains("[B, H, T]"));
  CHECK_THROWS_WITH(to_case(swapped(sample_archive(), {"initial_state"}, 2)),
                    contains("set state_layout to vk"));

  all_heads_first.tensors.erase("initial_state");
  CHECK_THAT(all_notes(to_case(all_heads_first)), contains("[B, H, T, D]"));
  CHECK(to_case(replaced("initial_state", {})).notes.empty());
}

TEST_CASE("what is valid but likely a slip gets a note") {
  const Tensor alpha = Random(test::seed()).uniform({1, 40, 2}, 0.5, 1);
  CHECK_THAT(all_notes(to_case(replaced("g", alpha))), contains("log(alpha)"));
  CHECK(to_case(replaced("g", Tensor({1, 40, 2}))).notes.empty());
  CHECK_THAT(all_notes(to_case(replaced("la\nmda", alpha))), contains(R"(not used: "la\nmda")"));
  CHECK_THAT(all_notes(to_case(sample_archive(), {{"Head-Map", "tiled"}})),
             contains("spelt head_map"));
}

TEST_CASE("a lambda that is not used is set aside with a note, and saved again") {
  for (const CaseFile& file : {to_case(sample_archive(), {{"rule", "gdn"}}),
                               to_case(replaced("x", Tensor({1, 40, 2, 16})))}) {
    CHECK_FALSE(file.problem.lambda);
    CHECK_THAT(all_notes(file), contains("lambda is not used"));
    CHECK(to_archive(file).tensors.contains("lambda"));
  }
}

TEST_CASE("a small file cannot call for more memory than there is") {
  Archive archive;
  for (const char* name : {"q", "k", "v"}) archive.tensors[name] = Tensor({1, 0, 1, 1 << 28});
  CHECK_THROWS_WITH(to_case(archive), contains("too large"));
}

TEST_CASE("a cu_seqlens that ends before T is taken, with a note") {
  Archive archive = to_archive({generate({.lengths = {30, 10}, .initial_state = false})});
  REQUIRE(to_case(archive).notes.empty());
  archive.tensors["cu_seqlens"].view().set(35, 2);
  const CaseFile file = to_case(archive);
  REQUIRE(file.notes.size() == 1);
  CHECK_THAT(file.notes[0], contains("cu_seqlens ends at 35, before T = 40"));
}

}  // namespace
}  // namespace qdelta::casefile
