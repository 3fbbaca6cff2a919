// What a subcommand is. Each file in commands/ defines one, and registers it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "casefile/casefile.hpp"

namespace CLI {
class App;
}

namespace qdelta::cli {

/// Exit codes.
inline constexpr int kSuccess = 0;
inline constexpr int kDisagreement = 1;
inline constexpr int kBadInput = 2;
inline constexpr int kCannotTell = 3;

/// Binds arguments to a command's members, whose values until then are the defaults.
/// It keeps the parser's headers, which are slow to compile, out of the commands.
class Arguments {
 public:
  explicit Arguments(CLI::App& app) : app_(app) {}

  /// One that must be given: a positional such as "CASE", or an option such as "-o,--output".
  void required(const char* name, std::string& value, const char* help);
  void required(const char* name, std::vector<std::string>& values, const char* help);

  void option(const char* name, std::string& value, const char* help);
  void option(const char* name, Index& value, Index lowest, Index highest, const char* help);
  void choice(const char* name, std::string& value, const std::vector<std::string>& allowed,
              const char* help);
  void flag(const char* name, bool& value, const char* help);

  /// --rule, --scale and the other options that a file's metadata can hold, for `load_case`.
  void case_options(casefile::Metadata& overrides);

 private:
  CLI::App& app_;
};

class Command {
 public:
  virtual ~Command() = default;
  virtual void declare(Arguments& arguments) = 0;

  /// Returns the exit code. An exception is reported, and gives kBadInput.
  virtual int run() = 0;
};

void add_command(const char* name, const char* summary, std::unique_ptr<Command> command);

/// At namespace scope: `const Register<Run> kRun("run", "What it does");`.
template <class T>
struct Register {
  Register(const char* name, const char* summary) {
    add_command(name, summary, std::make_unique<T>());
  }
};

/// Loads a case, and prints its notes on standard error.
casefile::CaseFile load_case(const std::string& path, const casefile::Metadata& overrides);

/// Refuses an `output`, given by `flag`, that would take the place of the file `kept`.
void require_another_file(const char* flag, const std::string& output, const std::string& kept,
                          const char* what_is_kept);

/// Prints the cause of a failure on standard error, and returns it.
std::string report(const std::exception& error);

/// Such as "qdelta 0.1.0".
std::string name_and_version();

}  // namespace qdelta::cli
