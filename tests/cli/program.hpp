// Runs the qdelta program as a user does.
#pragma once

#include <sys/wait.h>

#include <string>
#include <vector>

#include "support/scratch.hpp"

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
  std::string line = set_up + "; exec " + shell_word(QDELTA_PROGRAM);
  for (const std::string& word : words) line += " " + shell_word(word);
  line += " >" + shell_word(scratch / "out") + " 2>" + shell_word(scratch / "err");
  const int status = std::system(line.c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(scratch / "out"),
          read_file(scratch / "err")};
}

}  // namespace qdelta::test
