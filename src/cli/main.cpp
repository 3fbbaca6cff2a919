// The qdelta program: parses the arguments, and runs one command.
#include <CLI/CLI.hpp>
#include <charconv>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <iostream>
#include <map>

#include "casefile/options.hpp"
#include "casefile/output.hpp"
#include "cli/command.hpp"

namespace qdelta::cli {
namespace {

struct Listed {
  const char* summary;
  std::unique_ptr<Command> command;
};

std::map<std::string, Listed>& commands() {
  static std::map<std::string, Listed> all;
  return all;
}

/// Left to the parser, a value that is optional would swallow the file in `--l2norm CASE`.
void complete_l2norm(std::vector<std::string>& words) {
  for (std::size_t i = 0; i < words.size(); ++i) {
    const bool has_value = i + 1 < words.size() && casefile::is_true_or_false(words[i + 1]);
    if (words[i] == "--l2norm" && !has_value) words[i] += "=true";
  }
}

/// `--version` is another name for the command, and a word that is no command is refused by name.
std::vector<std::string> reversed_words(int argc, char** argv) {
  std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
  if (!words.empty() && words[0] == "--version") words[0] = "version";
  if (!words.empty() && words[0] == "help") words = {"--help"};
  if (words.empty() || !(words[0].starts_with('-') || commands().contains(words[0]))) {
    std::string names;
    for (const auto& item : commands()) names += (names.empty() ? "" : ", ") + item.first;
    throw Error("command", "one of " + names + " (see qdelta --help)",
                words.empty() ? "none" : casefile::excerpt(words[0]));
  }
  complete_l2norm(words);
  return {words.rbegin(), words.rend()};
}

int dispatch(int argc, char** argv) {
  CLI::App app("Linear attention, DeltaNet, Gated DeltaNet and Q-Delta on case files.", "qdelta");
  app.footer(
      "Exit codes: 0 for success, 1 for a disagreement, 2 for bad input, 3 where a check cannot "
      "tell.");
  app.require_subcommand(1);
  app.option_defaults()->take_last();
  for (const auto& [name, listed] : commands()) {
    Arguments arguments(*app.add_subcommand(name, listed.summary));
    listed.command->declare(arguments);
  }
  try {
    app.parse(reversed_words(argc, argv));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kSuccess : kBadInput;
  }
  const int code = commands().at(app.get_subcommands().front()->get_name()).command->run();
  // Only stdout's error flag remembers a flush that failed earlier.
  if (!std::cout.flush() || std::ferror(stdout) != 0)
    throw casefile::FileError("cannot write to standard output");
  return code;
}

}  // namespace

void Arguments::required(const char* name, std::string& value, const char* help) {
  app_.add_option(name, value, help)->required();
}

void Arguments::required(const char* name, std::vector<std::string>& values, const char* help) {
  app_.add_option(name, values, help)->required()->take_all();
}

void Arguments::option(const char* name, std::string& value, const char* help) {
  app_.add_option(name, value, help)->capture_default_str();
}

void Arguments::option(const char* name, Index& value, Index lowest, Index highest,
                       const char* help) {
  // The parser's own conversion reads 010 as eight, and an overflow as the largest number.
  const auto convert = [=, &value](const std::string& text) {
    const char* last = text.data() + text.size();
    const auto [end, error] = std::from_chars(text.data(), last, value);
    if (error == std::errc() && end == last && value >= lowest && value <= highest) return;
    throw Error(name,
                "a whole number from " + std::to_string(lowest) + " to " + std::to_string(highest),
                casefile::excerpt(text));
  };
  app_.add_option_function<std::string>(name, convert, help)
      ->type_name("N")
      ->default_str(std::to_string(value));
}

void Arguments::choice(const char* name, std::string& value,
                       const std::vector<std::string>& allowed, const char* help) {
  app_.add_option(name, value, help)
      ->transform(CLI::IsMember(allowed, CLI::ignore_case))
      ->capture_default_str();
}

void Arguments::flag(const char* name, bool& value, const char* help) {
  app_.add_flag(name, value, help);
}

void Arguments::case_options(casefile::Metadata& overrides) {
  const auto add = [&](const char* name, const char* key, const char* help) {
    const auto set = [&overrides, key](const std::string& text) { overrides[key] = text; };
    app_.add_option_function<std::string>(name, set, help)
        ->group("In place of the file's metadata");
  };
  add("--rule", "rule", "linear, deltanet, gdn or qdelta");
  add("--scale", "scale", "Multiplies the output");
  add("--l2norm", "l2norm", "true or false: normalise q and k first. Alone, it means true");
  add("--head-map,--head_map", "head_map", "interleaved or tiled");
  add("--state-layout,--state_layout", "state_layout", "kv or vk");
  add("--tolerance", "tolerance", "The relative error allowed");
  add("--variant", "variant",
      "none, or transposed-gram. That is NOT Q-Delta, but the K X^T form of its authors' kernel, "
      "to reproduce models trained with it");
}

void add_command(const char* name, const char* summary, std::unique_ptr<Command> command) {
  commands()[name] = {summary, std::move(command)};
}

casefile::CaseFile load_case(const std::string& path, const casefile::Metadata& overrides) {
  casefile::CaseFile file = casefile::load(path, overrides);
  for (const std::string& note : file.notes) {
    std::cerr << "qdelta: " << casefile::printable(path) << ": note: " << note << '\n';
  }
  return file;
}

void require_another_file(const char* flag, const std::string& output, const std::string& kept,
                          const char* what_is_kept) {
  namespace fs = std::filesystem;
  std::error_code missing;
  if (output.empty() || kept.empty() || fs::is_other(output, missing)) return;
  const auto plain = [](const fs::path& path) { return fs::absolute(path).lexically_normal(); };
  if (!fs::equivalent(output, kept, missing) && plain(output) != plain(kept)) return;
  throw Error(flag, std::string("another file, because ") + what_is_kept + " would be lost",
              casefile::printable(output));
}

std::string report(const std::exception& error) {
  const bool memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
                      dynamic_cast<const std::length_error*>(&error) != nullptr;
  std::string cause = memory ? "out of memory" : error.what();
  if (const auto* bad = dynamic_cast<const Error*>(&error)) cause = casefile::in_file_names(*bad);
  std::cerr << "qdelta: " << cause << '\n';
  return cause;
}

std::string name_and_version() {
  return "qdelta " + std::to_string(QDELTA_VERSION_MAJOR) + "." +
         std::to_string(QDELTA_VERSION_MINOR) + "." + std::to_string(QDELTA_VERSION_PATCH);
}

}  // namespace qdelta::cli

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // so that a limit on file size is an error like a full disk
  try {
    return qdelta::cli::dispatch(argc, argv);
  } catch (const std::exception& error) {
    qdelta::cli::report(error);
    return qdelta::cli::kBadInput;
  }
}
