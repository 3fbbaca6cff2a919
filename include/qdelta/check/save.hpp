// Writes a recording as a case file, for `qdelta check`, PyTorch or NumPy to read.
#pragma once

#include <bit>
#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "qdelta/check/report.hpp"

namespace qdelta {
namespace detail {

using NamedTensors = std::vector<std::pair<const char*, const Tensor*>>;

/// Those that are present, the widest types first so that each starts aligned.
inline NamedTensors tensors_of(const Recording& r) {
  NamedTensors tensors;
  for (const Index size : {8, 4, 2}) {
    for_each_stored(r.inputs, r.results, r.incoming, r.gradients,
                    [&](const char* name, const Tensor& tensor) {
                      if (tensor && size_of(tensor.dtype()) == size)
                        tensors.emplace_back(name, &tensor);
                    });
  }
  return tensors;
}

inline Index bytes_of(const Tensor& tensor) { return tensor.size() * size_of(tensor.dtype()); }

/// An option as a file's metadata has it. Empty for one that is left to its default.
inline std::string option_text(bool value) { return value ? "true" : "false"; }
inline std::string option_text(std::optional<double> value) {
  return value ? printed("%.17g", *value) : "";
}
template <class Enum>
std::string option_text(Enum value) {
  const std::string word = kWords<Enum>[static_cast<std::size_t>(value)];
  return word == name_of(Rule::automatic) ? "" : word;
}

inline std::string safetensors_header(const Recording& r, const CheckOptions& options,
                                      const NamedTensors& tensors) {
  std::string text = R"({"__metadata__":{)";
  const auto add_option = [&](const char* key, const std::string& value) {
    if (value.empty()) return;
    text.append(text.back() == '{' ? "\"" : ",\"").append(key).append("\":\"" + value + "\"");
  };
  StoredCall call(r.inputs, r.results, r.incoming, r.gradients);
  for_each_option([&](const Argument& option,
                      const auto& value) { add_option(option.file, option_text(value)); },
                  call);
  if (options.tolerance) add_option("tolerance", printed("%.17g", *options.tolerance));
  if (options.transposed_gram) add_option("variant", "transposed-gram");
  if (options.transposed_gram && options.chunk > 0) {
    add_option("variant_chunk", std::to_string(options.chunk));
  }
  text += "}";
  constexpr const char* kTypes[] = {"F64", "F32", "F16", "BF16", "I64", "I32"};
  Index offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const Index begin = std::exchange(offset, offset + bytes_of(*tensor));
    text.append(",\"").append(name).append(R"(":{"dtype":")");
    text.append(kTypes[static_cast<int>(tensor->dtype())]).append(R"(","shape":)");
    text.append(to_string(tensor->shape())).append(R"(,"data_offsets":)");
    text.append(to_string(Dims{begin, offset})).append("}");
  }
  text += "}";
  return text.append((8 - text.size() % 8) % 8, ' ');
}

/// Returns the cause of a failure.
inline std::error_code write_case(const std::filesystem::path& path, const Recording& recording,
                                  const CheckOptions& options) {
  static_assert(std::endian::native == std::endian::little);
  const NamedTensors tensors = tensors_of(recording);
  const std::string header = safetensors_header(recording, options, tensors);
  const std::uint64_t header_size = header.size();
  std::ofstream file(path, std::ios::binary);
  const auto write = [&](const void* bytes, Index count) {
    file.write(static_cast<const char*>(bytes), count);
  };
  write(&header_size, 8);
  write(header.data(), std::ssize(header));
  for (const auto& named : tensors) write(named.second->view().data, bytes_of(*named.second));
  file.close();
  return {file ? 0 : (errno != 0 ? errno : EIO), std::generic_category()};
}

}  // namespace detail

/// Replaces the file only once the new one is whole. Throws std::runtime_error if it cannot.
inline void save(const std::filesystem::path& path, const Recording& recording,
                 const CheckOptions& options = {}) {
  namespace fs = std::filesystem;
  std::error_code failure;
  std::error_code ignored;
  if (fs::is_other(path, ignored)) {  // a rename would destroy a pipe or a device
    failure = detail::write_case(path, recording, options);
  } else {
    const fs::path target = fs::exists(path, ignored) ? fs::canonical(path) : path;
    // Tests that run side by side may save to one name.
    const fs::path draft =
        target.parent_path() / (".qdelta-" + std::to_string(std::random_device()()) + ".part");
    failure = detail::write_case(draft, recording, options);
    if (!failure) fs::rename(draft, target, failure);
    fs::remove(draft, ignored);
  }
  if (failure) throw std::runtime_error("cannot write " + path.string() + ": " + failure.message());
}

}  // namespace qdelta
