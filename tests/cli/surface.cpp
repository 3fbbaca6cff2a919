// What scripts rely on: commands, flags, exit codes, and the names in what is printed or saved.
// Add to these lists, and take nothing away.
#include <iterator>
#include <nlohmann/json.hpp>

#include "casefile/casefile.hpp"
#include "cli/program.hpp"
#include "qdelta/check/generate.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream in(text);
  return {std::istream_iterator<std::string>(in), {}};
}

/// A right and a wrong recording, and a place to write.
struct Recorded {
  Scratch scratch{};
  std::string right = scratch / "right";
  std::string wrong = scratch / "wrong";
  std::string out = scratch / "out";

  Recorded() {
    casefile::save(right, {generate({.tokens = 6, .key_dim = 2, .value_dim = 2})});
    REQUIRE(run_program({"run", right, "-o", right}).code == 0);
    casefile::CaseFile file = casefile::load(right);
    file.problem.scale = 3;
    casefile::save(wrong, std::move(file));
  }
};

TEST_CASE("each command is listed, and its help has its flags") {
  const std::string of_case =
      " CASE --rule --scale --l2norm --head-map --state-layout --tolerance --variant";
  const std::pair<const char*, std::string> commands[] = {
      {"run", "-o, --output --method --chunk --threads --device --repeat" + of_case},
      {"check", "--json --chunk" + of_case},
      {"explain", "--method --chunk --threads --device" + of_case},
      {"verify", "--json --chunk --device --threads" + of_case},
      {"inspect", "--csv --energy-csv" + of_case},
      {"writes", "-o, --output --write --last --max-size" + of_case},
      {"demo", "--threads --device"},
      {"version", "--help"}};
  const Outcome overview = run_program({"--help"});
  CHECK(overview.code == 0);
  CHECK(run_program({"help"}).out == overview.out);
  for (const auto& command : commands) {
    CHECK_THAT(overview.out, contains(command.first));
    const Outcome help = run_program({command.first, "--help"});
    CHECK(help.code == 0);
    for (const std::string& flag : words_of(command.second)) CHECK_THAT(help.out, contains(flag));
  }
}

TEST_CASE("each spelling of a flag, and each of its choices, is taken") {
  const Recorded files;
  const std::pair<const char*, const char*> calls[] = {
      {"run", "--method auto --device cpu --chunk 0 --threads 0 --repeat 1 --variant none"},
      {"run", "--method recurrent --rule linear --head-map interleaved --state-layout kv"},
      {"run", "--method chunked --rule deltanet --head_map tiled --state_layout vk --l2norm"},
      {"run", "--method reference --rule gdn --scale 2 --tolerance 1e-3 --l2norm false"},
      {"run", "--rule qdelta --variant transposed-gram"},
      {"writes", "--write value --last 0 --max-size 1"},
      {"writes", "--write residual"}};
  for (const auto& call : calls) {
    std::vector<std::string> words = words_of(call.second);
    words.insert(words.begin(), {call.first, files.right, "--output", files.out});
    const Outcome outcome = run_program(words);
    INFO(call.second << ": " << outcome.err);
    CHECK(outcome.code == 0);
  }
}

TEST_CASE("the exit codes of check, and the keys and types of its JSON") {
  const Recorded files;
  const auto pin = [](const std::string& path, int code, const std::string& typed_keys) {
    const Outcome outcome = run_program({"check", "--json", path});
    INFO(outcome.out);
    CHECK(outcome.code == code);
    const nlohmann::json report = nlohmann::json::parse(outcome.out);
    for (const std::string& typed : words_of(typed_keys)) {
      const nlohmann::json::json_pointer key("/" + typed.substr(0, typed.find(':')));
      const std::string type = report.contains(key) ? report.at(key).type_name() : "absent";
      CHECK(key.to_string() + ":" + type == "/" + typed);
    }
  };
  const std::string always =
      " file:string ok:boolean wrong:array notes:array chunk:null tensors/o/ok:boolean "
      "tensors/o/error:number tensors/o/tolerance:number tensors/final_state/first_bad:null";
  pin(files.right, 0,
      "diagnosis:null first_bad:null pattern:null explanation:null remedy:null option:null" +
          always);
  pin(files.wrong, 1,
      "diagnosis:string wrong/0:string pattern:string explanation:string remedy:string "
      "option:string first_bad/tensor:string first_bad/token:number first_bad/head:number "
      "first_bad/sequence:number first_bad/position:number tensors/o/first_bad:object" +
          always);
  pin(files.out, 2, "file:string ok:boolean diagnosis:null error:string");
}

