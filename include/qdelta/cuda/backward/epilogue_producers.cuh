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
  ptx::Mbarrier task_ready;  ///< q and k have arrived, and the last dq and dk are stored
  ptx::Mbarrier head_ready;  ///< the scalars have arrived, and `gate_sums` is free
  ptx::Mbarrier gate_sums_written;

  QDELTA_DEVICE static EpilogueStorage& after(const Pipeline& pipeline) {
    return *reinterpret_cast<EpilogueStorage*>(shared_memory() + pipeline.end());
  }

  /// A barrier for the consumer warps.
  QDELTA_DEVICE static void sync_consumers() { ptx::named_barrier_sync(1, kProductThreads); }
  /// dq and dk are in shared memory. Only the vector warp waits.
  QDELTA_DEVICE static void signal_gradients() {
    ptx::named_barrier_arrive(2, kProductThreads + kWarp);
  }
  QDELTA_DEVICE static void wait_for_gradients() {
    ptx::named_barrier_sync(2, kProductThreads + kWarp);
  }
};

/// The vector warp loads q and k, and stores dq and dk.
template <class T>
QDELTA_DEVICE void run_vector_warp(const Problem& p, const ScanResults& scanned,
                                   const FusedResults& fused) {
  EpilogueStorage& shared = EpilogueStorage::after(scanned.pipeline);
  const TileLoader<kWarp> loader{p, shared.task_ready};
  const bool moves = lane_id() < TileLoader<kWarp>::kThreads;
  Task previous;
  const auto where = [](const Task& task) {
    return TileCoordinates{task.chunk, task.group, kKeyTile * task.key_tile, 2};
  };
  const auto store_previous = [&] {
    if (previous.chunk.slot < 0 || !moves) return;
    loader.store(Tile<T>{shared.pairs[0]}, fused.d_q, where(previous));
    loader.store(Tile<T>{shared.pairs[2]}, fused.d_k, where(previous));
    loader.wait_for_stores();
  };
  for_each_task(p, scanned, [&](const Task& task) {
    if (previous.chunk.slot >= 0) EpilogueStorage::wait_for_gradients();
    if (moves) {
      loader.load(Tile<T>{shared.q}, fused.q, where(task));
      loader.load(Tile<T>{shared.k}, fused.k, where(task));
      store_previous();
      loader.commit(2 * sizeof(shared.q));
    }
    __syncwarp();
    previous = task;
  });
  if (previous.chunk.slot >= 0) EpilogueStorage::wait_for_gradients();
  store_previous();
}

/// The gate-gradient warp loads each head's scalars. While they arrive, it adds up the previous
/// head's partial sums.
QDELTA_DEVICE void run_gate_gradient_warp(const Problem& p, const ScanResults& scanned,
                                          const GatePartials& gates) {
  EpilogueStorage& shared = EpilogueStorage::after(scanned.pipeline);
  const TileLoader<kWarp> loader{p, shared.head_ready};
  const bool moves = lane_id() < TileLoader<kWarp>::kThreads;
  int phase = 0;
  int previous_tokens = 0;
  Index previous_at = 0;
  const auto write_previous = [&] {
    if (previous_tokens > 0)
      shared.gate_sums.write_gradients(shared.scalars[phase ^ 1], gates, previous_at,
                                       previous_tokens);
    __syncwarp();
  };
  for_each_task(p, scanned, [&](const Task& task) {
    for (int member = 0; member < scanned.members; ++member, phase ^= 1) {
      const int head = task.head(p, scanned, member);
      if (moves) {
        loader.load(&shared.scalars[phase], scanned.replay.scalars + task.chunk_head(p, head),
                    sizeof(ChunkScalars));
        loader.commit(sizeof(ChunkScalars));
      }
      write_previous();
      shared.head_ready.arrive();
      previous_at = gates.offset(task.chunk.row, task.chunk.begin, head, task.key_tile);
      previous_tokens = static_cast<int>(task.chunk.length());
      shared.gate_sums_written.wait(phase);
    }
  });
  write_previous();
}

}  // namespace qdelta::detail::gpu
