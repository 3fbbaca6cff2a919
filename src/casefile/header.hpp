// The JSON header of a safetensors file: what is stored where.
#pragma once

#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "qdelta/core/numbers.hpp"

namespace qdelta::casefile {

/// A file cannot be read or written, or holds no valid case. The message gives the cause.
class FileError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline constexpr Index kMaxHeaderBytes = Index{4} << 20;
inline constexpr int kMaxHeaderDepth = 8;

using Metadata = std::map<std::string, std::string>;

struct Entry {
  std::string name{};
  std::string dtype{};  ///< as the format spells it: F32, BF16, BOOL
  std::vector<Index> shape{};
  Index begin = 0;  ///< bytes after the header
  Index end = 0;
};

struct Header {
  Metadata metadata{};
  std::vector<Entry> entries{};  ///< in the order of their data
};

/// Every entry lies within `data_bytes`, apart from the others, and is as long as its shape says.
Header parse_header(std::string_view text, Index data_bytes);

/// Padded so that the data start on a multiple of 8.
std::string format_header(const Header& header);

std::optional<DType> dtype_named(std::string_view name);
std::string stored_name(DType type);

/// Any bytes as a JSON string in ASCII, quotes included. Safe to print.
std::string json_string(std::string_view text);

/// The same, cut short for use in a message.
std::string excerpt(std::string_view text);

}  // namespace qdelta::casefile
