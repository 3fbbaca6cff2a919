// The exception for bad arguments.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace qdelta {
namespace detail {

/// Part of a message, which may name an argument between two runs of text.
struct Phrase {
  std::string before;
  std::string argument{};
  std::string after{};
};

}  // namespace detail

/// Reads "<argument>: expected <this>, got <that>". It is thrown before anything is written.
class Error : public std::invalid_argument {
 public:
  Error(const std::string& argument, const std::string& expected, const std::string& got)
      : Error(Parts{argument, {expected}, {got}}) {}

  /// For a message that names other arguments too.
  Error(const std::string& argument, const detail::Phrase& expected, const detail::Phrase& got)
      : Error(Parts{argument, expected, got}) {}

  /// The name of the argument at fault.
  [[nodiscard]] std::string argument() const { return parts_->argument; }

  /// The message, with `rename(name)` for the name of each argument in it. For bindings, whose
  /// arguments have names of their own. Both names are string views.
  template <class Rename>
  [[nodiscard]] std::string message(const Rename& rename) const {
    return parts_->joined(rename);
  }

 private:
  struct Parts {
    std::string argument;
    detail::Phrase expected;
    detail::Phrase got;

    template <class Rename>
    [[nodiscard]] std::string joined(const Rename& rename) const {
      std::string text(rename(std::string_view(argument)));
      for (const detail::Phrase* phrase : {&expected, &got}) {
        text.append(phrase == &expected ? ": expected " : ", got ").append(phrase->before);
        if (!phrase->argument.empty()) text.append(rename(std::string_view(phrase->argument)));
        text.append(phrase->after);
      }
      return text;
    }
  };

  explicit Error(Parts parts)
      : std::invalid_argument(parts.joined([](std::string_view name) { return name; })),
        parts_(std::make_shared<const Parts>(std::move(parts))) {}

  std::shared_ptr<const Parts> parts_;  ///< shared, so that copying an exception cannot throw
};

}  // namespace qdelta
