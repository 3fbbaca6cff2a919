// The commands and flags that scripts rely on. Add to these lists, and take nothing away.
#include "cli/program.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

TEST_CASE("each command has its flags") {
  const std::string of_case = " --rule --scale --l2norm --head-map --state-layout --tolerance";
  const std::pair<const char*, std::string> commands[] = {
      {"run", "CASE -o, --output --method --chunk --threads --device --repeat --variant" + of_case},
      {"check", "CASE --json --chunk --variant" + of_case},
      {"inspect", "CASE --csv" + of_case},
      {"writes", "CASE -o, --output" + of_case},
      {"demo", "--threads --device"},
      {"version", "--help"}};
  const Outcome overview = run_program({"--help"});
  CHECK(overview.code == 0);
  for (const auto& command : commands) {
    CHECK_THAT(overview.out, contains(command.first));
    const Outcome help = run_program({command.first, "--help"});
    CHECK(help.code == 0);
    std::istringstream flags(command.second);
    for (std::string flag; flags >> flag;) CHECK_THAT(help.out, contains(flag));
  }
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
