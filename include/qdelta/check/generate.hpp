// Seeded inputs: ordinary ones, and the kinds that have broken other kernels.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "qdelta/check/case.hpp"
#include "qdelta/check/random.hpp"

namespace qdelta {

/// What is special about a generated case.
enum class InputKind : std::uint8_t {
  ordinary,         ///< unit q and k, β and λ in (0, 1), mild decay
  reset_gate,       ///< g = −∞ here and there
  huge_gate,        ///< g = −1e6 here and there, among mild ones
  strong_decay,     ///< g down to −80 throughout
  tiny_decay,       ///< g near −1e-6
  identical_keys,   ///< one key throughout, β near 1, no decay to speak of
  reflecting_keys,  ///< one key throughout, β = 1.99, λ = 0
  long_keys,        ///< repeated keys of norm 2.5, held stable by strong decay
  query_near_key,   ///< q ≈ k, so that kᵀx nears 1 + λ
  tiny_and_padded,  ///< with l2norm: some q and k are tiny, and some tokens all zero

  correlated_keys,  ///< keys with cosines near 0.9, and a decay rate for each head, as in training
  fast_decay,       ///< g from −5 to −2 throughout, so that a chunk's decay underflows f32
  large_state,      ///< a state with entries beyond the range of f16
  extreme_gates,    ///< what saturated raw gates give: g of 0 or −1e4, β and λ of 0 or 1

