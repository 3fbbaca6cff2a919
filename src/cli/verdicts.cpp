#include "cli/verdicts.hpp"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>

#include "casefile/output.hpp"
#include "cli/command.hpp"

namespace qdelta::cli {
namespace {

using casefile::json_string;

std::string json_text(const std::string& text) { return text.empty() ? "null" : json_string(text); }
std::string json_bool(bool value) { return value ? "true" : "false"; }
std::string json_index(Index value) { return value < 0 ? "null" : std::to_string(value); }

std::string joined(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text.append(text.empty() ? "" : ", ").append(item);
  return text;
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

}  // namespace

std::string json_number(double value) {
  return std::isfinite(value) ? detail::printed("%.4g", value) : "null";
}

std::string json_object(const JsonMembers& members) {
  std::vector<std::string> items;
  items.reserve(members.size());
  for (const auto& [key, value] : members) items.push_back(json_string(key) + ": " + value);
  return "{" + joined(items) + "}";
}

JsonMembers json_members(const std::string& path, const Report& report) {
  JsonMembers tensors;
  std::vector<std::string> wrong;
  for (const Comparison& c : report.tensors) {
    tensors.emplace_back(c.tensor, json_object({{"ok", json_bool(c.ok)},
                                                {"error", json_number(c.error)},
                                                {"tolerance", json_number(c.tolerance)},
                                                {"first_bad", json_first_bad(&c)},
                                                {"verdict", json_string(name_of(c.verdict()))}}));
    if (!c.ok) wrong.push_back(json_string(c.tensor));
  }
  std::vector<std::string> notes(report.notes.size());
  std::ranges::transform(report.notes, notes.begin(), json_text);
  return {{"file", json_string(path)},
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
          {"notes", "[" + joined(notes) + "]"},
          {"verdict", json_string(name_of(report.verdict()))},
          {"term", json_text(report.term)},
          {"reason", json_text(report.reason)},
          {"advice", json_text(report.advice)}};
}

int exit_code(Verdict verdict) {
  constexpr int kCodes[] = {kSuccess, kDisagreement, kCannotTell};
  return kCodes[static_cast<int>(verdict)];
}

std::function<void(Index, Index)> progress_on_stderr(const std::string& path) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::seconds kInterval(2);
  return [=, due = Clock::now() + kInterval, shown = false](Index done, Index total) mutable {
    const bool last = done == total;
    if (Clock::now() < due && !(last && shown)) return;
    std::cerr << "qdelta: " << casefile::printable(path) << ": the reference has done " << done
              << " of " << total << " heads" << (last || isatty(STDERR_FILENO) == 0 ? '\n' : '\r');
    due = Clock::now() + kInterval;
    shown = !last;
  };
}

}  // namespace qdelta::cli
