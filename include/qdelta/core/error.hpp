// The exception for bad arguments.
#pragma once

#include <stdexcept>
#include <string>

namespace qdelta {

/// Reads "<argument>: expected <this>, got <that>". It is thrown before anything is written.
class Error : public std::invalid_argument {
 public:
  Error(const std::string& argument, const std::string& expected, const std::string& got)
      : std::invalid_argument(argument + ": expected " + expected + ", got " + got) {}

  /// The name of the argument at fault.
  [[nodiscard]] std::string argument() const {
    const std::string message = what();
    return message.substr(0, message.find(':'));
  }
};

}  // namespace qdelta
