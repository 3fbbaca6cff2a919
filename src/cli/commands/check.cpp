// qdelta check: judges the results in case files.
#include <cstdio>

#include "casefile/output.hpp"
#include "cli/command.hpp"
#include "cli/verdicts.hpp"
#include "qdelta/check/judge.hpp"

namespace qdelta::cli {
namespace {

/// "head_map=tiled l2norm=true" as "--head-map tiled --l2norm true".
std::string as_flags(const std::string& options) {
  std::string flags = "--";
  for (const char c : options) {
    if (c == ' ')
      flags += " --";
    else
      flags += c == '=' ? ' ' : (c == '_' ? '-' : c);
  }
  constexpr std::string_view kVariantChunk = "--variant-chunk";
  const std::size_t at = flags.find(kVariantChunk);
  return at == std::string::npos ? flags : flags.replace(at, kVariantChunk.size(), "--chunk");
}

/// Bad input outranks a disagreement, and that a check that cannot tell.
int graver(int a, int b) {
  for (const int code : {kBadInput, kDisagreement, kCannotTell}) {
    if (a == code || b == code) return code;
  }
  return kSuccess;
}

class Check : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.required("CASE", paths_, "Case files with o, final_state or gradients in them");
    arguments.flag("--json", json_, "Print one JSON object for each file");
    arguments.option("--chunk", chunk_, 0, 1 << 30,
                     "The kernel's chunk size, if it is an unusual one; or the variant's");
    arguments.case_options(overrides_);
  }

  /// A file that cannot be read does not keep the others from being judged.
  int run() override {
    int worst = kSuccess;
    for (const std::string& path : paths_) {
      try {
        worst = graver(worst, print(path, judge(path)));
      } catch (const std::exception& error) {
        print_failure(path, report(error));
        worst = kBadInput;
      }
      std::fflush(stdout);
    }
    return worst;
  }

 private:
  [[nodiscard]] Report judge(const std::string& path) const {
    casefile::CaseFile file = load_case(path, overrides_);
    const CheckOptions options{file.tolerance, chunk_ > 0 ? chunk_ : file.variant_chunk,
                               file.transposed_gram, 0, progress_on_stderr(path)};
    try {
      return check(Recording{std::move(file.problem), std::move(file.results),
                             std::move(file.incoming), std::move(file.gradients)},
                   options);
    } catch (const Error& error) {
      throw casefile::FileError(casefile::printable(path) + ": " + casefile::in_file_names(error));
    }
  }

  [[nodiscard]] int print(const std::string& path, Report verdict) const {
    if (!verdict.option.empty() && !json_) verdict.option += ", or " + as_flags(verdict.option);
    const std::string text = json_ ? json_object(json_members(path, verdict)) + "\n"
                                   : casefile::printable(path) + ": " + to_string(verdict);
    std::fputs(text.c_str(), stdout);
    return exit_code(verdict.verdict());
  }

  void print_failure(const std::string& path, const std::string& cause) const {
    if (!json_) return;
    std::puts(json_object({{"file", casefile::json_string(path)},
                           {"ok", "false"},
                           {"diagnosis", "null"},
                           {"error", casefile::json_string(cause)}})
                  .c_str());
  }

  std::vector<std::string> paths_;
  bool json_ = false;
  Index chunk_ = 0;
  casefile::Metadata overrides_;
};

const Register<Check> kCheck("check", "Judge a kernel's results, and name its mistake");

}  // namespace
}  // namespace qdelta::cli
