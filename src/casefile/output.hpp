// Files that are written whole or not at all.
#pragma once

#include <filesystem>
#include <functional>
#include <iosfwd>

#include "casefile/header.hpp"

namespace qdelta::casefile {

/// A path for a message: as it is, or as a JSON string if it holds control characters.
std::string printable(const std::filesystem::path& path);

/// Calls `work`, and puts the path before the message of any FileError from it.
template <class Work>
auto naming_file(const std::filesystem::path& path, const Work& work) {
  try {
    return work();
  } catch (const FileError& error) {
    throw FileError(printable(path) + ": " + error.what());
  }
}

/// Writes beside `path` and then renames, so that a failure or a signal leaves an existing file as
/// it was. It follows a symbolic link, and writes straight to a device or a pipe.
void write_whole(const std::filesystem::path& path,
                 const std::function<void(std::ostream&)>& write);

}  // namespace qdelta::casefile
