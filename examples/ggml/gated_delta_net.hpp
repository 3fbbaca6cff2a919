// ggml's Gated DeltaNet operator, computed by qdelta on ggml's own threads.
#pragma once

#include <ggml.h>
#include <qdelta.h>

#include <cstdint>
#include <memory>
#include <vector>

/// Makes the nodes, and owns their scratch memory. It has to outlive their graphs, and serves one
/// graph at a time. Computing a graph allocates nothing.
class QdeltaForGgml {
 public:
  /// If a graph has more threads than this, the others have nothing to do in these nodes.
  explicit QdeltaForGgml(int most_threads);
  QdeltaForGgml(const QdeltaForGgml&) = delete;
  QdeltaForGgml& operator=(const QdeltaForGgml&) = delete;

  /// Takes and gives what `ggml_gated_delta_net` does. The result holds the outputs, and then
  /// `slots` states for each sequence: slot s has those of s tokens before the end, to roll back
  /// to. Throws `std::invalid_argument`, with the cause, for tensors that do not fit together.
  ggml_tensor* gated_delta_net(ggml_context* context, ggml_tensor* q, ggml_tensor* k,
                               ggml_tensor* v, ggml_tensor* g, ggml_tensor* beta,
                               ggml_tensor* state, std::int64_t slots);

 private:
  struct alignas(QDELTA_WORKSPACE_ALIGNMENT) Block {
    char bytes[QDELTA_WORKSPACE_ALIGNMENT];
  };

  template <bool kIsTail>
  static void compute(ggml_tensor* node, int thread, int threads, void* self);
  template <bool kIsTail>
  ggml_tensor* with_workspace(ggml_tensor* node);

  int most_threads_;
  std::unique_ptr<qdelta_executor, void (*)(qdelta_executor*)> cpu_;
  std::vector<Block> workspace_;
};
