#include "casefile/header.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <tuple>

namespace qdelta::casefile {
namespace {

using Json = nlohmann::json;

constexpr std::array<std::string_view, 6> kStoredNames = {"F64",  "F32", "F16",
                                                          "BF16", "I64", "I32"};

std::string dump(const Json& value) {
  return value.dump(-1, ' ', true, Json::error_handler_t::replace);
}

/// A first pass that builds nothing, so that depth is refused before it costs memory. It also sees
/// repeated names, of which a parsed object would silently keep one.
class Screen : public Json::json_sax_t {
 public:
  bool start_object(std::size_t) override { return enter(); }
  bool start_array(std::size_t) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(std::string& name) override {
    if (names_.back().insert(name).second) return true;
    throw FileError("the header names " + excerpt(name) + " twice");
  }
  bool parse_error(std::size_t at, const std::string& token, const Json::exception&) override {
    throw FileError("the header is not valid JSON at byte " + std::to_string(at) + ", near " +
                    excerpt(token));
  }
  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(Json::number_integer_t) override { return true; }
  bool number_unsigned(Json::number_unsigned_t) override { return true; }
  bool number_float(Json::number_float_t, const std::string&) override { return true; }
  bool string(std::string&) override { return true; }
  bool binary(Json::binary_t&) override { return true; }

 private:
  bool enter() {
    if (std::ssize(names_) == kMaxHeaderDepth) {
      throw FileError("the header is nested too deeply: the limit on its depth is " +
                      std::to_string(kMaxHeaderDepth));
    }
    names_.emplace_back();
    return true;
  }
  bool leave() {
    names_.pop_back();
    return true;
  }

  std::vector<std::set<std::string>> names_;
};

std::string shown(const Json& value) {
  constexpr std::size_t kLongest = 80;
  const std::string text = value.is_null() ? "none" : dump(value);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

[[noreturn]] void refuse_entry(const std::string& name, const std::string& cause) {
  throw FileError("tensor " + excerpt(name) + ": " + cause);
}

std::vector<Index> counts(const std::string& name, const Json& entry, const char* field) {
  const Json list = entry.value(field, Json());
  const auto is_count = [](const Json& item) {
    return item.is_number_unsigned() &&
           item.get<std::uint64_t>() <= std::uint64_t{std::numeric_limits<Index>::max()};
  };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_count)) {
    refuse_entry(name, std::string("expected ") + field +
                           " to list whole numbers from 0 to 2^63 - 1, got " + shown(list));
  }
  return list.get<std::vector<Index>>();
}

/// The bytes that an entry's shape calls for. Unknown for a type that we only carry along.
std::optional<Index> bytes_needed(const Entry& entry) {
  Index room = 8;  // for the widest type
  bool empty = false;
  for (const Index size : entry.shape) {
    empty = empty || size == 0;
    if (__builtin_mul_overflow(room, std::max<Index>(size, 1), &room)) {
      refuse_entry(entry.name, "the size of shape " + shown(entry.shape) + " overflows");
    }
  }
  const std::optional<DType> type = dtype_named(entry.dtype);
  if (!type) return std::nullopt;
  return empty ? 0 : room / 8 * size_of(*type);
}

Entry parse_entry(const std::string& name, const Json& value) {
  if (!value.is_object() || !value.value("dtype", Json()).is_string()) {
    refuse_entry(name, "expected dtype, shape and data_offsets, got " + shown(value));
  }
  const std::vector<Index> offsets = counts(name, value, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    refuse_entry(name, "expected data_offsets [begin, end], got " + shown(offsets));
  }
  Entry entry{name, value["dtype"], counts(name, value, "shape"), offsets[0], offsets[1]};
  const Index length = entry.end - entry.begin;
  if (const Index needed = bytes_needed(entry).value_or(length); needed != length) {
    refuse_entry(name, "shape " + shown(entry.shape) + " of " + entry.dtype + " takes " +
                           std::to_string(needed) + " bytes, but data_offsets give " +
                           std::to_string(length));
  }
  return entry;
}

Metadata parse_metadata(const Json& object) {
  if (!object.is_object() && !object.is_null()) {
    throw FileError("__metadata__: expected an object of strings, got " + shown(object));
  }
  Metadata metadata;
  for (const auto& item : object.items()) {
    const Json& value = item.value();
    metadata[item.key()] = value.is_string() ? value.get<std::string>() : dump(value);
  }
  return metadata;
}

void require_laid_out(const std::vector<Entry>& sorted, Index data_bytes) {
  const Entry* previous = nullptr;
  for (const Entry& entry : sorted) {
    if (entry.end > data_bytes) {
      throw FileError("truncated: the data_offsets of tensor " + excerpt(entry.name) +
                      " end at byte " + std::to_string(entry.end) + ", and the data at byte " +
                      std::to_string(data_bytes));
    }
    if (entry.begin == entry.end) continue;
    if (previous != nullptr && entry.begin < previous->end) {
      refuse_entry(entry.name, "its data_offsets overlap those of " + excerpt(previous->name));
    }
    previous = &entry;
  }
}

}  // namespace

Header parse_header(std::string_view text, Index data_bytes) {
  Screen screen;
  Json::sax_parse(text, &screen);
  const Json root = Json::parse(text);
  if (!root.is_object()) throw FileError("the header is not a JSON object, but " + shown(root));
  Header header;
  for (const auto& item : root.items()) {
    if (item.key() == "__metadata__") {
      header.metadata = parse_metadata(item.value());
    } else {
      header.entries.push_back(parse_entry(item.key(), item.value()));
    }
  }
  std::sort(header.entries.begin(), header.entries.end(), [](const Entry& a, const Entry& b) {
    return std::tie(a.begin, a.name) < std::tie(b.begin, b.name);
  });
  require_laid_out(header.entries, data_bytes);
  return header;
}

std::string format_header(const Header& header) {
  Json root = {{"__metadata__", header.metadata}};
  for (const Entry& entry : header.entries) {
    root[entry.name] = {
        {"dtype", entry.dtype}, {"shape", entry.shape}, {"data_offsets", {entry.begin, entry.end}}};
  }
  std::string text = root.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  return text;
}

std::optional<DType> dtype_named(std::string_view name) {
  const auto* found = std::find(kStoredNames.begin(), kStoredNames.end(), name);
  if (found == kStoredNames.end()) return std::nullopt;
  return static_cast<DType>(found - kStoredNames.begin());
}

std::string stored_name(DType type) {
  return std::string(kStoredNames.at(static_cast<std::size_t>(type)));
}

std::string json_string(std::string_view text) { return dump(std::string(text)); }

std::string excerpt(std::string_view text) {
  constexpr std::size_t kLongest = 60;
  return json_string(text.substr(0, kLongest)) + (text.size() > kLongest ? "..." : "");
}

}  // namespace qdelta::casefile
