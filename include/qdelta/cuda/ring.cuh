// Stages in shared memory that one warpgroup fills, in turn, while others compute from them.
#pragma once

#include "qdelta/cuda/gpu.hpp"
#include "qdelta/cuda/tile.cuh"

namespace qdelta::detail::gpu {

/// It lies at the start of shared memory, with the barriers behind the last stage.
struct Ring {
  static constexpr int kBarrierBytes = 2 * sizeof(ptx::Barrier);
  int stages;
  int stage_bytes;

  /// With as many stages as fit, which may be none.
  static Ring within(int shared_bytes, int stage_bytes) {
    const Index stages = max_of(shared_bytes, 0) / (stage_bytes + kBarrierBytes);
    return {static_cast<int>(min_of(stages, kMaxStages)), stage_bytes};
  }
  [[nodiscard]] QDELTA_INLINE int bytes() const { return stages * (stage_bytes + kBarrierBytes); }
  /// Where a tile may follow it.
  [[nodiscard]] QDELTA_INLINE int end() const { return stages * stage_bytes + 1024; }
};

/// A place in the ring, and the lap that it is on.
struct Slot {
  const Ring& ring;
  int index = 0;
  int parity = 0;

  QDELTA_DEVICE void advance() {
    if (++index < ring.stages) return;
    index = 0;
    parity ^= 1;
  }

  [[nodiscard]] QDELTA_DEVICE std::byte* base() const {
    return shared_memory() + index * ring.stage_bytes;
  }
  /// Its contents have arrived.
  [[nodiscard]] QDELTA_DEVICE ptx::Barrier& full() const { return barriers()[2 * index]; }
  /// They are no longer needed.
  [[nodiscard]] QDELTA_DEVICE ptx::Barrier& done() const { return barriers()[2 * index + 1]; }

 private:
  [[nodiscard]] QDELTA_DEVICE ptx::Barrier* barriers() const {
    return reinterpret_cast<ptx::Barrier*>(shared_memory() + ring.stages * ring.stage_bytes);
  }
};

/// For all threads of a block, before they part ways.
QDELTA_DEVICE void open_ring(const Ring& ring, int feeding_threads, int computing_threads) {
  if (threadIdx.x < ring.stages) {
    const Slot slot{ring, static_cast<int>(threadIdx.x)};
    slot.full().init(feeding_threads);
    slot.done().init(computing_threads);
    ptx::publish_to_copy_engine();
  }
  __syncthreads();
}

}  // namespace qdelta::detail::gpu
