// A case as one safetensors file: inputs, options, and any results and gradients.
#pragma once

#include "casefile/safetensors.hpp"
#include "qdelta/check/case.hpp"

namespace qdelta::casefile {

/// Any tensor but q, k and v may be absent.
struct CaseFile {
  Case problem{};
  Results results{};      ///< o and final_state. Their shapes are not checked
  Results incoming{};     ///< grad_o and grad_final_state
  Gradients gradients{};  ///< grad_q, grad_k and so on. Their shapes are not checked
  std::optional<double> tolerance{};
  bool transposed_gram = false;  ///< the results are those of `TransposedGram`, on purpose
  Index variant_chunk = 0;       ///< the chunk size of that variant; 0 for its default

  Archive rest{};                    ///< other tensors and metadata, which are saved again
  std::vector<std::string> notes{};  ///< what the user should hear about how the file was read

  [[nodiscard]] bool has_incoming() const { return incoming.out || incoming.final_state; }
};

/// Reads the tensors and options, and validates them as `forward` and `backward` would.
/// `overrides` take the place of the metadata's entries. Throws FileError, in the file's names.
CaseFile to_case(Archive archive, const Metadata& overrides = {});
Archive to_archive(CaseFile file);

CaseFile load(const std::filesystem::path& path, const Metadata& overrides = {});
void save(const std::filesystem::path& path, CaseFile file);

/// The message of an error, with the names that a file uses: g for log_decay, and so on.
std::string in_file_names(const Error& error);

}  // namespace qdelta::casefile