TEST_CASE("the columns of inspect's tables, and the names in what writes saves") {
  const Recorded files;
  REQUIRE(run_program({"inspect", files.right, "--csv", files.out}).code == 0);
  CHECK(read_file(files.out).starts_with(
      "sequence,token,head,beta_a,contracts,error_before,error_after,drift,gated_drift,closed_"
      "bound,running_bound,slack,growth,state_norm,state_bound,cosine"));
  REQUIRE(run_program({"inspect", files.right, "--energy-csv", files.out}).code == 0);
  CHECK(read_file(files.out).starts_with(
      "head,direction,query_energy,key_energy,key_energy_on_query"));

  REQUIRE(run_program({"writes", files.right, "-o", files.out}).code == 0);
  const casefile::Archive saved = casefile::read_archive(std::filesystem::path(files.out));
  for (const char* name : {"weights", "contents", "rest"}) CHECK(saved.tensors.contains(name));
  for (const char* key : {"scale", "write", "first_query", "source"})
    CHECK(saved.metadata.contains(key));
}

TEST_CASE("explain names the kernel of each pass, its workspace, and what slows it") {
  const Scratch scratch;
  const std::string path = scratch / "case";
  casefile::CaseFile file{generate({.tokens = 100})};
  casefile::save(path, file);
  const Outcome plain = run_program({"explain", path, "--threads", "1"});
  CHECK(plain.code == 0);
  CHECK_THAT(plain.out, contains(", 1 thread\nforward: chunked\n  reason: ") &&
                            contains("\n  workspace: ") && !contains("workspace: 0 ") &&
                            !contains("faster") && !contains("backward"));
  CHECK_THAT(run_program({"explain", path, "--method", "recurrent"}).out,
             contains("forward: recurrent") && contains("\n  kept off a faster kernel: "));
  CHECK_THAT(run_program({"explain", path, "--variant", "transposed-gram"}).out,
             contains("forward: transposed-gram"));

  file.incoming.out = Tensor(file.problem.shape().output());
  casefile::save(path, file);
  CHECK_THAT(run_program({"explain", path, "--method", "reference"}).out,
             contains("forward: reference-recurrent") && contains("backward: reference-backward"));
  CHECK_THAT(run_program({"explain", path, "--variant", "transposed-gram"}).err,
             contains("grad_o: expected none"));
}

TEST_CASE("a missing or unknown command is bad input") {
  CHECK(run_program({}).code == 2);
  CHECK(run_program({"run"}).code == 2);
  const Outcome unknown = run_program({"rnu"});
  CHECK(unknown.code == 2);
  CHECK_THAT(unknown.err, contains("run") && contains("\"rnu\""));
}

TEST_CASE("version names each instruction set when it is forced") {
  const std::string text = run_program({"--version"}).out;
  CHECK(text.starts_with("qdelta " QDELTA_VERSION_STRING "\n"));
  const std::size_t list = text.find("available: ");
  REQUIRE(list != std::string::npos);
  std::istringstream names(text.substr(list + 11, text.find('\n', list) - list - 11));
  for (std::string name; names >> name;) {
    CHECK_THAT(run_program({"version"}, "export QDELTA_ISA=" + name).out,
               contains("instruction set: " + name));
  }
}

TEST_CASE("the demo finds that the four rules agree") {
  const Outcome demo = run_program({"demo"});
  CHECK(demo.code == 0);
  for (const char* line :
       {"\nlinear attention", "\nDeltaNet", "\nGated DeltaNet", "\nQ-Delta", "\nAll agree"}) {
    CHECK_THAT(demo.out, contains(line));
  }
}

}  // namespace
}  // namespace qdelta::test
