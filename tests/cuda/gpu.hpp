// The GPU that the tests share.
#pragma once

#include <cstdlib>
#include <string>

#include "cuda/backend.hpp"
#include "support/test.hpp"

namespace qdelta::test {

/// QDELTA_SHARED_KIB makes the tests choose kernels as a GPU with less shared memory would.
inline runtime::GpuLimits gpu_limits() {
  const char* kibibytes = std::getenv("QDELTA_SHARED_KIB");
  if (kibibytes == nullptr) return {};
  return {.shared_bytes = 1024 * std::stoi(kibibytes)};
}

/// Without a GPU, ends the program as skipped. One executor serves all cases, so that what a call
/// leaves in the workspace meets the next.
inline runtime::StagedCuda& gpu() {
  static const std::string obstacle = runtime::cuda_obstacle();
  if (!obstacle.empty()) skip_all(obstacle);
  static runtime::StagedCuda staged({.limits = gpu_limits()});
  return staged;
}

inline constexpr int kFewMultiprocessors = 2;

/// On this, small calls take the kernels that are meant for a full GPU.
inline runtime::StagedCuda& small_gpu() {
  gpu();
  static runtime::StagedCuda staged({.limits = {gpu_limits().shared_bytes, kFewMultiprocessors}});
  return staged;
}

}  // namespace qdelta::test
