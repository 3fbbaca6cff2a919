// Files for one test.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>

namespace qdelta::test {

/// A new folder, which is removed with all that it holds.
class Scratch {
 public:
  Scratch() {
    std::string name = std::filesystem::temp_directory_path() / "qdelta test XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot create " + name);
    folder_ = name;
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    remove_all(folder_, ignored);
  }

  std::string operator/(const std::string& name) const { return folder_ / name; }

  [[nodiscard]] long file_count() const {
    return std::distance(std::filesystem::directory_iterator(folder_), {});
  }

 private:
  std::filesystem::path folder_;
};

inline std::string read_file(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

inline void write_file(const std::string& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

/// The first 8 bytes of a safetensors file.
inline std::string length_field(std::uint64_t length) {
  return {reinterpret_cast<const char*>(&length), sizeof length};
}

inline std::string safetensors_bytes(const std::string& header, const std::string& data = {}) {
  return length_field(header.size()) + header + data;
}

}  // namespace qdelta::test
