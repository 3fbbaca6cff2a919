// Any bytes give a FileError, or a case that can be saved and read again.
#include "casefile/casefile.hpp"

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdlib>
#include <sstream>

namespace {

namespace cf = qdelta::casefile;

std::string with_length(const std::string& header, std::size_t data_bytes) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header +
         std::string(data_bytes, '\0');
}

/// A header in the right syntax, so that the fuzzer gets past the parser with no seed files.
std::string plausible_file(FuzzedDataProvider& data) {
  cf::Header header;
  qdelta::Index end = 0;
  for (const char* name : {"q", "k", "v", "g", "beta", "lambda", "x", "initial_state", "cu_seqlens",
                           "grad_o", "final_state", "other"}) {
    if (header.entries.size() >= 3 && !data.ConsumeBool()) continue;
    cf::Entry entry{name, data.PickValueInArray({"F32", "F64", "BF16", "I32", "U8"})};
    std::uint64_t bytes = size_of(cf::dtype_named(entry.dtype).value_or(qdelta::DType::f32));
    for (int rank = data.PickValueInArray({4, 3, 1, 0, 6}); rank > 0; --rank) {
      entry.shape.push_back(data.PickValueInArray<qdelta::Index>({1, 2, 0, 3, 1L << 20, 1L << 40}));
      bytes *= entry.shape.back();
    }
    entry.begin = end;
    entry.end = end += static_cast<qdelta::Index>(bytes % 8192);
    header.entries.push_back(entry);
  }
  while (data.ConsumeBool()) {
    const char* key = data.PickValueInArray({"rule", "scale", "l2norm", "head_map", "state_layout",
                                             "tolerance", "variant", "variant_chunk"});
    header.metadata[key] = data.ConsumeRandomLengthString(16);
  }
  return with_length(cf::format_header(header), end);
}

std::string file_from(FuzzedDataProvider& data) {
  switch (data.ConsumeIntegralInRange(0, 3)) {
    case 0: return data.ConsumeRemainingBytesAsString();
    case 1: return with_length(data.ConsumeRemainingBytesAsString(), 64);
    case 2: return plausible_file(data);
    default:
      std::string file = plausible_file(data);
      const auto at = data.ConsumeIntegralInRange<std::size_t>(0, std::min(file.size(), 600UL));
      const std::string patch = data.ConsumeRandomLengthString(16);
      return file.replace(at, patch.size(), patch);
  }
}

cf::CaseFile read_case(const std::string& bytes) {
  std::istringstream in(bytes);
  return cf::to_case(cf::read_archive(in));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  FuzzedDataProvider data(bytes, size);
  cf::CaseFile file;
  try {
    file = read_case(file_from(data));
  } catch (const cf::FileError&) {
    return 0;
  }
  std::ostringstream saved;
  cf::write_archive(saved, cf::to_archive(file));
  if (read_case(saved.str()).problem.shape() != file.problem.shape()) std::abort();
  return 0;
}
