// What a call reads, and the options that say how to compute.
#pragma once

#include <array>
#include <optional>

#include "qdelta/core/arguments.hpp"
#include "qdelta/core/view.hpp"

namespace qdelta {

/// Each rule is a choice of x in   S' = Diag(α) S,   z = β (v − S'ᵀx),   S = S' + k zᵀ.
enum class Rule : std::uint8_t {
  automatic,  ///< Q-Delta if λ is given; else GDN or DeltaNet if β is; else linear attention
  linear,     ///< x = 0. β and decay are optional
  deltanet,   ///< x = k. Needs β, and takes no decay
  gdn,        ///< x = k. Needs β and decay
  qdelta,     ///< x = k + λq. Needs β and λ; decay is optional
};

template <>
inline constexpr auto detail::kWords<Rule> =
    std::array{"auto", "linear", "deltanet", "gdn", "qdelta"};

constexpr const char* name_of(Rule rule) {
  return detail::kWords<Rule>[static_cast<std::size_t>(rule)];
}

/// How many α a head has for each token. The shape of the decay says which.
enum class Decay : std::uint8_t { none, per_head, per_key };

/// Which of `few` heads serves head h of `many`.
enum class HeadMap : std::uint8_t {
  interleaved,  ///< h / (many / few), as in FLA, transformers and ONNX
  tiled,        ///< h mod few, as in ggml
};

template <>
inline constexpr auto detail::kWords<HeadMap> = std::array{"interleaved", "tiled"};

/// The sizes of a call.
struct Shape {
  Index batch = 0;        ///< B
  Index tokens = 0;       ///< T
  Index query_heads = 0;  ///< Hq
  Index key_heads = 0;    ///< Hk
  Index value_heads = 0;  ///< Hv, with one state each
  Index key_dim = 0;      ///< K
  Index value_dim = 0;    ///< V
  Index sequences = 0;    ///< N: B, or the number of packed sequences

  [[nodiscard]] QDELTA_INLINE Index output_heads() const {
    return detail::max_of(query_heads, value_heads);
  }
  /// The shape of the output, [B, T, max(Hq, Hv), V].
  [[nodiscard]] Dims output() const { return {batch, tokens, output_heads(), value_dim}; }
  bool operator==(const Shape&) const = default;
};

/// Gates as a layer's projections give them. Each stands in for the field of `Inputs` it yields.
struct RawGates {
  View decay{};           ///< α itself, shaped like log_decay
  View a{};               ///< g = −exp(a_log) · softplus(a + dt_bias), shaped like log_decay
  View a_log{};           ///< [Hv] or [1, 1, Hv, 1]; needed with a, unless there is a lower_bound
  View dt_bias{};         ///< [Hv] or [Hv, K], optional
  View beta_logit{};      ///< β = beta_max · σ(beta_logit)
  View lambda_logit{};    ///< λ = σ(lambda_logit)
  double beta_max = 1.0;  ///< 2 for layers that allow negative eigenvalues

  /// Negative. Selects KDA's bounded gate, g = lower_bound · σ(exp(a_log) · (a + dt_bias)).
  std::optional<double> lower_bound{};
};

/// The tensors of a call, each in any floating type, and the conventions that they follow.
struct Inputs {
  View q{};          ///< [B, T, Hq, K]; Hq divides Hv, or is a multiple of it
  View k{};          ///< [B, T, Hk, K]; Hk divides Hv
  View v{};          ///< [B, T, Hv, V]
  View log_decay{};  ///< g = log α: [B, T, Hv], or [B, T, Hv, K] per key; −∞ ≤ g ≤ 0
  View beta{};       ///< [B, T, Hv] or [B, T, 1]
  View lambda{};     ///< [B, T, Hv] or [B, T, 1]
  View x{};          ///< [B, T, Hk or Hv, K]: replaces the rule's x, and is never normalised

  /// [N + 1], i32 or i64: the bounds of packed sequences, with B = 1. Tokens after the last bound
  /// are padding: they are not read, and their outputs and gradients are zero.
  View cu_seqlens{};
  RawGates raw{};

  Rule rule = Rule::automatic;
  std::optional<double> scale{};  ///< multiplies the output; K^-½ by default
  bool l2norm = false;            ///< divide q and k by sqrt(Σa² + 1e-6) first
  HeadMap head_map = HeadMap::interleaved;

  /// The sizes that q, k, v and cu_seqlens imply.
  [[nodiscard]] Shape shape() const {
    require_four_axes("q", q, "[B, T, Hq, K]");
    require_four_axes("k", k, "[B, T, Hk, K]");
    require_four_axes("v", v, "[B, T, Hv, V]");
    if (cu_seqlens && (cu_seqlens.rank() != 1 || cu_seqlens.shape[0] < 1)) {
      QDELTA_FAIL("cu_seqlens", "[N + 1]", to_string(cu_seqlens.shape));
    }
    return {.batch = q.shape[0],
            .tokens = q.shape[1],
            .query_heads = q.shape[2],
            .key_heads = k.shape[2],
            .value_heads = v.shape[2],
            .key_dim = q.shape[3],
            .value_dim = v.shape[3],
            .sequences = cu_seqlens ? cu_seqlens.shape[0] - 1 : q.shape[0]};
  }

  /// Tokens [begin, end) of every row of the batch. Not for packed sequences.
  [[nodiscard]] Inputs tokens(Index begin, Index end) const {
    if (cu_seqlens) QDELTA_FAIL("cu_seqlens", "none, to cut tokens", to_string(cu_seqlens.shape));
    struct {
      Inputs inputs;
    } part{*this};
    detail::for_each_tensor(
        [&](const detail::Argument& argument, View& tensor) {
          if (argument.is(detail::kPerToken)) tensor = tensor.slice(1, begin, end);
        },
        part);
    return part.inputs;
  }

 private:
  static void require_four_axes(const char* name, const View& tensor, const char* expected) {
    if (tensor.rank() != 4) QDELTA_FAIL(name, expected, tensor ? to_string(tensor.shape) : "none");
  }
};

enum class Method : std::uint8_t {
  automatic,  ///< the executor picks, for each sequence, by its length alone
  recurrent,  ///< token by token
  chunked,    ///< a chunk of tokens at a time, as matrix products
};

template <>
inline constexpr auto detail::kWords<Method> = std::array{"auto", "recurrent", "chunked"};

constexpr const char* name_of(Method method) {
  return detail::kWords<Method>[static_cast<std::size_t>(method)];
}

/// The type of the arithmetic, and of the state during a call.
enum class Precision : std::uint8_t {
  automatic,  ///< f64 if any tensor of the call is, else f32
  f32,
  f64,
  bf16,  ///< f32, but a CPU's matrix unit may round the operands of its products to bf16
};

template <>
inline constexpr auto detail::kWords<Precision> = std::array{"auto", "f32", "f64", "bf16"};

/// How to compute. For g ≤ 0, no option changes the result by more than rounding.
struct Options {
  Method method = Method::automatic;
  Index chunk = 0;  ///< tokens per chunk; 0 lets the executor pick
  Precision precision = Precision::automatic;

  /// A sequence's results are the same bits whatever else is in the batch, and wherever a prompt is
  /// cut at a multiple of the chunk. An automatic method then means `Method::chunked`.
  bool batch_invariant = false;
};

}  // namespace qdelta
