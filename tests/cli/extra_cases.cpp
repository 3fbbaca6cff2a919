// Every case file below the folder in QDELTA_EXTRA_CASES, by every method. Files in a folder
// named "wrong" hold a mistake, which may lie in their inputs, so they only have to disagree.
#include <set>

#include "casefile/casefile.hpp"
#include "cli/program.hpp"
#include "qdelta/check/distance.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

std::set<std::filesystem::path> extra_files() {
  const char* folder = std::getenv("QDELTA_EXTRA_CASES");
  if (folder == nullptr || *folder == '\0') skip_all("QDELTA_EXTRA_CASES is not set");
  std::set<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (entry.path().extension() == ".safetensors") files.insert(entry.path());
  }
  return files;
}

casefile::Archive results_by(const std::string& path, std::vector<std::string> flags) {
  const Scratch scratch;
  flags.insert(flags.begin(), {"run", path, "-o", scratch / "out"});
  const Outcome outcome = run_program(flags);
  INFO(outcome.err);
  REQUIRE(outcome.code == 0);
  return casefile::read_archive(scratch / "out");
}

/// What rounding a result to its own type can add to its relative error.
double storage_error(DType type) {
  if (type == DType::bf16) return 0x1p-8;
  return type == DType::f16 ? 0x1p-11 : 0;
}

TEST_CASE("extra cases agree by every method", "[.][extra]") {
  const std::vector<std::string> methods[] = {{"--method", "auto"},
                                              {"--method", "recurrent"},
                                              {"--method", "chunked"},
                                              {"--method", "chunked", "--chunk", "7"},
                                              {"--method", "chunked", "--chunk", "64"}};
  const std::set<std::filesystem::path> files = extra_files();
  REQUIRE_FALSE(files.empty());
  for (const std::filesystem::path& path : files) {
    CAPTURE(path.string());
    // The file's results against the reference, and then each method against the reference.
    const casefile::CaseFile file = casefile::load(path);
    const bool wrong = path.parent_path().filename() == "wrong";
    if (file.results.out || file.results.final_state) {
      const Outcome verdict = run_program({"check", path});
      INFO(verdict.out);
      CHECK(verdict.code == (wrong ? 1 : 0));
    }
    if (wrong) continue;
    const casefile::Archive exact = results_by(path, {"--method", "reference"});
    for (const std::vector<std::string>& flags : methods) {
      for (const auto& item : results_by(path, flags).tensors) {
        if (!item.first.starts_with("grad_") && item.first != "o" && item.first != "final_state") {
          continue;
        }
        CAPTURE(flags, item.first);
        CHECK(relative_error(item.second, exact.tensors.at(item.first)) <=
              file.tolerance.value_or(2e-6) + storage_error(item.second.dtype()));
      }
    }
  }
}

}  // namespace
}  // namespace qdelta::test
