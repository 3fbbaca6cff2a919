// The cases that a kernel is driven through.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "qdelta/check/generate.hpp"
#include "qdelta/check/kernel.hpp"

namespace qdelta::detail::checker {

/// Each rule with each decay that it can have.
inline std::vector<std::pair<Rule, Decay>> forms_of(const Support& support) {
  std::vector<std::pair<Rule, Decay>> forms;
  for (const Rule rule : support.rules) {
    const std::size_t before = forms.size();
    if (rule == Rule::deltanet) forms.emplace_back(rule, Decay::none);
    for (const Decay decay : support.decays) {
      if (rule == Rule::deltanet || (rule == Rule::gdn && decay == Decay::none)) continue;
      forms.emplace_back(rule, decay);
    }
    if (rule == Rule::automatic) throw Error("supports.rules", "rules by name", "auto");
    if (forms.size() == before) {
      throw Error("supports.decays", std::string("one that ") + name_of(rule) + " takes", "none");
    }
  }
  return forms;
}

inline void require_valid(const KernelOptions& options) {
  const Support& s = options.supports;
  const std::pair<const char*, bool> lists[] = {
      {"supports.rules", s.rules.empty()},
      {"supports.dtypes", s.dtypes.empty()},
      {"supports.head_maps", s.head_maps.empty()},
      {"supports.state_layouts", s.state_layouts.empty()}};
  for (const auto& [name, empty] : lists) {
    if (empty) throw Error(name, "at least one", "none");
  }
  for (const DType type : s.dtypes) {
    if (!is_floating(type)) throw Error("supports.dtypes", "f64, f32, f16 or bf16", name_of(type));
  }
  for (const auto& [name, sizes] : {std::pair{"supports.key_dims", &s.key_dims},
                                    std::pair{"supports.value_dims", &s.value_dims}}) {
    for (const Index size : *sizes) {
      if (size < 1) throw Error(name, "sizes of 1 or more", std::to_string(size));
    }
  }
  if (options.cases < 1) throw Error("cases", "1 or more", std::to_string(options.cases));
}

/// Ordinary input comes first, so that a plain mistake is met on plain values. After that every
/// other case is of a hard kind. Lengths go round the edges of the usual chunks.
class Plan {
 public:
  explicit Plan(const KernelOptions& options)
      : support_(options.supports), forms_(forms_of(support_)), random_(options.seed) {}

  Case next() {
    constexpr std::array<Index, 13> kLengths{100, 1, 131, 64, 17, 63, 200, 2, 65, 33, 128, 7, 129};
    const std::size_t index = count_++;
    const auto [rule, decay] = forms_[index % forms_.size()];
    recipe_ = {.rule = rule,
               .decay = decay,
               .batch = random_.pick<Index>({1, 1, 2}),
               .tokens = kLengths[index % kLengths.size()],
               .initial_state = support_.initial_state && (index == 0 || random_.chance(0.7)),
               .l2norm = support_.l2norm && random_.chance(),
               .head_map = pick(support_.head_maps),
               .state_layout = pick(support_.state_layouts),
               .dtype = pick(support_.dtypes),
               .seed = random_.bits()};
    if (support_.hard_inputs && index >= kOrdinaryFirst && index % 2 == 0) choose_hard_kind();
    choose_sizes();
    Case c = generate(recipe_);
    if (support_.scale && random_.chance()) c.scale = random_.pick({1.0, 0.3});
    return c;
  }

  /// The last case, in words.
  [[nodiscard]] std::string describe(const Case& c) const {
    constexpr const char* kDecays[] = {"no decay", "decay per head", "decay per key"};
    std::string text = std::string(name_of(c.rule)) + ", " +
                       kDecays[static_cast<int>(recipe_.decay)] + ", " + name_of(recipe_.dtype) +
                       ", " + name_of(recipe_.kind) + " input, q " + to_string(c.q.shape()) +
                       ", v " + to_string(c.v.shape());
    return c.cu_seqlens ? text + ", packed" : text;
  }

  Random& random() { return random_; }

 private:
  static constexpr std::size_t kOrdinaryFirst = 6;

  template <class T>
  T pick(const std::vector<T>& choices) {
    return choices[static_cast<std::size_t>(random_.integer(0, std::ssize(choices) - 1))];
  }

  /// Hard values need many tokens to matter, and some need a decay.
  void choose_hard_kind() {
    do {
      recipe_.kind = kInputKinds[1 + hard_count_++ % (kInputKinds.size() - 1)];
    } while (recipe_.kind == InputKind::tiny_and_padded && !support_.l2norm);
    recipe_.tokens = random_.pick<Index>({70, 131, 150});
    const bool of_gates =
        recipe_.kind <= InputKind::tiny_decay || recipe_.kind == InputKind::long_keys;
    const bool any_decay =
        std::ranges::any_of(forms_, [](auto f) { return f.second != Decay::none; });
    while (of_gates && any_decay && recipe_.decay == Decay::none) {
      std::tie(recipe_.rule, recipe_.decay) = pick(forms_);
    }
    if (recipe_.kind == InputKind::long_keys) recipe_.l2norm = false;
  }

  void choose_sizes() {
    Recipe& r = recipe_;
    const std::vector<Index> usual{16, 8, 13, 24, 32};
    r.key_dim = pick(support_.key_dims.empty() ? usual : support_.key_dims);
    r.value_dim = pick(support_.value_dims.empty() ? usual : support_.value_dims);
    if (support_.packed && random_.chance(0.4)) {
      r.lengths = {random_.integer(0, 20), r.tokens, 0, random_.integer(1, 70)};
    }
    const bool own_x = support_.x && r.rule != Rule::linear && random_.chance(0.25);
    if (support_.grouped_values && random_.chance(0.4)) {
      r.value_heads = 4;
    } else if (support_.grouped_queries && (r.rule != Rule::qdelta || own_x) &&
               random_.chance(0.4)) {
      r.query_heads = 4;
    }
    if (own_x) r.x_heads = random_.pick({r.key_heads, r.value_heads});
  }

  const Support& support_;
  std::vector<std::pair<Rule, Decay>> forms_;
  Random random_;
  Recipe recipe_;
  std::size_t count_ = 0;
  std::size_t hard_count_ = 0;
};

}  // namespace qdelta::detail::checker
