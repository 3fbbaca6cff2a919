// The cases that a kernel is driven through.
#pragma once

#include <algorithm>
#include <limits>
#include <string>
#include <tuple>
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
                                    std::pair{"supports.value_dims", &s.value_dims},
                                    std::pair{"supports.lengths", &s.lengths}}) {
    for (const Index size : *sizes) {
      if (size < 1) throw Error(name, "sizes of 1 or more", std::to_string(size));
    }
  }
  if (options.cases < 1) throw Error("cases", "1 or more", std::to_string(options.cases));
}

template <class T>
bool contains(const std::vector<T>& all, T one) {
  return std::ranges::find(all, one) != all.end();
}

constexpr bool needs_decay(InputKind kind) {
  using enum InputKind;
  return (kind >= reset_gate && kind <= tiny_decay) || kind == long_keys || kind == fast_decay;
}

/// Whether a kernel may be given a sequence of this many tokens.
inline bool allows_length(const Support& s, Index length) {
  if (length == 0 && contains(s.skip, InputKind::empty_sequences)) return false;
  return s.lengths.empty() || contains(s.lengths, length);
}

inline bool allows(const Support& s, InputKind kind) {
  using enum InputKind;
  if (contains(s.skip, kind)) return false;
  if (kind == ordinary) return true;
  if (kind == empty_sequences) return s.packed && allows_length(s, 0);
  if (!s.hard_inputs) return false;
  if (needs_decay(kind)) {
    return std::ranges::any_of(forms_of(s), [](auto form) { return form.second != Decay::none; });
  }
  switch (kind) {
    case tiny_and_padded: return s.l2norm;
    case strided: return s.strided;
    case one_token_last: return s.packed && allows_length(s, 1);
    case trailing_tokens: return s.packed;
    default: return true;
  }
}

/// Ends the packed sequences one earlier. The last one's tokens stay, as unwritten memory might.
inline void orphan_last_sequence(Case& c) {
  const Index count = c.shape().sequences - 1;
  c.cu_seqlens = Tensor(c.cu_seqlens.view().slice(0, 0, count + 1));
  if (c.initial_state) c.initial_state = Tensor(c.initial_state.view().slice(0, 0, count));
  const auto end = c.cu_seqlens.view().get<Index>(count);
  for (Tensor* tensor : {&c.q, &c.k, &c.v, &c.x, &c.log_decay, &c.beta, &c.lambda}) {
    fill(tensor->view().slice(1, end, c.q.shape()[1]), std::numeric_limits<double>::quiet_NaN());
  }
}

/// Ordinary input comes first, so that a plain mistake is met on plain values. After that two
/// cases in three are of the other kinds. Lengths go round the edges of the usual chunks.
class Plan {
 public:
  explicit Plan(const KernelOptions& options)
      : support_(options.supports), forms_(forms_of(support_)), random_(options.seed) {
    for (std::size_t i = 1; i < kKindNames.size(); ++i) {
      const auto kind = static_cast<InputKind>(i);
      if (allows(support_, kind)) hard_kinds_.push_back(kind);
    }
    if (hard_kinds_.empty() && !allows(support_, InputKind::ordinary)) {
      throw Error("supports.skip", "that it leaves a kind of input to run", "all of them");
    }
  }

  Case next() {
    const std::size_t index = count_++;
    const auto [rule, decay] = forms_[index % forms_.size()];
    recipe_ = {.rule = rule,
               .decay = decay,
               .batch = random_.pick<Index>({1, 1, 2}),
               .initial_state = support_.initial_state && (index == 0 || random_.chance(0.7)),
               .l2norm = support_.l2norm && random_.chance(),
               .head_map = pick(support_.head_maps),
               .state_layout = pick(support_.state_layouts),
               .dtype = pick(support_.dtypes),
               .seed = random_.bits()};
    const bool hard = !allows(support_, InputKind::ordinary) ||
                      (!hard_kinds_.empty() && index >= kOrdinaryFirst && index % 3 != 2);
    if (hard) choose_hard_kind();
    choose_lengths();
    choose_sizes();
    Case c = generate(recipe_);
    if (support_.scale && random_.chance()) c.scale = random_.pick({1.0, 0.3});
    c.strided = kind() == InputKind::strided;
    if (kind() == InputKind::trailing_tokens) orphan_last_sequence(c);
    return c;
  }

  [[nodiscard]] InputKind kind() const { return recipe_.kind; }

  /// The last case, in words.
  [[nodiscard]] std::string describe(const Case& c) const {
    constexpr const char* kDecays[] = {"no decay", "decay per head", "decay per key"};
    std::string text = "case " + std::to_string(count_) + ": " + name_of(c.rule) + ", " +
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

  void choose_hard_kind() {
    // Each kind comes with an initial state and without, as a state can drown out an error.
    recipe_.initial_state = support_.initial_state && hard_count_ / hard_kinds_.size() % 2 == 0;
    recipe_.kind = hard_kinds_[hard_count_++ % hard_kinds_.size()];
    while (needs_decay(kind()) && recipe_.decay == Decay::none) {
      std::tie(recipe_.rule, recipe_.decay) = pick(forms_);
    }
    if (kind() == InputKind::long_keys) recipe_.l2norm = false;
    if (kind() == InputKind::large_state) recipe_.initial_state = support_.initial_state;
  }

  /// `usual`, unless the kernel takes only some lengths.
  Index length_for(Index usual) {
    return support_.lengths.empty() ? usual : pick(support_.lengths);
  }

  /// Hard values need many tokens to matter.
  void choose_lengths() {
    static const std::vector<Index> usual{100, 1,  131, 64,  17, 63,  200,
                                          2,   65, 33,  128, 7,  129, 300};
    const std::vector<Index>& lengths = support_.lengths.empty() ? usual : support_.lengths;
    Recipe& r = recipe_;
    r.tokens = kind() == InputKind::ordinary ? lengths[ordinary_count_++ % lengths.size()]
                                             : length_for(random_.pick<Index>({70, 131, 150}));
    if (!support_.packed || (kind() < InputKind::empty_sequences && !random_.chance(0.4))) return;
    r.lengths = {length_for(random_.integer(1, 20)), r.tokens, length_for(random_.integer(2, 70))};
    if (kind() == InputKind::one_token_last) r.lengths.back() = 1;
    if (kind() == InputKind::empty_sequences) r.lengths = {0, r.tokens, 0, r.lengths.back(), 0};
  }

  void choose_sizes() {
    Recipe& r = recipe_;
    const std::vector<Index> usual{16, 8, 13, 24, 32, 40};
    r.key_dim = pick(support_.key_dims.empty() ? usual : support_.key_dims);
    r.value_dim = pick(support_.value_dims.empty() ? usual : support_.value_dims);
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
  std::vector<InputKind> hard_kinds_;
  Random random_;
  Recipe recipe_;
  std::size_t count_ = 0;
  std::size_t ordinary_count_ = 0;
  std::size_t hard_count_ = 0;
};

}  // namespace qdelta::detail::checker
