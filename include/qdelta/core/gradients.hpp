// The arguments of a backward pass.
#pragma once

#include "qdelta/core/view.hpp"

namespace qdelta {

/// The gradients of a loss with respect to the results of `forward`. An absent one is zero.
struct OutputGradients {
  View out{};
  View final_state{};
};

/// Where the gradients of the inputs go, each shaped like its input and in any floating type.
/// Those that are given are overwritten; the others are not wanted.
struct InputGradients {
  MutableView q{};
  MutableView k{};
  MutableView v{};
  MutableView log_decay{};
  MutableView beta{};
  MutableView lambda{};
  MutableView x{};
  MutableView initial_state{};
};

}  // namespace qdelta
