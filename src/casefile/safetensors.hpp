// Named tensors in the safetensors format.
#pragma once

#include <filesystem>
#include <iosfwd>

#include "casefile/header.hpp"
#include "qdelta/core/tensor.hpp"

namespace qdelta::casefile {

/// A tensor whose type or number of axes `Tensor` cannot hold, kept so that it can be saved again.
struct Opaque {
  std::string dtype{};
  std::vector<Index> shape{};
  std::string bytes{};
};

/// All that a file holds.
struct Archive {
  std::map<std::string, Tensor> tensors{};
  std::map<std::string, Opaque> opaque{};
  Metadata metadata{};
};

/// Reads a seekable stream. It allocates no more for tensors than the stream is long.
Archive read_archive(std::istream& in);
Archive read_archive(const std::filesystem::path& path);

/// Leaves out absent tensors.
void write_archive(std::ostream& out, const Archive& archive);

/// Replaces the file only once the new one is whole.
void write_archive(const std::filesystem::path& path, const Archive& archive);

}  // namespace qdelta::casefile
