// What the checker is given, and what it answers.
#pragma once

#include <cstdio>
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
};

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
};

struct Report {
  bool ok = true;
  std::string diagnosis{};    ///< empty if ok, else the name of a mistake or "unknown"
  std::string explanation{};  ///< what the kernel does
  std::string remedy{};       ///< how to mend it
  std::string option{};       ///< for a mere convention, what makes it agree: "head_map=tiled"
  Index chunk = 0;            ///< the chunk size at which the mistake fits, if it has one
  std::string pattern{};      ///< where the errors lie: "only the final state", ...
  std::vector<Comparison> tensors{};
  std::vector<std::string> notes{};

  explicit operator bool() const { return ok; }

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
  char text[32];
  std::snprintf(text, sizeof text, format, value);
  return text;
}

}  // namespace detail

inline std::string to_string(const Location& at) {
  std::string text = at.token < 0 ? "" : "token " + std::to_string(at.token) + ", ";
  text += "head " + std::to_string(at.head) + ", sequence " + std::to_string(at.sequence);
  return at.position == at.token ? text : text + " (position " + std::to_string(at.position) + ")";
}

/// The verdict on a line of its own, then a line for each tensor and each finding.
inline std::string to_string(const Report& report) {
  std::string text = report.ok ? "agrees\n" : "DISAGREES: " + report.diagnosis + "\n";
  const auto add_line = [&](std::string label, const std::string& content) {
    label.resize(20, ' ');
    if (!content.empty()) text.append("  ").append(label).append(content).append("\n");
  };
  for (const Comparison& c : report.tensors) {
    add_line(c.tensor, "error " + detail::printed("%.1e", c.error) + ", tolerance " +
                           detail::printed("%.1e", c.tolerance) + (c.ok ? "" : ": WRONG") +
                           (c.first_bad ? ", first at " + to_string(*c.first_bad) : ""));
  }
  add_line("pattern", report.pattern);
  add_line("cause", report.explanation);
  add_line("remedy", report.remedy);
  add_line("agrees with", report.option);
  for (const std::string& note : report.notes) add_line("note", note);
  return text;
}

}  // namespace qdelta
