// The fused epilogue's shared storage, and the two warps that load its inputs and store its
// results.
#pragma once

#include "qdelta/cuda/backward/gate_gradients.cuh"
#include "qdelta/cuda/backward/products.cuh"
#include "qdelta/cuda/common/heads.cuh"

namespace qdelta::detail::gpu {

struct FusedResults {
  TmaTensor<const void> q, k;
  TmaTensor<void> d_q, d_k;
  GatePartials gates;
  bool undoes_l2norm;  ///< only if one key tile has all the keys
};

/// What the consumers and the gate-gradient warp exchange about one head.
struct GateBuffer {
  ChunkScalars scalars;
  GatePartialSums sums;
  Index first_gradient;  ///< its offset in `GatePartials`
  int tokens;            ///< 0 before the first head
  /// Full when the scalars have arrived. The consumers release it with their partial sums.
  StageBarriers barriers;
};

struct EpilogueStorage {
  std::byte q[2 * kPanelBytes], k[2 * kPanelBytes];
  std::byte pairs[4][kPanelBytes];  ///< dq and dk replace them in the end
  float4 spilled[8][kProductThreads];
  GateBuffer gates[2];
  /// Full when a task's q and k have arrived, and the previous dq and dk are stored. The consumers
  /// release it with the next dq and dk in `pairs`.
  StageBarriers vector_barriers;

  /// A barrier for the consumer warps.
  QDELTA_DEVICE static void sync_consumers() { ptx::named_barrier_sync(1, kProductThreads); }
};

/// The vector warp loads q and k, and stores dq and dk.
template <class T>
QDELTA_DEVICE void run_vector_warp(const Problem& p, const ScanResults& scanned,
                                   const FusedResults& fused) {
  using Loader = TileLoader<kWarp>;
  if (!runs_tile_loader<kWarp>()) return;
  EpilogueStorage& shared = epilogue_storage<EpilogueStorage>();
  SingleStage stage{shared.vector_barriers};
  Task previous;
  const auto where = [](const Task& task, int head) {
    return TileCoordinates{task.chunk, head, kKeyTile * task.key_tile, 2};
  };
  const auto store_previous = [&] {
    if (previous.chunk.slot < 0) return;
    Loader::store(Tile<T>{shared.pairs[0]}, fused.d_q, where(previous, previous.group));
    Loader::store(Tile<T>{shared.pairs[2]}, fused.d_k, where(previous, previous.group));
    Loader::wait_for_stores();
  };
  for_each_task(p, scanned, [&](const Task& task) {
    const int head = Heads(p, task.head(p, scanned, 0), 0).key;
    produce<kWarp>(stage, [&](Loader& loader) {
      loader.load(Tile<T>{shared.q}, fused.q, where(task, head));
      loader.load(Tile<T>{shared.k}, fused.k, where(task, head));
      store_previous();
    });
    previous = task;
  });
  acquire(stage);
  store_previous();
}

/// The heads of a block take the two gate buffers in turn.
struct GateStage {
  GateBuffer (&buffers)[2];
  int index = 0;
  int phase = 0;

  QDELTA_DEVICE void advance() { phase ^= index, index ^= 1; }
  [[nodiscard]] QDELTA_DEVICE GateBuffer& buffer() const { return buffers[index]; }
  [[nodiscard]] QDELTA_DEVICE StageBarriers& barriers() const { return buffer().barriers; }
};

/// The gate-gradient warp adds up the partial sums that a head has left in a buffer, and then loads
/// the scalars of the next head but one.
QDELTA_DEVICE void run_gate_gradient_warp(const Problem& p, const ScanResults& scanned,
                                          const GatePartials& gates) {
  GateStage stage{epilogue_storage<EpilogueStorage>().gates};
  const auto write_previous = [&] {
    acquire(stage);
    const GateBuffer& buffer = stage.buffer();
    if (buffer.tokens > 0) {
      buffer.sums.write_gradients(buffer.scalars, gates, buffer.first_gradient, buffer.tokens);
    }
    __syncwarp();
  };
  for_each_task(p, scanned, [&](const Task& task) {
    for (int member = 0; member < scanned.members; ++member) {
      const int head = task.head(p, scanned, member);
      write_previous();
      GateBuffer& buffer = stage.buffer();
      if (lane_id() == 0) {
        buffer.first_gradient = gates.offset(task.chunk.row, task.chunk.begin, head, task.key_tile);
        buffer.tokens = static_cast<int>(task.chunk.length());
      }
      __syncwarp();
      produce<kWarp>(stage, [&](TileLoader<kWarp>& loader) {
        loader.load(&buffer.scalars, scanned.replay.scalars + task.chunk_head(p, head),
                    sizeof(ChunkScalars));
      });
      buffer.barriers.full.arrive();
    }
  });
#pragma unroll 1
  for (int left = 2; left > 0; --left, stage.advance()) write_previous();
}

}  // namespace qdelta::detail::gpu
