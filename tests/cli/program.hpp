// Runs the qdelta program as a user does.
#pragma once

#include <sys/wait.h>

#include <string>
#include <vector>

#include "casefile/casefile.hpp"
#include "support/scratch.hpp"
#include "support/test.hpp"

namespace qdelta::test {

struct Outcome {
  int code;  ///< -1 if a signal ended the program
  std::string out;
  std::string err;
};

inline std::string shell_word(const std::string& word) {
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return quoted + "'";
}

/// `set_up` is a line of shell that comes first, such as "ulimit -f 1".
inline Outcome run_program(const std::vector<std::string>& words, const std::string& set_up = ":") {
  const Scratch scratch;
  std::string line = "exec >" + shell_word(scratch / "out") + " 2>" + shell_word(scratch / "err") +
                     "; " + set_up + "; exec " + shell_word(QDELTA_PROGRAM);
  for (const std::string& word : words) line += " " + shell_word(word);
  const int status = std::system(line.c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(scratch / "out"),
          read_file(scratch / "err")};
}

/// A case on disk, for a command that saves something, and a place for that.
struct CommandFiles {
  std::string command;
  Scratch scratch{};
  std::string input = scratch / "my case.safetensors";
  std::string output = scratch / "it's done.safetensors";

  CommandFiles(const char* name, casefile::CaseFile file) : command(name) {
    casefile::save(input, std::move(file));
  }

  [[nodiscard]] Outcome run(std::vector<std::string> flags, const std::string& set_up = ":") const {
    flags.insert(flags.begin(), {command, input, "-o", output});
    return run_program(flags, set_up);
  }

  /// What a run that has to succeed leaves.
  [[nodiscard]] casefile::Archive saved(const std::vector<std::string>& flags) const {
    const Outcome outcome = run(flags);
    INFO(outcome.err);
    REQUIRE(outcome.code == 0);
    return casefile::read_archive(std::filesystem::path(output));
  }
};

}  // namespace qdelta::test
