// The table of a call's tensors and options. Validation, the C library, the Python bindings, case
// files and the copies to a GPU all walk it, and none of them lists the arguments again.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>

#include "qdelta/core/error.hpp"

namespace qdelta::detail {

enum Trait : unsigned {
  kWritten = 1U << 0,         ///< a result
  kIndices = 1U << 1,         ///< i32 or i64; every other tensor has a floating type
  kPerToken = 1U << 2,        ///< its first axes are [B, T]
  kDifferentiable = 1U << 3,  ///< the rows of the `wanted` gradients follow these, in order
  kRawGate = 1U << 4,         ///< a field of `RawGates`
  kServing = 1U << 5,         ///< addresses a pool of states; `backward` does not take it
  kGradient = 1U << 6,        ///< an argument of `backward` alone
};

/// What an argument is called in each front end. A null name means that it has none there.
struct Argument {
  const char* name;    ///< in C++ and C
  const char* python;  ///< the keyword
  const char* file;    ///< in a case file. Stored files hold these names, so none may change
  unsigned traits = 0;

  /// Whether it has all of these traits.
  [[nodiscard]] constexpr bool is(unsigned all) const { return (traits & all) == all; }
};

// A row finds its field by the path of members that leads to it, in any struct that has that path:
// in the C++ arguments, and likewise in the structs of qdelta.h or in a case that owns its tensors.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define QDELTA_FIELD(path) [](auto& owner) -> decltype((owner.path)) { return owner.path; }
// NOLINTEND(bugprone-macro-parentheses)
#define QDELTA_TENSOR(in_call, in_problem, ...) \
  row(Argument{__VA_ARGS__}, QDELTA_FIELD(in_call), QDELTA_FIELD(in_problem))
#define QDELTA_OPTION(in_call, ...) row(Argument{__VA_ARGS__}, QDELTA_FIELD(in_call))

/// Calls `row(argument, its field in a call, its field in a Problem or BackwardProblem)`.
template <class Row>
constexpr void tensor_table(const Row& row) {
  constexpr unsigned kToken = kPerToken | kDifferentiable;
  constexpr unsigned kRawToken = kPerToken | kRawGate;
  constexpr unsigned kSlots = kIndices | kServing;
  constexpr unsigned kWanted = kGradient | kWritten;
  constexpr const char* kNone = nullptr;
  // clang-format off
  //            in a call                in a problem          C++ and C             Python                case file             traits
  QDELTA_TENSOR(inputs.q,                q,                    "q",                  "q",                  "q",                  kToken);
  QDELTA_TENSOR(inputs.k,                k,                    "k",                  "k",                  "k",                  kToken);
  QDELTA_TENSOR(inputs.v,                v,                    "v",                  "v",                  "v",                  kToken);
  QDELTA_TENSOR(inputs.log_decay,        log_decay.values,     "log_decay",          "g",                  "g",                  kToken);
  QDELTA_TENSOR(inputs.beta,             beta.values,          "beta",               "beta",               "beta",               kToken);
  QDELTA_TENSOR(inputs.lambda,           lambda.values,        "lambda",             "lam",                "lambda",             kToken);
  QDELTA_TENSOR(inputs.x,                x,                    "x",                  "x",                  "x",                  kToken);
  QDELTA_TENSOR(states.initial,          initial,              "initial_state",      "initial_state",      "initial_state",      kDifferentiable);
  QDELTA_TENSOR(inputs.cu_seqlens,       cu_seqlens,           "cu_seqlens",         "cu_seqlens",         "cu_seqlens",         kIndices);

  QDELTA_TENSOR(inputs.raw.decay,        log_decay.values,     "raw.decay",          "alpha",              kNone,                kRawToken);
  QDELTA_TENSOR(inputs.raw.a,            log_decay.values,     "raw.a",              "a",                  kNone,                kRawToken);
  QDELTA_TENSOR(inputs.raw.a_log,        log_decay.a_log,      "raw.a_log",          "a_log",              kNone,                kRawGate);
  QDELTA_TENSOR(inputs.raw.dt_bias,      log_decay.dt_bias,    "raw.dt_bias",        "dt_bias",            kNone,                kRawGate);
  QDELTA_TENSOR(inputs.raw.beta_logit,   beta.values,          "raw.beta_logit",     "beta_logit",         kNone,                kRawToken);
  QDELTA_TENSOR(inputs.raw.lambda_logit, lambda.values,        "raw.lambda_logit",   "lam_logit",          kNone,                kRawToken);

  QDELTA_TENSOR(states.slots,            slots,                "slots",              "slots",              kNone,                kSlots);
  QDELTA_TENSOR(states.initial_slots,    initial_slots,        "initial_slots",      "initial_slots",      kNone,                kSlots);
  QDELTA_TENSOR(states.snapshot_slots,   snapshot_slots,       "snapshot_slots",     "snapshot_slots",     kNone,                kSlots);
  QDELTA_TENSOR(states.commit,           commit,               "commit",             "commit",             kNone,                kSlots);

  QDELTA_TENSOR(out,                     out,                  "out",                "out",                "o",                  kWritten | kPerToken);
  QDELTA_TENSOR(states.snapshots,        snapshots,            "snapshots",          "snapshots",          kNone,                kWritten | kServing);
  QDELTA_TENSOR(states.final,            final,                "final_state",        "final_state",        "final_state",        kWritten);

  QDELTA_TENSOR(given.out,               given.out,            "grad_out",           "grad_out",           "grad_o",             kGradient | kPerToken);
  QDELTA_TENSOR(given.final_state,       given.final_state,    "grad_final_state",   "grad_final_state",   "grad_final_state",   kGradient);
  QDELTA_TENSOR(wanted.q,                wanted.q,             "grad_q",             "grad_q",             "grad_q",             kWanted | kPerToken);
  QDELTA_TENSOR(wanted.k,                wanted.k,             "grad_k",             "grad_k",             "grad_k",             kWanted | kPerToken);
  QDELTA_TENSOR(wanted.v,                wanted.v,             "grad_v",             "grad_v",             "grad_v",             kWanted | kPerToken);
  QDELTA_TENSOR(wanted.log_decay,        wanted.log_decay,     "grad_log_decay",     "grad_g",             "grad_g",             kWanted | kPerToken);
  QDELTA_TENSOR(wanted.beta,             wanted.beta,          "grad_beta",          "grad_beta",          "grad_beta",          kWanted | kPerToken);
  QDELTA_TENSOR(wanted.lambda,           wanted.lambda,        "grad_lambda",        "grad_lam",           "grad_lambda",        kWanted | kPerToken);
  QDELTA_TENSOR(wanted.x,                wanted.x,             "grad_x",             "grad_x",             "grad_x",             kWanted | kPerToken);
  QDELTA_TENSOR(wanted.initial_state,    wanted.initial_state, "grad_initial_state", "grad_initial_state", "grad_initial_state", kWanted);
  // clang-format on
}

/// Calls `row(argument, its field in a call)`. A field is a bool, an Index, a double, an optional
/// Index or double, or an enumeration that has `kWords`.
template <class Row>
constexpr void option_table(const Row& row) {
  constexpr const char* kNone = nullptr;
  // clang-format off
  //            in a call               C++ and C          Python            case file       traits
  QDELTA_OPTION(inputs.rule,            "rule",            "rule",           "rule");
  QDELTA_OPTION(inputs.scale,           "scale",           "scale",          "scale");
  QDELTA_OPTION(inputs.l2norm,          "l2norm",          "l2norm",         "l2norm");
  QDELTA_OPTION(inputs.head_map,        "head_map",        "head_map",       "head_map");
  QDELTA_OPTION(states.layout,          "layout",          "state_layout",   "state_layout");
  QDELTA_OPTION(inputs.raw.beta_max,    "raw.beta_max",    "beta_max",       kNone,          kRawGate);
  QDELTA_OPTION(inputs.raw.lower_bound, "raw.lower_bound", "lower_bound",    kNone,          kRawGate);
  QDELTA_OPTION(states.snapshot_every,  "snapshot_every",  "snapshot_every", kNone,          kServing);
  QDELTA_OPTION(states.padding_slot,    "padding_slot",    "padding_slot",   kNone,          kServing);
  QDELTA_OPTION(options.method,         "method",          "method",         kNone);
  QDELTA_OPTION(options.chunk,          "chunk",           "chunk",          kNone);
  QDELTA_OPTION(options.precision,      "precision",       "precision",      kNone);
  QDELTA_OPTION(options.batch_invariant, "batch_invariant", "batch_invariant", kNone);
  // clang-format on
}

#undef QDELTA_OPTION
#undef QDELTA_TENSOR
#undef QDELTA_FIELD

inline constexpr int kTensorCount = [] {
  int count = 0;
  tensor_table([&](const auto&...) { ++count; });
  return count;
}();

/// Calls `visit(argument, its field in each of the calls)` for each tensor that they all have.
/// A call is any struct with some of the members inputs, states, options, out, given and wanted.
template <class Visit, class... Calls>
constexpr void for_each_tensor(const Visit& visit, Calls&... calls) {
  tensor_table([&]<class Field>(const Argument& argument, Field field, auto) {
    if constexpr ((std::is_invocable_v<Field, Calls&> && ...)) visit(argument, field(calls)...);
  });
}

/// The same for options.
template <class Visit, class... Calls>
constexpr void for_each_option(const Visit& visit, Calls&... calls) {
  option_table([&]<class Field>(const Argument& argument, Field field) {
    if constexpr ((std::is_invocable_v<Field, Calls&> && ...)) visit(argument, field(calls)...);
  });
}

/// A column of names: `&Argument::python` or `&Argument::file`.
using FrontEnd = const char* Argument::*;

/// What a front end calls the argument with this C++ name. Any other name stays as it is.
constexpr std::string_view name_in(FrontEnd front_end, std::string_view name) {
  const char* found = nullptr;
  const auto match = [&](const Argument& argument, auto...) {
    if (name == argument.name) found = argument.*front_end;
  };
  tensor_table(match);
  option_table(match);
  return found != nullptr ? found : name;
}

/// An error's message, with the arguments under their names in a front end.
inline std::string message_in(FrontEnd front_end, const Error& error) {
  return error.message([&](std::string_view name) { return name_in(front_end, name); });
}

/// The words for the values of an option, in the order of its enumerators.
template <class Enum>
inline constexpr auto kWords = nullptr;

}  // namespace qdelta::detail
