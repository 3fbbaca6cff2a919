// qdelta check: judges the results in case files.
#include <algorithm>
#include <cmath>
#include <cstdio>

#include "casefile/output.hpp"
#include "cli/command.hpp"
#include "qdelta/check/judge.hpp"

namespace qdelta::cli {
namespace {

using casefile::json_string;

std::string json_text(const std::string& text) { return text.empty() ? "null" : json_string(text); }
std::string json_bool(bool value) { return value ? "true" : "false"; }
std::string json_index(Index value) { return value < 0 ? "null" : std::to_string(value); }

/// JSON has no infinity.
std::string json_number(double value) {
  return std::isfinite(value) ? detail::printed("%.4g", value) : "null";
}

std::string joined(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text.append(text.empty() ? "" : ", ").append(item);
  return text;
}

std::string json_object(const std::vector<std::pair<std::string, std::string>>& members) {
  std::vector<std::string> items;
  items.reserve(members.size());
  for (const auto& [key, value] : members) items.push_back(json_string(key) + ": " + value);
  return "{" + joined(items) + "}";
}

std::string json_first_bad(const Comparison* tensor) {
  if (tensor == nullptr || !tensor->first_bad) return "null";
  const Location& at = *tensor->first_bad;
  return json_object({{"tensor", json_string(tensor->tensor)},
                      {"token", json_index(at.token)},
                      {"head", json_index(at.head)},
                      {"sequence", json_index(at.sequence)},
                      {"position", json_index(at.position)}});
}

std::string json_report(const std::string& path, const Report& report) {
  std::vector<std::pair<std::string, std::string>> tensors;
  std::vector<std::string> wrong;
  for (const Comparison& c : report.tensors) {
    tensors.emplace_back(c.tensor, json_object({{"ok", json_bool(c.ok)},
                                                {"error", json_number(c.error)},
                                                {"tolerance", json_number(c.tolerance)},
                                                {"first_bad", json_first_bad(&c)}}));
    if (!c.ok) wrong.push_back(json_string(c.tensor));
  }
  std::vector<std::string> notes(report.notes.size());
  std::ranges::transform(report.notes, notes.begin(), json_text);
  return json_object({{"file", json_string(path)},
                      {"ok", json_bool(report.ok)},
                      {"diagnosis", json_text(report.diagnosis)},
                      {"wrong", "[" + joined(wrong) + "]"},
                      {"first_bad", json_first_bad(report.first_wrong())},
                      {"pattern", json_text(report.pattern)},
                      {"explanation", json_text(report.explanation)},
                      {"remedy", json_text(report.remedy)},
                      {"option", json_text(report.option)},
                      {"chunk", report.chunk > 0 ? std::to_string(report.chunk) : "null"},
                      {"tensors", json_object(tensors)},
                      {"notes", "[" + joined(notes) + "]"}});
}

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
        worst = std::max(worst, print(path, judge(path)));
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
                               file.transposed_gram};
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
    const std::string text = json_ ? json_report(path, verdict) + "\n"
                                   : casefile::printable(path) + ": " + to_string(verdict);
    std::fputs(text.c_str(), stdout);
    return verdict.ok ? kSuccess : kDisagreement;
  }

  void print_failure(const std::string& path, const std::string& cause) const {
    if (!json_) return;
    std::puts(json_object({{"file", json_string(path)},
                           {"ok", "false"},
                           {"diagnosis", "null"},
                           {"error", json_string(cause)}})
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
