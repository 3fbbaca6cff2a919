// The fused epilogue's shared storage, and the two warps that load its inputs and store its
// results.
#pragma once

#include "qdelta/cuda/backward/gate_gradients.cuh"
#include "qdelta/cuda/backward/products.cuh"

namespace qdelta::detail::gpu {

struct FusedResults {
  TmaTensor<const void> q, k;
  TmaTensor<void> d_q, d_k;
  GatePartials gates;
  bool undoes_l2norm;  ///< only if one key tile has all the keys
};

/// It lies after the pipeline's stages.
struct EpilogueStorage {
  std::byte q[2 * kPanelBytes], k[2 * kPanelBytes];
  std::byte pairs[4][kPanelBytes];  ///< dq and dk replace them in the end
  float4 spilled[8][kProductThreads];
  ChunkScalars scalars[2];  ///< double-buffered
  GatePartialSums gate_sums;
  /// Full when a task's q and k have arrived, and the previous dq and dk are stored. The consumers
  /// release it with the next dq and dk in `pairs`.
  StageBarriers vector_barriers;
  /// Full when a head's scalars have arrived, and the previous `gate_sums` are read. The consumers
  /// release it with the next partial sums there.
  StageBarriers gate_barriers;

  QDELTA_DEVICE static EpilogueStorage& after(const Pipeline& pipeline) {
    return *reinterpret_cast<EpilogueStorage*>(shared_memory() + pipeline.end());
  }

  /// A barrier for the consumer warps.
  QDELTA_DEVICE static void sync_consumers() { ptx::named_barrier_sync(1, kProductThreads); }
};

/// The vector warp loads q and k, and stores dq and dk.
template <class T>
QDELTA_DEVICE void run_vector_warp(const Problem& p, const ScanResults& scanned,
                                   const FusedResults& fused) {
  using Loader = TileLoader<kWarp>;
  if (!runs_tile_loader<kWarp>()) return;
  EpilogueStorage& shared = EpilogueStorage::after(scanned.pipeline);
  SingleStage stage{shared.vector_barriers};
  Task previous;
  const auto where = [](const Task& task) {
    return TileCoordinates{task.chunk, task.group, kKeyTile * task.key_tile, 2};
  };
  const auto store_previous = [&] {
    if (previous.chunk.slot < 0) return;
    Loader::store(Tile<T>{shared.pairs[0]}, fused.d_q, where(previous));
    Loader::store(Tile<T>{shared.pairs[2]}, fused.d_k, where(previous));
    Loader::wait_for_stores();
  };
  for_each_task(p, scanned, [&](const Task& task) {
    produce<kWarp>(stage, [&](Loader& loader) {
      loader.load(Tile<T>{shared.q}, fused.q, where(task));
      loader.load(Tile<T>{shared.k}, fused.k, where(task));
      store_previous();
    });
    previous = task;
  });
  acquire(stage);
  store_previous();
}

/// The gate-gradient warp loads each head's scalars. While they arrive, it adds up the previous
/// head's partial sums.
QDELTA_DEVICE void run_gate_gradient_warp(const Problem& p, const ScanResults& scanned,
                                          const GatePartials& gates) {
  EpilogueStorage& shared = EpilogueStorage::after(scanned.pipeline);
  SingleStage stage{shared.gate_barriers};
  int previous_tokens = 0;
  Index previous_at = 0;
  const auto write_previous = [&](const ChunkScalars& scalars) {
    if (previous_tokens > 0) {
      shared.gate_sums.write_gradients(scalars, gates, previous_at, previous_tokens);
    }
    __syncwarp();
  };
  for_each_task(p, scanned, [&](const Task& task) {
    for (int member = 0; member < scanned.members; ++member) {
      const int head = task.head(p, scanned, member);
      const int buffer = stage.phase;
      produce<kWarp>(stage, [&](TileLoader<kWarp>& loader) {
        loader.load(&shared.scalars[buffer], scanned.replay.scalars + task.chunk_head(p, head),
                    sizeof(ChunkScalars));
      });
      write_previous(shared.scalars[buffer ^ 1]);
      shared.gate_barriers.full.arrive();
      previous_at = gates.offset(task.chunk.row, task.chunk.begin, head, task.key_tile);
      previous_tokens = static_cast<int>(task.chunk.length());
    }
  });
  acquire(stage);
  write_previous(shared.scalars[stage.phase ^ 1]);
}

}  // namespace qdelta::detail::gpu
