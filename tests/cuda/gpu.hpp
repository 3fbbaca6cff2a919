// The GPU that the tests share.
#pragma once

#include "cuda/backend.hpp"
#include "support/test.hpp"

namespace qdelta::test {

/// Without a GPU, ends the program as skipped. One executor serves all cases, so that what a call
/// leaves in the workspace meets the next.
inline runtime::StagedCuda& gpu() {
  static const std::string obstacle = runtime::cuda_obstacle();
  if (!obstacle.empty()) skip_all(obstacle);
  static runtime::StagedCuda staged;
  return staged;
}

}  // namespace qdelta::test
