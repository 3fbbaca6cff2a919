#include "casefile/options.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace qdelta::casefile {
namespace {

template <class Value>
struct Word {
  const char* text;
  Value value;
};

// Other libraries' names for the rules.
constexpr Word<Rule> kOtherRules[] = {{"linearattention", Rule::linear},
                                      {"delta", Rule::deltanet},
                                      {"gateddelta", Rule::gdn},
                                      {"gateddeltanet", Rule::gdn}};
constexpr Word<bool> kTruths[] = {{"true", true}, {"false", false}, {"1", true},  {"0", false},
                                  {"yes", true},  {"no", false},    {"on", true}, {"off", false}};
constexpr Word<bool> kVariants[] = {{"transposedgram", true}};

/// In lower case, without spaces, hyphens and underscores.
std::string folded(std::string_view text) {
  std::string plain;
  for (const char c : text) {
    if (std::string_view(" \t\r\n-_").find(c) != std::string_view::npos) continue;
    plain += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  }
  return plain;
}

/// Python's str(None), and JSON's null, leave an option at its default.
std::optional<std::string> take_text(Metadata& metadata, const std::string& key) {
  auto node = metadata.extract(key);
  if (!node) return std::nullopt;
  const std::string plain = folded(node.mapped());
  if (plain == "none" || plain == "null") return std::nullopt;
  return std::move(node.mapped());
}

template <class Value, std::size_t kCount>
bool find_word(std::string_view text, const Word<Value> (&words)[kCount], Value& value) {
  for (const Word<Value>& word : words) {
    if (folded(text) != word.text) continue;
    value = word.value;
    return true;
  }
  return false;
}

template <std::size_t kCount>
void take_truth(Metadata& metadata, const char* key, const Word<bool> (&words)[kCount],
                const char* expected, bool& value) {
  const std::optional<std::string> text = take_text(metadata, key);
  if (text && !find_word(*text, words, value)) throw Error(key, expected, excerpt(*text));
}

std::optional<double> take_number(Metadata& metadata, const char* key) {
  const std::optional<std::string> text = take_text(metadata, key);
  if (!text) return std::nullopt;
  const std::size_t first = std::min(text->find_first_not_of(" \t\r\n+"), text->size());
  const char* last = text->data() + std::max(first, text->find_last_not_of(" \t\r\n") + 1);
  double value = 0;
  const auto [end, error] = std::from_chars(text->data() + first, last, value);
  if (error != std::errc() || end != last || !std::isfinite(value)) {
    throw Error(key, "a finite number such as 0.125 or 1e-5", excerpt(*text));
  }
  return value;
}

/// The shortest text that reads back as the same number.
std::string spelling(double value) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, value).ptr};
}

void take_option(Metadata& metadata, const char* key, std::optional<double>& value) {
  value = take_number(metadata, key);
}

void take_option(Metadata& metadata, const char* key, bool& value) {
  take_truth(metadata, key, kTruths, "true or false", value);
}

template <class Enum>
void take_option(Metadata& metadata, const char* key, Enum& value) {
  const std::optional<std::string> text = take_text(metadata, key);
  if (!text) return;
  if constexpr (std::is_same_v<Enum, Rule>) {
    if (find_word(*text, kOtherRules, value)) return;
  }
  const auto& words = detail::kWords<Enum>;
  const auto found = std::find(words.begin(), words.end(), folded(*text));
  if (found != words.end()) {
    value = static_cast<Enum>(found - words.begin());
    return;
  }
  std::string expected;
  for (const std::string_view word : words) {
    if (word == "auto") continue;
    expected.append(expected.empty() ? "" : word == words.back() ? " or " : ", ").append(word);
  }
  throw Error(key, expected, excerpt(*text));
}

void put_option(Metadata& metadata, const char* key, const std::optional<double>& value) {
  if (value) metadata[key] = spelling(*value);
}

void put_option(Metadata& metadata, const char* key, bool value) {
  metadata[key] = value ? "true" : "false";
}

template <class Enum>
void put_option(Metadata& metadata, const char* key, Enum value) {
  const std::string_view word = detail::kWords<Enum>[static_cast<std::size_t>(value)];
  if (word != "auto") metadata[key] = word;
}

/// Calls `visit(key, field)` for the tolerance, and for each option of a call that a case holds.
void for_each_stored_option(CaseFile& file, const auto& visit) {
  struct {
    Case& inputs;
    struct {
      StateLayout& layout;
    } states;
  } call{file.problem, {file.problem.state_layout}};
  detail::for_each_option(
      [&](const detail::Argument& argument, auto& field) { visit(argument.file, field); }, call);
  visit("tolerance", file.tolerance);
}

void take_variant(CaseFile& file) {
  take_truth(file.rest.metadata, "variant", kVariants, "transposed-gram or none",
             file.transposed_gram);
  const double chunk = take_number(file.rest.metadata, "variant_chunk").value_or(0);
  if (chunk < 0 || chunk > 0x1p31 || chunk != std::floor(chunk)) {
    throw Error("variant_chunk", "a number of tokens", spelling(chunk));
  }
  file.variant_chunk = file.transposed_gram ? static_cast<Index>(chunk) : 0;
}

void note_near_misses(CaseFile& file) {
  for (const auto& item : file.rest.metadata) {
    for_each_stored_option(file, [&](const char* key, const auto&) {
      if (folded(item.first) != folded(key)) return;
      file.notes.push_back("the metadata key " + excerpt(item.first) +
                           " is not used: the option is spelt " + key);
    });
  }
}

}  // namespace

void take_options(CaseFile& file) {
  Metadata& metadata = file.rest.metadata;
  for_each_stored_option(file,
                         [&](const char* key, auto& field) { take_option(metadata, key, field); });
  if (file.tolerance.value_or(0) < 0) {
    throw Error("tolerance", "0 or more", spelling(*file.tolerance));
  }
  take_variant(file);
  note_near_misses(file);
}

void put_options(CaseFile& file) {
  Metadata& metadata = file.rest.metadata;
  for_each_stored_option(
      file, [&](const char* key, const auto& field) { put_option(metadata, key, field); });
  if (file.transposed_gram) metadata["variant"] = "transposed-gram";
  if (file.variant_chunk > 0) metadata["variant_chunk"] = std::to_string(file.variant_chunk);
}

bool is_true_or_false(std::string_view text) {
  bool value = false;
  return find_word(text, kTruths, value);
}

}  // namespace qdelta::casefile
