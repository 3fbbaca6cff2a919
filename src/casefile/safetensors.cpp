#include "casefile/safetensors.hpp"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <utility>

#include "casefile/output.hpp"

namespace qdelta::casefile {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr Index kLengthBytes = 8;

/// What a file that is not ours seems to be, from its first bytes. Empty if there is no telling.
std::string other_format(std::string_view start) {
  constexpr std::pair<std::string_view, const char*> kSignatures[] = {
      {"PK\x03\x04", "a zip archive, as NumPy's .npz and PyTorch's .pt files are"},
      {"PK\x05\x06", "an empty zip archive, such as a NumPy .npz file"},
      {"\x93NUMPY", "a NumPy .npy file"},
      {"\x80\x02", "a pickle, as older PyTorch .pt files are"},
      {"\x80\x03", "a pickle"},
      {"\x80\x04", "a pickle"},
      {"\x80\x05", "a pickle"},
      {"GGUF", "a GGUF file"},
      {"\x89HDF", "an HDF5 file"},
      {"\x1f\x8b", "compressed with gzip"},
      {"version ", "a Git LFS pointer"}};
  for (const auto& [signature, description] : kSignatures) {
    if (start.starts_with(signature)) return description;
  }
  return {};
}

void read_bytes(std::istream& in, void* to, Index count) {
  if (count > 0 && !in.read(static_cast<char*>(to), count)) {
    throw FileError("cannot read the file to its end");
  }
}

Index read_header_length(std::istream& in, Index file_bytes) {
  if (file_bytes < kLengthBytes) {
    throw FileError((file_bytes == 0 ? "the file is empty" : "truncated") +
                    std::string(": a safetensors file starts with 8 bytes of header length"));
  }
  char start[kLengthBytes];
  read_bytes(in, start, kLengthBytes);
  const auto length = std::bit_cast<std::uint64_t>(start);
  const Index left = file_bytes - kLengthBytes;
  if (std::cmp_less_equal(length, std::min(left, kMaxHeaderBytes))) return Index(length);

  // A length that is merely too large has zeros in its upper bytes, and is followed by JSON.
  const bool ours = in.peek() == '{' || length >> 24 == 0;
  if (const std::string other = other_format({start, sizeof start}); !ours && !other.empty()) {
    throw FileError("not a safetensors file: it seems to be " + other +
                    ". Save the tensors with safetensors.numpy.save_file or "
                    "safetensors.torch.save_file");
  }
  const std::string claim = "the header's length is given as " + std::to_string(length) + " bytes";
  if (std::cmp_less_equal(length, kMaxHeaderBytes)) {
    throw FileError("truncated: " + claim + ", and only " + std::to_string(left) + " follow");
  }
  throw FileError((ours ? "header too large: " : "not a safetensors file: ") + claim +
                  ", past the limit of " + std::to_string(kMaxHeaderBytes));
}

/// An entry that is about to be written, with its data.
struct Pending {
  Entry entry;
  const void* data;
  Index bytes;

  [[nodiscard]] Index alignment() const { return std::min<Index>(bytes & -bytes, 8); }
};

std::vector<Pending> pending_entries(const Archive& archive) {
  std::vector<Pending> all;
  for (const auto& [name, tensor] : archive.tensors) {
    if (!tensor) continue;
    const Dims& shape = tensor.shape();
    all.push_back({{name, stored_name(tensor.dtype()), {shape.begin(), shape.end()}},
                   tensor.view().data,
                   tensor.size() * size_of(tensor.dtype())});
  }
  for (const auto& [name, opaque] : archive.opaque) {
    all.push_back(
        {{name, opaque.dtype, opaque.shape}, opaque.bytes.data(), std::ssize(opaque.bytes)});
  }
  // The format allows no gaps, so only this order leaves every tensor aligned for its type.
  std::stable_sort(all.begin(), all.end(), [](const Pending& a, const Pending& b) {
    return (a.bytes == 0 ? 8 : a.alignment()) > (b.bytes == 0 ? 8 : b.alignment());
  });
  return all;
}

}  // namespace

Archive read_archive(std::istream& in) {
  const Index file_bytes = in.seekg(0, std::ios::end).tellg();
  if (!in.seekg(0)) throw FileError("expected a file, got a pipe or a terminal");
  const Index header_bytes = read_header_length(in, file_bytes);
  std::string text(static_cast<std::size_t>(header_bytes), '\0');
  read_bytes(in, text.data(), header_bytes);
  const Index data_start = kLengthBytes + header_bytes;
  Header header = parse_header(text, file_bytes - data_start);

  Archive archive{.metadata = std::move(header.metadata)};
  for (const Entry& entry : header.entries) {
    const Index bytes = entry.end - entry.begin;
    const std::optional<DType> type = dtype_named(entry.dtype);
    in.seekg(data_start + entry.begin);
    if (type && !entry.shape.empty() && entry.shape.size() <= kMaxRank) {
      Tensor& tensor = archive.tensors[entry.name] = Tensor(Dims(entry.shape), *type);
      read_bytes(in, tensor.view().data, bytes);
    } else {
      Opaque& opaque = archive.opaque[entry.name] = {entry.dtype, entry.shape};
      opaque.bytes.resize(static_cast<std::size_t>(bytes));
      read_bytes(in, opaque.bytes.data(), bytes);
    }
  }
  return archive;
}

Archive read_archive(const std::filesystem::path& path) {
  return naming_file(path, [&] {
    std::error_code ignored;
    if (is_directory(path, ignored)) throw FileError("expected a file, got a directory");
    if (is_fifo(path, ignored)) throw FileError("expected a file, got a pipe");
    std::ifstream in(path, std::ios::binary);
    if (!in) throw FileError(std::string("cannot open: ") + std::strerror(errno));
    return read_archive(in);
  });
}

void write_archive(std::ostream& out, const Archive& archive) {
  const std::vector<Pending> all = pending_entries(archive);
  Header header{archive.metadata};
  Index offset = 0;
  for (const Pending& pending : all) {
    Entry& entry = header.entries.emplace_back(pending.entry);
    entry.begin = offset;
    entry.end = offset += pending.bytes;
  }
  const std::string text = format_header(header);
  const std::uint64_t length = text.size();
  out.write(reinterpret_cast<const char*>(&length), kLengthBytes) << text;
  for (const Pending& pending : all) {
    if (pending.bytes > 0) out.write(static_cast<const char*>(pending.data), pending.bytes);
  }
}

void write_archive(const std::filesystem::path& path, const Archive& archive) {
  write_whole(path, [&](std::ostream& out) { write_archive(out, archive); });
}

}  // namespace qdelta::casefile
