// The per-key epilogue's shared storage, and the warp that loads its inputs and stores its results.
#pragma once

#include "qdelta/cuda/backward/reduce_heads.cuh"
#include "qdelta/cuda/backward/token_pairs.cuh"
#include "qdelta/cuda/common/heads.cuh"

namespace qdelta::detail::gpu {

/// An input, and where each value head's gradient of it goes, [B, T, Hv, K]. Either may be absent.
struct WithGradient {
  TmaTensor<const void> input;
  TmaTensor<void> gradient;
};

struct PerKeyResults {
  WithGradient q, k, x;
  WithGradient g;  ///< only per key; from `as_16_bit_columns`
  GatePartials gates;
  bool undoes_l2norm;  ///< only if one key tile has all the keys
};

/// In each tile, a gradient replaces the input.
struct PerKeyStorage {
  static constexpr int kWarps = kProductThreads / kWarp;
  /// Over keys: the gradients of the gates in the order of `GatePartials`, q̂·dq̂ and k̂·dk̂.
  enum Sum : int { d_g, d_beta, d_lambda, radial_q, radial_k, sum_count };

  std::byte q[2 * kPanelBytes], k[2 * kPanelBytes], g[4 * kPanelBytes];
  float pairs[TokenPairs::offset(kChunk, 0)];
  float sums[sum_count][kWarps][kChunk];  ///< each warp's part; the total replaces the first
  ChunkScalars scalars;
  Index first_gradient;  ///< the offset of the task's first token in `GatePartials`
  int tokens;
  /// Full when a task's inputs have arrived. The consumers release it with their gradients.
  StageBarriers barriers;
  alignas(1024) std::byte x[2 * kPanelBytes];  ///< only if it is given

  static int bytes(const Problem& p) {
    return static_cast<int>(p.x ? sizeof(PerKeyStorage) : offsetof(PerKeyStorage, x));
  }
};

/// The inputs of a task arrive while its products are formed.
template <class T>
QDELTA_DEVICE void run_per_key_producer(const Problem& p, const ScanResults& scanned,
                                        const PerKeyResults& tensors) {
  using Loader = TileLoader<kWarp>;
  if (!runs_tile_loader<kWarp>()) return;
  PerKeyStorage& shared = epilogue_storage<PerKeyStorage>();
  SingleStage stage{shared.barriers};
  // Calls `move(tile, tensors, coordinates)`, for the given head of q, k and x.
  const auto for_each_tile = [&](const Task& task, int query, int key, int x, auto move) {
    const int first = kKeyTile * task.key_tile;
    move(Tile<T>{shared.g}, tensors.g, TileCoordinates{task.chunk, task.group, 2 * first, 4});
    move(Tile<T>{shared.k}, tensors.k, TileCoordinates{task.chunk, key, first, 2});
    move(Tile<T>{shared.q}, tensors.q, TileCoordinates{task.chunk, query, first, 2});
    move(Tile<T>{shared.x}, tensors.x, TileCoordinates{task.chunk, x, first, 2});
  };
  Task previous;
  const auto store_previous = [&] {
    if (previous.chunk.slot < 0) return;
    const int head = previous.group;
    for_each_tile(previous, head, head, head, [&](auto tile, const auto& to, const auto& where) {
      if (to.gradient.view) Loader::store(tile, to.gradient, where);
    });
    Loader::wait_for_stores();
  };
  for_each_task(p, scanned, [&](const Task& task) {
    const Heads heads(p, task.group, 0);
    produce<kWarp>(stage, [&](Loader& loader) {
      store_previous();
      if (lane_id() == 0) {
        shared.first_gradient =
            tensors.gates.offset(task.chunk.row, task.chunk.begin, task.group, task.key_tile);
        shared.tokens = static_cast<int>(task.chunk.length());
        shared.barriers.full.arrive();
      }
      loader.load(&shared.scalars, scanned.replay.scalars + task.chunk_head(p, task.group),
                  sizeof(ChunkScalars));
      for_each_tile(task, heads.query, heads.key, heads.x,
                    [&](auto tile, const auto& from, const auto& where) {
                      if (from.input.view) loader.load(tile, from.input, where);
                    });
    });
    previous = task;
  });
  acquire(stage);
  store_previous();
}

}  // namespace qdelta::detail::gpu
