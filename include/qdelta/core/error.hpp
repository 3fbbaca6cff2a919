// The error for bad arguments. It is thrown or, in a build without exceptions, goes to a handler.
#pragma once

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "qdelta/core/compiler.hpp"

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

/// It should end the program. If it returns, the message is printed to standard
/// error and the program aborts, as it does with no handler.
using ErrorHandler = void (*)(const Error&);

namespace detail {

inline std::atomic<ErrorHandler> error_handler{nullptr};

[[noreturn]] QDELTA_NEVER_INLINE inline void fail(std::string_view argument, const Phrase& expected,
                                                  const Phrase& got) {
#ifdef __cpp_exceptions
  throw Error(std::string(argument), expected, got);
#else
  const Error error(std::string(argument), expected, got);
  if (const ErrorHandler handler = error_handler.load()) handler(error);
  std::fprintf(stderr, "qdelta: %s\n", error.what());
  std::abort();
#endif
}

[[noreturn]] QDELTA_NEVER_INLINE inline void fail(std::string_view argument,
                                                  std::string_view expected, std::string_view got) {
  fail(argument, Phrase{std::string(expected)}, Phrase{std::string(got)});
}

}  // namespace detail

/// Sets the handler for all threads, and returns the one before. A build with exceptions throws
/// instead, and never calls it.
inline ErrorHandler set_error_handler(ErrorHandler handler) {
  return detail::error_handler.exchange(handler);
}

}  // namespace qdelta

// Takes the arguments of `Error`, and does not return.
#define QDELTA_FAIL(...) ::qdelta::detail::fail(__VA_ARGS__)
