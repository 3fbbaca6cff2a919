// Scratch memory that the caller owns.
#pragma once

#include <cstdint>
#include <string>

#include "qdelta/core/config.hpp"
#include "qdelta/core/error.hpp"

namespace qdelta {

/// Memory on the executor's device, of at least `KernelChoice::workspace_bytes`. It serves one call
/// at a time, and its contents do not matter before or after that call.
struct Workspace {
  static constexpr Index kAlignment = 256;

  void* data = nullptr;
  Index bytes = 0;
};

namespace detail {

inline void require_workspace(const Workspace& workspace, Index needed) {
  if (needed == 0) return;
  if (workspace.data == nullptr || workspace.bytes < needed) {
    QDELTA_FAIL("workspace", "at least " + std::to_string(needed) + " bytes",
                workspace.data == nullptr ? "a null pointer" : std::to_string(workspace.bytes));
  }
  const auto excess = reinterpret_cast<std::uintptr_t>(workspace.data) % Workspace::kAlignment;
  if (excess != 0) {
    QDELTA_FAIL("workspace", "a pointer aligned to 256 bytes",
                "one that is " + std::to_string(excess) + " bytes off");
  }
}

}  // namespace detail
}  // namespace qdelta