  // Kinds of shape, which `check` gives to a kernel. Their values are ordinary.
  strided,          ///< `Case::strided`
  empty_sequences,  ///< packed sequences, some of no tokens
  one_token_last,   ///< packed sequences, the last of one token
  trailing_tokens,  ///< tokens of NaN after the last packed sequence
};

/// The kinds of values whose results every floating type can hold.
inline constexpr std::array kInputKinds = {InputKind::ordinary,        InputKind::reset_gate,
                                           InputKind::huge_gate,       InputKind::strong_decay,
                                           InputKind::tiny_decay,      InputKind::identical_keys,
                                           InputKind::reflecting_keys, InputKind::long_keys,
                                           InputKind::query_near_key,  InputKind::tiny_and_padded};

namespace detail {

inline constexpr std::array kKindNames = {
    "ordinary",        "reset-gate",      "huge-gate",      "strong-decay",   "tiny-decay",
    "identical-keys",  "reflecting-keys", "long-keys",      "query-near-key", "tiny-and-padded",
    "correlated-keys", "fast-decay",      "large-state",    "extreme-gates",  "strided",
    "empty-sequences", "one-token-last",  "trailing-tokens"};

}  // namespace detail

constexpr const char* name_of(InputKind kind) {
  return detail::kKindNames[static_cast<std::size_t>(kind)];
}

/// Everything that decides a generated case.
struct Recipe {
  Rule rule = Rule::qdelta;
  Decay decay = Decay::per_head;  ///< DeltaNet ignores it, and GDN takes `none` as per head
  Index batch = 1;
  Index tokens = 64;
  std::vector<Index> lengths{};  ///< of packed sequences; these replace batch and tokens
  Index query_heads = 2;
  Index key_heads = 2;
  Index value_heads = 2;
  Index key_dim = 16;
  Index value_dim = 24;
  Index x_heads = 0;  ///< Hk or Hv for a caller's x, which replaces λ
  bool initial_state = true;
  bool l2norm = false;
  HeadMap head_map = HeadMap::interleaved;
  StateLayout state_layout = StateLayout::kv;
  DType dtype = DType::f32;  ///< of q, k, v and x. The rest is f32, or f64 if this is
  InputKind kind = InputKind::ordinary;
  std::uint64_t seed = 0;
};

namespace detail {

/// Calls `visit(row, index)` for each run along the last axis of an f64 tensor.
template <class Visit>
void for_each_row(Tensor& tensor, Visit visit) {
  if (tensor.size() == 0) return;
  const std::span<double> all = tensor.elements<double>();
  const auto width = static_cast<std::size_t>(tensor.shape()[tensor.shape().rank() - 1]);
  for (std::size_t at = 0; at < all.size(); at += width) {
    visit(all.subspan(at, width), static_cast<Index>(at / width));
  }
}

inline void set_row_norms(Tensor& tensor, double norm) {
  for_each_row(tensor, [&](std::span<double> row, Index) {
    double squares = 0;
    for (const double value : row) squares += value * value;
    for (double& value : row) value *= norm / std::sqrt(squares);
  });
}

/// Every token gets the vectors of the first.
inline void repeat_first_token(Tensor& tensor) {
  if (tensor.size() == 0) return;
  const Tensor original = tensor;
  View first = original;
  first.strides[1] = 0;
  copy(first, tensor);
}

/// The head of `source` that goes with each head of `tensor`, plus `noise` times what was there.
inline void move_near(Tensor& tensor, const Tensor& source, double noise, HeadMap head_map) {
  const Index heads = tensor.shape()[2];
  const Index source_heads = source.shape()[2];
  for_each_row(tensor, [&](std::span<double> row, Index at) {
    const Index head = at % heads;
    const Index twin =
        head_map == HeadMap::tiled ? head % source_heads : head * source_heads / heads;
    const double* twin_row =
        source.elements<double>().data() + (at / heads * source_heads + twin) * source.shape()[3];
    for (double& value : row) value = *twin_row++ + noise * value;
  });
}

inline double draw_log_decay(InputKind kind, Random& random) {
  const double mild = -0.2 * random.uniform() * random.uniform();
  switch (kind) {
    case InputKind::reset_gate:
      return random.chance(0.06) ? -std::numeric_limits<double>::infinity() : mild;
    case InputKind::huge_gate: return random.chance(0.06) ? -1e6 : mild;
    case InputKind::strong_decay: return random.uniform(-80, 0);
    case InputKind::long_keys: return random.uniform(-4, -2);
    case InputKind::fast_decay: return random.uniform(-5, -2);
    case InputKind::extreme_gates: return random.pick({mild, mild, 0.0, 0.0, -1e-30, -100.0, -1e4});
    case InputKind::tiny_decay:
    case InputKind::identical_keys:
    case InputKind::reflecting_keys: return random.uniform(-2e-6, 0);
    default: return mild;
  }
}

inline void shrink_and_pad(Case& c, Random& random) {
  for (Tensor* tensor : {&c.q, &c.k}) {
    for_each_row(*tensor, [&](std::span<double> row, Index) {
      const double factor = random.pick({1.0, 1.0, 30.0, 1e-3, 1e-12});
      for (double& value : row) value *= factor;
    });
  }
  for (Index t = 0; t < c.k.shape()[1]; ++t) {
    if (!random.chance(0.15)) continue;
    for (Tensor* tensor : {&c.q, &c.k, &c.v}) fill(tensor->view().slice(1, t, t + 1), 0.0);
  }
}

/// Each key is that of its head's first token, plus a third as much of its own.
inline void correlate(Tensor& keys) {
  Tensor first = keys;
  repeat_first_token(first);
  move_near(keys, first, 0.3, HeadMap::interleaved);
}

/// As trained heads have them: the first keeps nearly all, the others decay at rates up to 4.
inline void set_rates_by_head(Tensor& log_decay, Random& random) {
  const MutableView all = log_decay;
  for (Index head = 0; head < all.shape[2]; ++head) {
    const double rate = head == 0 ? 1e-3 : std::exp(random.uniform(-5, 1.4));
    const Dims shape = all.slice(2, head, head + 1).shape;
    copy(random.uniform(shape, -2 * rate, 0), all.slice(2, head, head + 1));
  }
}

/// Few entries are large, so that outputs still fit f16. Without an initial state, v makes them.
inline void enlarge_state(Case& c, DType type, Random& random) {
  if (!c.initial_state) {
    for (double& value : c.v.elements<double>()) value *= type == DType::f16 ? 1e3 : 1e6;
    return;
  }
  for (double& value : c.initial_state.elements<double>()) {
    value = random.chance(0.01) ? std::copysign(1e5, value) : 1e3 * value;
  }
}

inline void draw_vectors(Case& c, const Recipe& r, Index batch, Index tokens, Random& random) {
  c.q = random.normal({batch, tokens, r.query_heads, r.key_dim});
  c.k = random.normal({batch, tokens, r.key_heads, r.key_dim});
  c.v = random.normal({batch, tokens, r.value_heads, r.value_dim});
  const bool repeated = r.kind == InputKind::identical_keys ||
                        r.kind == InputKind::reflecting_keys || r.kind == InputKind::long_keys;
  if (repeated) repeat_first_token(c.k);
  if (r.kind == InputKind::correlated_keys) correlate(c.k);
  if (r.kind == InputKind::query_near_key) move_near(c.q, c.k, 0.05, r.head_map);
  set_row_norms(c.q, 1);
  set_row_norms(c.k, 1);
  if (r.x_heads > 0) {
    c.x = random.normal({batch, tokens, r.x_heads, r.key_dim});
    set_row_norms(c.x, 1);
    move_near(c.x, c.k, r.kind == InputKind::reflecting_keys ? 0.0 : 0.3, r.head_map);
  }
  if (c.l2norm) {
    set_row_norms(c.q, 0.7);
    set_row_norms(c.k, 3);
  } else if (r.kind == InputKind::long_keys && c.log_decay) {
    set_row_norms(c.k, 2.5);
  }
  if (r.kind == InputKind::tiny_and_padded) shrink_and_pad(c, random);
}

inline void draw_gates(Case& c, const Recipe& r, const Dims& per_head, Random& random) {
  if (r.rule == Rule::gdn || (r.rule != Rule::deltanet && r.decay != Decay::none)) {
    c.log_decay =
        Tensor(r.decay == Decay::per_key ? per_head.with(3, r.key_dim) : per_head, DType::f64);
    for (double& g : c.log_decay.elements<double>()) g = draw_log_decay(r.kind, random);
    if (r.kind == InputKind::correlated_keys) set_rates_by_head(c.log_decay, random);
  }
  if (r.rule == Rule::linear && r.x_heads == 0) return;
  c.beta = random.uniform(per_head, r.kind == InputKind::identical_keys ? 0.9 : 0.05, 1.0);
  if (r.rule == Rule::qdelta && r.x_heads == 0) c.lambda = random.uniform(per_head, 0.0, 0.9);
  if (r.kind == InputKind::reflecting_keys) {
    fill(c.beta, 1.99);
    fill(c.lambda, 0.0);
  }
  for (Tensor* gate : {&c.beta, &c.lambda}) {
    if (r.kind != InputKind::extreme_gates || !*gate) continue;
    for (double& value : gate->elements<double>()) value = random.pick({value, value, 0.0, 1.0});
    // Whole chunks of one head write nothing.
    const Index tokens = per_head[1];
    fill(gate->view().slice(1, min_of(64, tokens), min_of(128, tokens)).slice(2, 0, 1), 0.0);
  }
}

}  // namespace detail

inline Case generate(const Recipe& recipe) {
  Random random(recipe.seed);
  Case c{.rule = recipe.rule == Rule::automatic ? Rule::qdelta : recipe.rule,
         .l2norm = recipe.l2norm || recipe.kind == InputKind::tiny_and_padded,
         .head_map = recipe.head_map,
         .state_layout = recipe.state_layout};
  Recipe r = recipe;
  r.rule = c.rule;
  if (!r.lengths.empty()) {
    std::vector<Index> bounds{0};
    for (const Index length : r.lengths) bounds.push_back(bounds.back() + length);
    c.cu_seqlens = Tensor(view(bounds), DType::i32);
    r.batch = 1;
    r.tokens = bounds.back();
  }
  detail::draw_gates(c, r, {r.batch, r.tokens, r.value_heads}, random);
  detail::draw_vectors(c, r, r.batch, r.tokens, random);
  if (r.initial_state) c.initial_state = random.normal(state_shape(c.shape(), r.state_layout));
  if (r.kind == InputKind::large_state) detail::enlarge_state(c, r.dtype, random);

  for (Tensor* tensor : {&c.q, &c.k, &c.v, &c.x}) *tensor = Tensor(*tensor, r.dtype);
  for (Tensor* tensor : {&c.log_decay, &c.beta, &c.lambda, &c.initial_state}) {
    if (r.dtype != DType::f64) *tensor = Tensor(*tensor, DType::f32);
  }
  return c;
}

}  // namespace qdelta
