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

// The standard spelling of each value comes first.
constexpr Word<Rule> kRules[] = {
    {"linear", Rule::linear},  {"deltanet", Rule::deltanet}, {"gdn", Rule::gdn},
    {"qdelta", Rule::qdelta},  {"auto", Rule::automatic},    {"linearattention", Rule::linear},
    {"delta", Rule::deltanet}, {"gateddelta", Rule::gdn},    {"gateddeltanet", Rule::gdn}};
constexpr Word<bool> kTruths[] = {{"true", true}, {"false", false}, {"1", true},  {"0", false},
                                  {"yes", true},  {"no", false},    {"on", true}, {"off", false}};
constexpr Word<HeadMap> kHeadMaps[] = {{"interleaved", HeadMap::interleaved},
                                       {"tiled", HeadMap::tiled}};
constexpr Word<StateLayout> kLayouts[] = {{"kv", StateLayout::kv}, {"vk", StateLayout::vk}};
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
void take_word(Metadata& metadata, const char* key, const Word<Value> (&words)[kCount],
               const char* expected, Value& value) {
  const std::optional<std::string> text = take_text(metadata, key);
  if (!text) return;
  for (const Word<Value>& word : words) {
    if (folded(*text) != word.text) continue;
    value = word.value;
    return;
  }
  throw Error(key, expected, excerpt(*text));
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

template <class Value, std::size_t kCount>
const char* spelling(const Word<Value> (&words)[kCount], Value value) {
  const Word<Value>* word = words;
  while (word->value != value) ++word;
  return word->text;
}

/// The shortest text that reads back as the same number.
std::string spelling(double value) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, value).ptr};
}

void take_variant(CaseFile& file) {
  take_word(file.rest.metadata, "variant", kVariants, "transposed-gram or none",
            file.transposed_gram);
  const double chunk = take_number(file.rest.metadata, "variant_chunk").value_or(0);
  if (chunk < 0 || chunk > 0x1p31 || chunk != std::floor(chunk)) {
    throw Error("variant_chunk", "a number of tokens", spelling(chunk));
  }
  file.variant_chunk = file.transposed_gram ? static_cast<Index>(chunk) : 0;
}

void note_near_misses(CaseFile& file) {
  for (const auto& item : file.rest.metadata) {
    for (const char* key : {"rule", "scale", "l2norm", "head_map", "state_layout", "tolerance"}) {
      if (folded(item.first) != folded(key)) continue;
      file.notes.push_back("the metadata key " + excerpt(item.first) +
                           " is not used: the option is spelt " + key);
    }
  }
}

}  // namespace

void take_options(CaseFile& file) {
  Metadata& metadata = file.rest.metadata;
  Case& c = file.problem;
  take_word(metadata, "rule", kRules, "linear, deltanet, gdn or qdelta", c.rule);
  take_word(metadata, "l2norm", kTruths, "true or false", c.l2norm);
  take_word(metadata, "head_map", kHeadMaps, "interleaved or tiled", c.head_map);
  take_word(metadata, "state_layout", kLayouts, "kv or vk", c.state_layout);
  c.scale = take_number(metadata, "scale");
  file.tolerance = take_number(metadata, "tolerance");
  if (file.tolerance.value_or(0) < 0) {
    throw Error("tolerance", "0 or more", spelling(*file.tolerance));
  }
  take_variant(file);
  note_near_misses(file);
}

void put_options(CaseFile& file) {
  Metadata& metadata = file.rest.metadata;
  const Case& c = file.problem;
  if (c.rule != Rule::automatic) metadata["rule"] = spelling(kRules, c.rule);
  metadata["l2norm"] = spelling(kTruths, c.l2norm);
  metadata["head_map"] = spelling(kHeadMaps, c.head_map);
  metadata["state_layout"] = spelling(kLayouts, c.state_layout);
  if (c.scale) metadata["scale"] = spelling(*c.scale);
  if (file.tolerance) metadata["tolerance"] = spelling(*file.tolerance);
  if (file.transposed_gram) metadata["variant"] = "transposed-gram";
  if (file.variant_chunk > 0) metadata["variant_chunk"] = std::to_string(file.variant_chunk);
}

bool is_true_or_false(std::string_view text) {
  const auto matches = [&](const Word<bool>& word) { return folded(text) == word.text; };
  return std::any_of(std::begin(kTruths), std::end(kTruths), matches);
}

}  // namespace qdelta::casefile
