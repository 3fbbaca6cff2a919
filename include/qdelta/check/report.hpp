// What the checker is given, and what it answers.
#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "qdelta/check/case.hpp"

namespace qdelta {

/// A call and what some kernel made of it. Any result may be absent, but not all of them.
struct Recording {
  Case inputs{};
  Results results{};
  Results incoming{};  ///< the gradients of the results: grad_o and grad_final_state
  Gradients gradients{};
};

struct CheckOptions {
  /// The relative Frobenius error allowed in each tensor. By default it follows from the number
  /// types and the conditioning of the input, and single tokens and heads are judged as well.
  std::optional<double> tolerance{};
  /// The kernel's chunk size, if it is an unusual one. Mistakes are then tried at that size too.
  Index chunk = 0;
  /// Judge against `TransposedGram`, at `chunk` or else 64, and not against the recurrence.
  bool transposed_gram = false;
  int threads = 0;  ///< the most to use; 0 for every core. Small cases use one
  /// Told how many heads of all sequences are done, on the calling thread. It may throw, to stop.
  std::function<void(Index done, Index total)> progress{};
};

enum class Verdict : std::uint8_t {
  agrees,       ///< the results are right, and wrong ones would have been seen
  disagrees,    ///< they are further off than rounding can explain
  cannot_tell,  ///< rounding could explain a large error, or something went unjudged
};

constexpr const char* name_of(Verdict verdict) {
  constexpr const char* kNames[] = {"agrees", "disagrees", "cannot tell"};
  return kNames[static_cast<int>(verdict)];
}

struct Location {
  Index sequence = 0;
  Index token = -1;  ///< counted from the start of the sequence; -1 in a state
  Index head = 0;
  Index position = -1;  ///< the token's index along T, which differs in packed sequences
};

/// The verdict on one tensor.
struct Comparison {
  std::string tensor{};  ///< its name in a case file: "o", "final_state", "grad_q", ...
  bool ok = true;
  double error = 0;  ///< relative Frobenius error; infinite if a value is not finite
  double tolerance = 0;
  std::optional<Location> first_bad{};
  bool conclusive = true;  ///< false if it may be wrong although it is `ok`

  [[nodiscard]] Verdict verdict() const {
    return !ok ? Verdict::disagrees : (conclusive ? Verdict::agrees : Verdict::cannot_tell);
  }
};

struct Report {
  bool ok = true;             ///< the verdict is `agrees`
  std::string diagnosis{};    ///< if it is `disagrees`: the name of a mistake, or "unknown"
  std::string explanation{};  ///< what the kernel does
  std::string remedy{};       ///< how to mend it
  std::string option{};       ///< for a mere convention, what makes it agree: "head_map=tiled"
  Index chunk = 0;            ///< the chunk size at which the mistake fits, if it has one
  std::string pattern{};      ///< where the errors lie: "only the final state", ...
  std::vector<Comparison> tensors{};
  std::vector<std::string> notes{};
  std::string term{};    ///< the term of the chunk equations at fault, if known: "A", "P", ...
  std::string reason{};  ///< why the check cannot tell
  std::string advice{};  ///< what to record instead

  explicit operator bool() const { return ok; }

  [[nodiscard]] Verdict verdict() const {
    return ok ? Verdict::agrees : (diagnosis.empty() ? Verdict::cannot_tell : Verdict::disagrees);
  }

  /// The first tensor that disagrees, or null.
  [[nodiscard]] const Comparison* first_wrong() const {
    for (const Comparison& tensor : tensors) {
      if (!tensor.ok) return &tensor;
    }
    return nullptr;
  }
};

namespace detail {

inline std::string printed(const char* format, double value) {
  std::string text(static_cast<std::size_t>(std::snprintf(nullptr, 0, format, value)), ' ');
  text.resize(static_cast<std::size_t>(std::snprintf(text.data(), text.size() + 1, format, value)));
  return text;
}

}  // namespace detail

inline std::string to_string(const Location& at) {
  std::string text = at.token < 0 ? "" : "token " + std::to_string(at.token) + ", ";
  text += "head " + std::to_string(at.head) + ", sequence " + std::to_string(at.sequence);
  return at.position == at.token ? text : text + " (position " + std::to_string(at.position) + ")";
}

namespace detail {

inline std::string padded(std::string text, std::size_t width) {
  text.resize(text.size() < width ? width : text.size() + 1, ' ');
  return text;
}

/// A line of a report, or nothing if there is no content.
inline std::string labelled(const std::string& label, const std::string& content) {
  return content.empty() ? "" : "  " + padded(label, 20) + content + "\n";
}

/// `original` has the tensors of the case that the report's own was shrunk from.
inline std::string report_text(const Report& report, const std::vector<Comparison>& original) {
  const std::string headings[] = {"agrees", "DISAGREES: " + report.diagnosis, "CANNOT TELL"};
  std::string text = headings[static_cast<int>(report.verdict())] + "\n";
  for (const Comparison& c : report.tensors) {
    constexpr const char* kMarks[] = {"", ": WRONG", ": cannot tell"};
    std::string line = "error " + printed("%.1e", c.error);
    for (const Comparison& before : original) {
      if (before.tensor == c.tensor) line += printed(" (%.1e before shrinking)", before.error);
    }
    line += printed(", tolerance %.1e", c.tolerance) + kMarks[static_cast<int>(c.verdict())];
    text += labelled(c.tensor, line + (c.first_bad ? ", first at " + to_string(*c.first_bad) : ""));
  }
  text += labelled("pattern", report.pattern) + labelled("term", report.term) +
          labelled("cause", report.explanation) + labelled("remedy", report.remedy) +
          labelled("agrees with", report.option) + labelled("reason", report.reason) +
          labelled("instead", report.advice);
  for (const std::string& note : report.notes) text += labelled("note", note);
  return text;
}

}  // namespace detail

/// The verdict on a line of its own, then a line for each tensor and each finding.
inline std::string to_string(const Report& report) { return detail::report_text(report, {}); }

}  // namespace qdelta
