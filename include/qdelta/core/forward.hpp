// The forward pass, on any executor.
#pragma once

#include <concepts>
#include <type_traits>

#include "qdelta/core/validate.hpp"

namespace qdelta {

/// Something that computes: `Cpu`, `Cuda` or `Reference`.
template <class T>
concept Executor = requires(T& executor, const detail::Problem& problem) {
  { std::remove_cvref_t<T>::device } -> std::convertible_to<Device>;
  executor.run(problem);
};

/// Runs the recurrence over every token of `in`, a prompt or a single one, from `states.initial`.
/// Writes `out`, [B, T, max(Hq, Hv), V], and `states.final`. Throws `Error` before it writes.
template <Executor Where>
void forward(Where&& executor, const Inputs& in, const States& states, const MutableView& out,
             const Options& options = {}) {
  executor.run(detail::validate(in, states, out, options, std::remove_cvref_t<Where>::device));
}

namespace detail {

/// `forward` with the rule fixed.
template <Rule kRule>
struct NamedRule {
  template <Executor Where>
  void operator()(Where&& executor, Inputs in, const States& states, const MutableView& out,
                  const Options& options = {}) const {
    if (in.rule != Rule::automatic && in.rule != kRule) {
      QDELTA_FAIL("rule", name_of(kRule), name_of(in.rule));
    }
    in.rule = kRule;
    qdelta::forward(executor, in, states, out, options);
  }
};

}  // namespace detail

/// The rules by name, called as `forward` is. Each refuses gates that are missing or not its own.
inline constexpr detail::NamedRule<Rule::linear> linear_attention{};
inline constexpr detail::NamedRule<Rule::deltanet> deltanet{};
inline constexpr detail::NamedRule<Rule::gdn> gated_deltanet{};
inline constexpr detail::NamedRule<Rule::qdelta> q_delta{};

}  // namespace qdelta
