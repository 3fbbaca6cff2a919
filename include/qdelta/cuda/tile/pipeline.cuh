// The producer-consumer pipeline: a circular buffer of stages in shared memory. A producer fills
// them in turn, while consumer warps compute from those that are full.
#pragma once

#include "qdelta/cuda/arch/tuning.hpp"
#include "qdelta/cuda/arch/warp.cuh"

namespace qdelta::detail::gpu {

/// It lies at the start of shared memory, with the barriers behind the last stage.
struct Pipeline {
  static constexpr int kBarrierBytes = 2 * sizeof(ptx::Mbarrier);
  int stages;
  int stage_bytes;

  /// With as many stages as fit, which may be none.
  static Pipeline within(int shared_bytes, int stage_bytes) {
    const Index stages = max_of(shared_bytes, 0) / (stage_bytes + kBarrierBytes);
    return {static_cast<int>(min_of(stages, kMaxStages)), stage_bytes};
  }
  [[nodiscard]] QDELTA_INLINE int bytes() const { return stages * (stage_bytes + kBarrierBytes); }
  /// Where a tile may follow it.
  [[nodiscard]] QDELTA_INLINE int end() const { return stages * stage_bytes + 1024; }
};

/// A stage, and the phase of its barriers, which flips each time around the buffer.
struct PipelineStage {
  const Pipeline& pipeline;
  int index = 0;
  int phase = 0;

  QDELTA_DEVICE void advance() {
    if (++index < pipeline.stages) return;
    index = 0;
    phase ^= 1;
  }

  [[nodiscard]] QDELTA_DEVICE std::byte* base() const {
    return shared_memory() + index * pipeline.stage_bytes;
  }
  /// Completes when the loads have arrived.
  [[nodiscard]] QDELTA_DEVICE ptx::Mbarrier& full() const { return barriers()[2 * index]; }
  /// Completes when all consumers have finished with the stage.
  [[nodiscard]] QDELTA_DEVICE ptx::Mbarrier& empty() const { return barriers()[2 * index + 1]; }

 private:
  [[nodiscard]] QDELTA_DEVICE ptx::Mbarrier* barriers() const {
    return reinterpret_cast<ptx::Mbarrier*>(shared_memory() +
                                            pipeline.stages * pipeline.stage_bytes);
  }
};

/// For all threads of a block, before they take their roles.
QDELTA_DEVICE void init_pipeline(const Pipeline& pipeline, int producer_threads,
                                 int consumer_threads) {
  if (threadIdx.x < pipeline.stages) {
    const PipelineStage slot{pipeline, static_cast<int>(threadIdx.x)};
    slot.full().init(producer_threads);
    slot.empty().init(consumer_threads);
    ptx::fence_async_proxy();
  }
  __syncthreads();
}

}  // namespace qdelta::detail::gpu
