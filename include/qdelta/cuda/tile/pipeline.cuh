// The producer-consumer pipeline: a circular buffer of stages in shared memory. A producer fills
// them in turn, while consumer warps compute from those that are full.
#pragma once

#include "qdelta/cuda/tile/tile_loader.cuh"

namespace qdelta::detail::gpu {

struct StageBarriers {
  ptx::Mbarrier full;   ///< completes when the loads have arrived
  ptx::Mbarrier empty;  ///< completes when all consumers have finished with the stage

  QDELTA_DEVICE void init(int producer_threads, int consumer_threads) {
    full.init(producer_threads);
    empty.init(consumer_threads);
    ptx::fence_async_proxy();
  }
};

/// It lies at the start of shared memory, with the barriers behind the last stage.
struct Pipeline {
  static constexpr int kBarrierBytes = sizeof(StageBarriers);
  int stages;
  int stage_bytes;

  /// With as many stages as fit, which may be none.
  static Pipeline within(int shared_bytes, int stage_bytes, int most = kMaxStages) {
    const Index stages = max_of(shared_bytes, 0) / (stage_bytes + kBarrierBytes);
    return {static_cast<int>(min_of(stages, most)), stage_bytes};
  }
  [[nodiscard]] QDELTA_INLINE int bytes() const { return stages * (stage_bytes + kBarrierBytes); }
  [[nodiscard]] QDELTA_INLINE int all_stages() const { return stages * stage_bytes; }
  /// Where a tile may follow it.
  [[nodiscard]] QDELTA_INLINE int end() const { return all_stages() + 1024; }
};

/// A stage, and the phase of its barriers, which flips each time around the buffer.
struct PipelineStage {
  const Pipeline& pipeline;
  int index = 0;
  int phase = 0;

  /// By no more than the number of stages.
  QDELTA_DEVICE void advance(int steps = 1) {
    index += steps;
    if (index < pipeline.stages) return;
    index -= pipeline.stages;
    phase ^= 1;
  }

  [[nodiscard]] QDELTA_DEVICE std::byte* base() const {
    return shared_memory() + index * pipeline.stage_bytes;
  }
  [[nodiscard]] QDELTA_DEVICE StageBarriers& barriers() const {
    return reinterpret_cast<StageBarriers*>(shared_memory() + pipeline.all_stages())[index];
  }
};

/// A pipeline of one stage, whose buffers and barriers may lie anywhere.
struct SingleStage {
  StageBarriers& own;
  int phase = 0;

  QDELTA_DEVICE void advance() { phase ^= 1; }
  [[nodiscard]] QDELTA_DEVICE StageBarriers& barriers() const { return own; }
};

/// For all threads of a block, before they take their roles.
QDELTA_DEVICE void init_pipeline(const Pipeline& pipeline, int producer_threads,
                                 int consumer_threads) {
  if (threadIdx.x < pipeline.stages) {
    PipelineStage{pipeline, static_cast<int>(threadIdx.x)}.barriers().init(producer_threads,
                                                                           consumer_threads);
  }
  __syncthreads();
}

/// Waits until the consumers have released the stage. The first time around, that passes at once.
template <class Stage>
QDELTA_DEVICE void acquire(const Stage& stage) {
  stage.barriers().empty.wait(stage.phase ^ 1);
}

/// One turn of a producer of `kAvailable` threads. `fill(loader)` may first store what the
/// consumers have left in the stage, and then issues its loads.
template <int kAvailable, class Stage, class Fill>
QDELTA_DEVICE void produce(Stage& stage, Fill fill) {
  acquire(stage);
  if (runs_tile_loader<kAvailable>()) {
    TileLoader<kAvailable> loader(stage.barriers().full);
    fill(loader);
    loader.commit();
  }
  stage.advance();
}

/// One turn of a consumer.
template <class Stage, class Work>
QDELTA_DEVICE void consume(Stage& stage, Work work) {
  stage.barriers().full.wait(stage.phase);
  work();
  stage.barriers().empty.arrive();
  stage.advance();
}

}  // namespace qdelta::detail::gpu
