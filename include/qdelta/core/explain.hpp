// Asking an executor which kernel a call would run on.
#pragma once

#include "qdelta/core/backward.hpp"

namespace qdelta {

/// An executor's choice for one call. The texts are string literals, and never null.
struct KernelChoice {
  const char* kernel = "";            ///< a short name, such as "chunked-wgmma"
  Method method = Method::automatic;  ///< `automatic` if it differs between the sequences
  Index workspace_bytes = 0;          ///< the scratch memory that the call needs
  const char* reason = "";            ///< why this kernel was chosen
  const char* obstacle = "";          ///< what keeps the call off a faster kernel, or ""
};

/// What `forward` would do with these arguments. No result is written.
template <Executor Where>
KernelChoice explain(Where&& executor, const Inputs& in, const States& states,
                     const MutableView& out, const Options& options = {}) {
  return executor.explain(
      detail::validate(in, states, out, options, std::remove_cvref_t<Where>::device));
}

/// What `backward` would do with these arguments.
template <Executor Where>
KernelChoice explain_backward(Where&& executor, const Inputs& in, const States& states,
                              const OutputGradients& given, const InputGradients& wanted,
                              const Options& options = {}) {
  return executor.explain(detail::validate_backward(in, states, given, wanted, options,
                                                    std::remove_cvref_t<Where>::device));
}

}  // namespace qdelta
