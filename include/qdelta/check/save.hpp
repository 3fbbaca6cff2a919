// Writes a recording as a case file, for `qdelta check`, PyTorch or NumPy to read.
#pragma once

#include <bit>
#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "qdelta/check/report.hpp"

namespace qdelta {
namespace detail {

using NamedTensors = std::vector<std::pair<const char*, const Tensor*>>;

/// Those that are present, under their names in a case file.
inline NamedTensors tensors_of(const Recording& r) {
  const Case& c = r.inputs;
  NamedTensors all{{"q", &c.q},
                   {"k", &c.k},
                   {"v", &c.v},
                   {"g", &c.log_decay},
                   {"beta", &c.beta},
                   {"lambda", &c.lambda},
                   {"x", &c.x},
                   {"initial_state", &c.initial_state},
                   {"cu_seqlens", &c.cu_seqlens},
                   {"o", &r.results.out},
                   {"final_state", &r.results.final_state},
                   {"grad_o", &r.incoming.out},
                   {"grad_final_state", &r.incoming.final_state}};
  for (const auto& [name, field] : kGradientFields) all.emplace_back(name, &(r.gradients.*field));
  NamedTensors widest_first;  // so that each starts aligned
  for (const Index size : {8, 4, 2}) {
    for (const auto& named : all) {
      if (*named.second && size_of(named.second->dtype()) == size) widest_first.push_back(named);
    }
  }
  return widest_first;
}

inline Index bytes_of(const Tensor& tensor) { return tensor.size() * size_of(tensor.dtype()); }

inline std::string safetensors_header(const Case& c, const CheckOptions& options,
                                      const NamedTensors& tensors) {
  std::string text =
      R"({"__metadata__":{"l2norm":")" + std::string(c.l2norm ? "true\"" : "false\"");
  const auto add_option = [&](const char* key, const std::string& value) {
    text.append(",\"").append(key).append("\":\"").append(value).append("\"");
  };
  if (c.rule != Rule::automatic) add_option("rule", name_of(c.rule));
  if (c.scale) add_option("scale", printed("%.17g", *c.scale));
  add_option("head_map", c.head_map == HeadMap::tiled ? "tiled" : "interleaved");
  add_option("state_layout", c.state_layout == StateLayout::vk ? "vk" : "kv");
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

}  // namespace detail

/// Replaces the file only once the new one is whole. Throws std::runtime_error if it cannot.
inline void save(const std::filesystem::path& path, const Recording& recording,
                 const CheckOptions& options = {}) {
  static_assert(std::endian::native == std::endian::little);
  const detail::NamedTensors tensors = detail::tensors_of(recording);
  const std::string header = detail::safetensors_header(recording.inputs, options, tensors);
  const std::uint64_t header_size = header.size();
  const std::filesystem::path draft = path.string() + ".partial";
  std::ofstream file(draft, std::ios::binary);
  const auto write = [&](const void* bytes, Index count) {
    file.write(static_cast<const char*>(bytes), count);
  };
  write(&header_size, 8);
  write(header.data(), std::ssize(header));
  for (const auto& named : tensors)
    write(named.second->view().data, detail::bytes_of(*named.second));
  file.close();
  std::error_code failure;
  if (file) std::filesystem::rename(draft, path, failure);
  if (file && !failure) return;
  const std::string cause = failure ? failure.message() : std::generic_category().message(errno);
  std::filesystem::remove(draft, failure);
  throw std::runtime_error("cannot write " + path.string() + ": " + cause);
}

}  // namespace qdelta
