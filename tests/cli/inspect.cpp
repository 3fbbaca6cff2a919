// qdelta inspect.
#include <algorithm>

#include "casefile/casefile.hpp"
#include "cli/program.hpp"
#include "qdelta/check/generate.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

TEST_CASE("inspect prints the summary, and exports the trace") {
  const Scratch scratch;
  // Unit keys with λ = 0, so that βa = β, and β = 2.5 is the one write that does not contract.
  Case c = generate({.rule = Rule::gdn, .lengths = {4, 0, 6}, .key_dim = 2, .value_dim = 3});
  fill(c.k, 0);
  fill(c.k.view().slice(3, 0, 1), 1);
  c.beta.view().set(2.5, 0, 5, 1);
  casefile::save(scratch / "case", {c});
  const Outcome outcome = run_program({"inspect", scratch / "case", "--csv", scratch / "trace",
                                       "--energy-csv", scratch / "energy"});
  CHECK(outcome.code == 0);
  CHECK_THAT(outcome.out, contains("0 < beta a < 2 in 19 of 20 steps") &&
                              contains("within its bounds in 20 of 20") &&
                              contains("no guarantee"));

  const std::string trace = read_file(scratch / "trace");
  CHECK(trace.starts_with("sequence,token,head,beta_a,contracts,error_before,"));
  CHECK(std::ranges::count(trace, '\n') == 21);
  CHECK_THAT(trace, contains("\n2,1,1,2.5,0,"));
  const std::string energy = read_file(scratch / "energy");
  CHECK(energy.starts_with("head,direction,query_energy,key_energy,key_energy_on_query\n0,0,0."));
  CHECK(std::ranges::count(energy, '\n') == 7);
}

TEST_CASE("inspect takes a case with no tokens, and names a path that it cannot write") {
  const Scratch scratch;
  casefile::save(scratch / "case", {generate({.tokens = 0})});
  CHECK_THAT(run_program({"inspect", scratch / "case"}).out, contains("nothing to trace"));
  const Outcome outcome =
      run_program({"inspect", scratch / "case", "--csv", scratch / "no/folder"});
  CHECK(outcome.code == 2);
  CHECK_THAT(outcome.err, contains("no/folder"));
}

TEST_CASE("inspect replaces neither its case, nor one table by the other") {
  const Scratch scratch;
  casefile::save(scratch / "case", {generate({.tokens = 2})});
  const std::string before = read_file(scratch / "case");
  std::filesystem::create_symlink("case", scratch / "link");
  for (const char* flag : {"--csv", "--energy-csv"}) {
    const Outcome outcome = run_program({"inspect", scratch / "case", flag, scratch / "link"});
    CHECK(outcome.code == 2);
    CHECK_THAT(outcome.err, contains(flag) && contains("the case would be lost"));
  }
  CHECK(read_file(scratch / "case") == before);
  const Outcome both = run_program({"inspect", scratch / "case", "--csv", scratch / "table",
                                    "--energy-csv", scratch / "./table"});
  CHECK(both.code == 2);
  CHECK_THAT(both.err, contains("the trace would be lost"));
}

}  // namespace
}  // namespace qdelta::test
