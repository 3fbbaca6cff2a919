// How check and verify report: JSON, exit codes and progress.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "qdelta/check/report.hpp"

namespace qdelta::cli {

/// Keys, and their values as JSON text.
using JsonMembers = std::vector<std::pair<std::string, std::string>>;

/// null if it is not finite, as JSON has no infinity.
std::string json_number(double value);
std::string json_object(const JsonMembers& members);
JsonMembers json_members(const std::string& path, const Report& report);

int exit_code(Verdict verdict);

/// For `CheckOptions::progress`. It says nothing unless the work takes seconds.
std::function<void(Index, Index)> progress_on_stderr(const std::string& path);

}  // namespace qdelta::cli
