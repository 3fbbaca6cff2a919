// The GPU that the tests share.
#pragma once

#include <cstdlib>
#include <string>

#include "cuda/backend.hpp"
#include "support/test.hpp"

namespace qdelta::test {

/// QDELTA_SHARED_KIB makes the tests choose kernels as a GPU with less shared memory would.
inline int shared_bytes_limit() {
  const char* kibibytes = std::getenv("QDELTA_SHARED_KIB");
  return kibibytes != nullptr ? 1024 * std::stoi(kibibytes) : 0;
}

/// Without a GPU, ends the program as skipped. One executor serves all cases, so that what a call
/// leaves in the workspace meets the next.
inline runtime::StagedCuda& gpu() {
  static const std::string obstacle = runtime::cuda_obstacle();
  if (!obstacle.empty()) skip_all(obstacle);
  static runtime::StagedCuda staged({.shared_bytes_limit = shared_bytes_limit()});
  return staged;
}

}  // namespace qdelta::test
