// A workspace, as an engine would supply it.
#pragma once

#include <cstring>
#include <memory>
#include <new>

#include "qdelta/core/workspace.hpp"

namespace qdelta::test {

/// Exactly as large as asked, and full of NaN.
class HostMemory {
 public:
  explicit HostMemory(Index bytes)
      : bytes_(bytes), memory_(operator new(std::size_t(bytes), kAlignment)) {
    std::memset(memory_.get(), 0xff, std::size_t(bytes));
  }

  operator Workspace() const { return {memory_.get(), bytes_}; }

 private:
  static constexpr std::align_val_t kAlignment{Workspace::kAlignment};
  struct Free {
    void operator()(void* memory) const { operator delete(memory, kAlignment); }
  };

  Index bytes_;
  std::unique_ptr<void, Free> memory_;
};

}  // namespace qdelta::test
