// The workspace of an executor whose caller supplies none.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "qdelta/cuda/arch/memory.hpp"

namespace qdelta::detail::gpu {

/// Calls in the stream run in order, so they share one buffer. Each captured graph has one of its
/// own, since graphs may be replayed at once on other streams.
class OwnedWorkspace {
 public:
  [[nodiscard]] Index bytes() const {
    Index total = eager_.bytes;
    for (const Captured& captured : captured_) total += captured.buffer.bytes;
    return total;
  }

  /// At least `bytes`, for work that is about to be queued on `stream`.
  std::byte* reserve(Index bytes, cudaStream_t stream) {
    if (bytes == 0) return nullptr;
    cudaStreamCaptureStatus status{};
    unsigned long long capture = 0;
    cudaGraph_t graph = nullptr;
    check(cudaStreamGetCaptureInfo(stream, &status, &capture, &graph), "query the stream");
    if (status == cudaStreamCaptureStatusActive) return reserve_in_graph(bytes, capture, graph);
    if (bytes > eager_.bytes) {
      const RelaxedCapture relaxed;
      std::erase_if(captured_, [](const Captured& captured) { return !*captured.in_use; });
      eager_ = {};  // first, so that the two need not fit together
      eager_ = {allocate(bytes), bytes};
    }
    return eager_.memory.get();
  }

 private:
  struct Buffer {
    DeviceMemory memory{};
    Index bytes = 0;
  };
  using Flag = std::shared_ptr<std::atomic<bool>>;
  struct Captured {
    Buffer buffer;
    unsigned long long capture;
    Flag in_use;  ///< until the graph and all its instances are destroyed
  };

  std::byte* reserve_in_graph(Index bytes, unsigned long long capture, cudaGraph_t graph) {
    Index outgrown = 0;
    for (const Captured& captured : captured_) {
      if (captured.capture != capture) continue;
      if (captured.buffer.bytes >= bytes) return captured.buffer.memory.get();
      outgrown = max_of(outgrown, captured.buffer.bytes);
    }
    const RelaxedCapture relaxed;
    // Growing by half bounds the total of the buffers that one graph has outgrown.
    Buffer buffer = take_buffer(max_of(bytes, outgrown + outgrown / 2));
    captured_.push_back({std::move(buffer), capture, flag_while_alive(graph)});
    return captured_.back().buffer.memory.get();
  }

  /// Frees nothing, because that would wait for the stream that is being captured.
  Buffer take_buffer(Index bytes) {
    const auto unused = std::ranges::find_if(captured_, [&](const Captured& captured) {
      return !*captured.in_use && captured.buffer.bytes >= bytes;
    });
    if (unused != captured_.end()) {
      Buffer buffer = std::move(unused->buffer);
      captured_.erase(unused);
      return buffer;
    }
    return eager_.bytes >= bytes ? std::exchange(eager_, {}) : Buffer{allocate(bytes), bytes};
  }

  static Flag flag_while_alive(cudaGraph_t graph) {
    const Flag flag = std::make_shared<std::atomic<bool>>(true);
    const cudaHostFn_t clear = [](void* copy) {
      const std::unique_ptr<Flag> owned(static_cast<Flag*>(copy));
      **owned = false;
    };
    cudaUserObject_t object = nullptr;
    check(cudaUserObjectCreate(&object, new Flag(flag), clear, 1, cudaUserObjectNoDestructorSync),
          "attach a workspace to the graph");
    check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
          "attach a workspace to the graph");
    return flag;
  }

  Buffer eager_;
  std::vector<Captured> captured_;
};

}  // namespace qdelta::detail::gpu
