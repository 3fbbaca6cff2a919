#include "casefile/casefile.hpp"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "casefile/hints.hpp"
#include "casefile/options.hpp"
#include "casefile/output.hpp"

namespace qdelta::casefile {
namespace {

void for_each_held(CaseFile& file, const auto& visit) {
  detail::for_each_stored(file.problem, file.results, file.incoming, file.gradients, visit);
}

/// The first few names in an archive.
std::string names_in(const Archive& archive) {
  constexpr int kMost = 8;
  std::string list;
  int count = 0;
  const auto add = [&](const std::string& name) {
    if (count++ < kMost) list += (list.empty() ? "" : ", ") + excerpt(name);
  };
  for (const auto& item : archive.tensors) add(item.first);
  for (const auto& item : archive.opaque) add(item.first);
  return count > kMost ? list + " and " + std::to_string(count - kMost) + " more" : list;
}

bool holds_indices(const std::string& name) {
  bool indices = false;
  detail::tensor_table([&](const detail::Argument& argument, auto...) {
    if (argument.file != nullptr && name == argument.file) indices = argument.is(detail::kIndices);
  });
  return indices;
}

Tensor take_tensor(Archive& archive, const std::string& name) {
  const bool integers = holds_indices(name);
  const char* types = integers ? "I32 or I64" : "F64, F32, F16 or BF16";
  if (const auto found = archive.opaque.find(name); found != archive.opaque.end()) {
    const Opaque& opaque = found->second;
    if (!dtype_named(opaque.dtype)) throw Error(name, types, excerpt(opaque.dtype));
    throw Error(name, "1 to 4 axes", std::to_string(opaque.shape.size()));
  }
  auto node = archive.tensors.extract(name);
  if (!node) return {};
  const DType type = node.mapped().dtype();
  if (is_floating(type) == integers) throw Error(name, types, stored_name(type));
  return std::move(node.mapped());
}

void take_tensors(CaseFile& file) {
  Archive& archive = file.rest;
  for (const char* name : {"q", "k", "v"}) {
    if (archive.tensors.contains(name) || archive.opaque.contains(name)) continue;
    const std::string others = names_in(archive);
    throw FileError(name + std::string(": missing. A case needs q, k and v, and this file holds ") +
                    (others.empty() ? "no tensor" : others));
  }
  for_each_held(file,
                [&](const char* name, Tensor& tensor) { tensor = take_tensor(archive, name); });
  // A misspelt gate would otherwise change the rule in silence.
  if (const std::string others = names_in(archive); !others.empty()) {
    file.notes.push_back("tensors that are no part of a case are not used: " + others);
  }
}

/// A file may hold more gates than its rule has, as when a flag overrides the rule.
void settle_rule(CaseFile& file) {
  Case& c = file.problem;
  if (c.lambda && (c.x || (c.rule != Rule::automatic && c.rule != Rule::qdelta))) {
    file.notes.push_back("lambda is not used, because " +
                         (c.x ? "x is given" : "the rule is " + std::string(name_of(c.rule))));
    file.rest.tensors["lambda"] = std::exchange(c.lambda, {});
    file.gradients.lambda = {};
  }
  if (c.rule == Rule::deltanet && c.log_decay) {
    file.notes.emplace_back("g is applied, which makes the rule deltanet gdn");
    c.rule = Rule::gdn;
  }
}

/// A small file can call for huge results. Memory that the system promises but lacks ends in a
/// kill.
void require_room(const Shape& s) {
  const auto real = [](Index size) { return static_cast<double>(std::max<Index>(size, 1)); };
  const double states = real(s.sequences) * real(s.value_heads) * real(s.key_dim);
  const double rows = real(s.batch) * real(s.tokens) * real(s.output_heads());
  const double needed = (states + rows) * real(s.value_dim) * sizeof(double);
  const double memory = real(sysconf(_SC_PHYS_PAGES)) * real(sysconf(_SC_PAGESIZE));
  if (needed <= memory) return;
  throw FileError("too large: o " + to_string(s.output()) + " and final_state " +
                  to_string(state_shape(s)) + " would not fit in this machine's memory");
}

void validate(const CaseFile& file) {
  const Case& c = file.problem;
  try {
    detail::validate_inputs(c.inputs(), c.states());
  } catch (const Error& error) {
    throw FileError(in_file_names(error) + likely_cause(c));
  }
  require_room(c.shape());
  if (file.has_incoming()) {
    detail::validate_backward(c.inputs(), c.states(),
                              {file.incoming.out, file.incoming.final_state}, {});
  }
}

}  // namespace

CaseFile to_case(Archive archive, const Metadata& overrides) {
  CaseFile file{.rest = std::move(archive)};
  for (const auto& [key, value] : overrides) file.rest.metadata[key] = value;
  try {
    take_options(file);
    take_tensors(file);
    settle_rule(file);
    validate(file);
  } catch (const Error& error) {
    throw FileError(in_file_names(error));
  }
  add_doubts(file);
  return file;
}

Archive to_archive(CaseFile file) {
  put_options(file);
  for_each_held(file, [&](const char* name, Tensor& tensor) {
    if (tensor) file.rest.tensors[name] = std::move(tensor);
  });
  return std::move(file.rest);
}

CaseFile load(const std::filesystem::path& path, const Metadata& overrides) {
  Archive archive = read_archive(path);
  return naming_file(path, [&] { return to_case(std::move(archive), overrides); });
}

void save(const std::filesystem::path& path, CaseFile file) {
  write_archive(path, to_archive(std::move(file)));
}

std::string in_file_names(const Error& error) {
  return detail::message_in(&detail::Argument::file, error);
}

}  // namespace qdelta::casefile
