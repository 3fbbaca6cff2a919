// The five products of a chunk that sum over the columns of S, on tensor cores. Once the scans have
// run, no chunk depends on another, so this is a persistent kernel with a choice of epilogue.
#pragma once

#include "qdelta/cuda/chunk/plan.cuh"
#include "qdelta/cuda/tile/pipeline.cuh"
#include "qdelta/cuda/tile/tile_loader.cuh"
#include "qdelta/cuda/tile/warpgroup.cuh"

namespace qdelta::detail::gpu {

/// Two consumer warpgroups, each for one panel of keys. In a third, one warp is the producer, and
/// the epilogue may use the others.
inline constexpr int kProductThreads = 2 * kWarpgroup;
inline constexpr int kKeyTile = 2 * kPanel;

/// From the slowest to the fastest. The last two are fused.
enum class EpilogueKind : std::uint8_t { unfused, per_key, per_head };

/// What the scans have written, and how it is divided into tasks.
struct ScanResults {
  TmaTensor<const void> d_out, d_v, u;
  Plan replay, reverse;
  int stages, stages_offset;  ///< of the pipeline, in shared memory
  unsigned groups;            ///< of value heads that a block takes together
  unsigned members;           ///< in each
  unsigned key_tiles;         ///< of `kKeyTile` keys: 1 or 2
  unsigned tasks;
};

/// One chunk, one group of heads and one tile of keys. A negative slot means that there is none.
struct Task {
  Sequence chunk{0, 0, 0, -1};
  int group = 0, key_tile = 0, number = 0;

  Task() = default;
  QDELTA_DEVICE Task(const Problem& p, const ScanResults& scanned, unsigned task) {
    const ChunkJob job(p, scanned.replay.chunks, scanned.groups, task / scanned.key_tiles);
    chunk = job.chunk;
    group = job.head;
    key_tile = static_cast<int>(task & (scanned.key_tiles - 1));
    number = static_cast<int>(task / scanned.key_tiles / scanned.groups);
  }

  [[nodiscard]] QDELTA_DEVICE int head(const Problem& p, const ScanResults& scanned,
                                       int member) const {
    return p.head_map == HeadMap::tiled ? member * scanned.groups + group
                                        : group * scanned.members + member;
  }
  [[nodiscard]] QDELTA_DEVICE int chunk_head(const Problem& p, int head) const {
    return number * static_cast<int>(p.shape.value_heads) + head;
  }
  /// 2, or 1 if the keys end before the second.
  [[nodiscard]] QDELTA_DEVICE int panels(const ScanResults& scanned) const {
    return min(scanned.replay.key_panels - 2 * key_tile, 2);
  }
};

/// Visits the tasks of this block. What a visitor does not use of a task is never worked out.
template <class Visit>
QDELTA_DEVICE void for_each_task(const Problem& p, const ScanResults& scanned, Visit visit) {
  const ChunkIndex* const table = scanned.replay.chunks.table;
  for (unsigned number = blockIdx.x; number < scanned.tasks; number += gridDim.x) {
    if (table != nullptr && table[number / scanned.key_tiles / scanned.groups].sequence < 0)
      continue;
    visit(Task(p, scanned, number));
  }
}

inline constexpr int kColumnsBytes = 7 * kPanelBytes;

/// Shared memory has the pipeline's barriers, the epilogue's storage, and then the stages. So the
/// epilogue's addresses are constants, which take no registers.
inline constexpr int kEpilogueOffset = 1024;

template <class Storage>
QDELTA_DEVICE Storage& epilogue_storage() {
  return *reinterpret_cast<Storage*>(shared_memory() + kEpilogueOffset);
}

/// A stage holds 64 columns of dO, dV and U, and of a key tile of S and G.
template <class T>
struct ProductStage {
  const ScanResults& scanned;
  int index = 0, phase = 0;

  QDELTA_DEVICE void advance() {
    if (++index == scanned.stages) index = 0, phase ^= 1;
  }
  [[nodiscard]] QDELTA_DEVICE StageBarriers& barriers() const {
    return reinterpret_cast<StageBarriers*>(shared_memory())[index];
  }
  [[nodiscard]] QDELTA_DEVICE std::byte* base() const {
    return shared_memory() + scanned.stages_offset + index * kColumnsBytes;
  }
  [[nodiscard]] QDELTA_DEVICE Tile<T> d_out() const { return {base()}; }
  [[nodiscard]] QDELTA_DEVICE Tile<T> d_v() const { return {base() + kPanelBytes}; }
  [[nodiscard]] QDELTA_DEVICE Tile<T> u() const { return {base() + 2 * kPanelBytes}; }
  [[nodiscard]] QDELTA_DEVICE FragmentTile<T> s(int panel) const {
    return {base() + (3 + panel) * kPanelBytes};
  }
  [[nodiscard]] QDELTA_DEVICE FragmentTile<T> g(int panel) const { return s(2 + panel); }
};

/// A consumer warp's 16 tokens, and its warpgroup's panel of keys and half of the chunk's tokens.
struct WarpPosition {
  int row, side;

  QDELTA_DEVICE static WarpPosition own() {
    const int warp = warp_uniform(threadIdx.x / kWarp);
    return {16 * (warp % 4), warp / 4};
  }
};

/// One warp's part. With `kKeysAreRows`, the first three are transposed, for 16 keys of its panel.
/// Only a rule that erases has those of dV.
struct Products {
  Block out_s[4], v_s[4], u_g[4];  ///< dO Sᵀ, dV Sᵀ and U Gᵀ, for its panel of keys
  Block out_u[2], v_u[2];          ///< dO Uᵀ and dV Uᵀ, for its half of the tokens
  float g_s[2];                    ///< row sums of G ⊙ S, in the lanes that are on the diagonal

  template <bool kKeysAreRows, bool kErases, class T>
  QDELTA_DEVICE void add(const ProductStage<T>& in, const WarpPosition& position, int panel) {
    using warpgroup::Over;
    if (kErases) warpgroup::fence(v_s, v_u);
    warpgroup::fence(out_s, u_g, out_u);
#pragma unroll
    for (int column = 0; column < kPanel; column += 16) {
      Fragment<T> d_out = in.d_out().load(position.row, column);
      Fragment<T> d_v = kErases ? in.d_v().load(position.row, column) : Fragment<T>{};
      if constexpr (kKeysAreRows) {
        Fragment<T> s = in.s(panel).load_transposed(column, position.row);
        Fragment<T> g = in.g(panel).load_transposed(column, position.row);
        warpgroup::fence(d_out, d_v, s, g);
        warpgroup::multiply<4, Over::columns>(out_s, s, in.d_out(), 0, column);
        if (kErases) warpgroup::multiply<4, Over::columns>(v_s, s, in.d_v(), 0, column);
        warpgroup::multiply<4, Over::columns>(u_g, g, in.u(), 0, column);
      } else {
        Fragment<T> u = in.u().load(position.row, column);
        warpgroup::fence(d_out, d_v, u);
        warpgroup::multiply(out_s, d_out, in.s(panel), column);
        if (kErases) warpgroup::multiply(v_s, d_v, in.s(panel), column);
        warpgroup::multiply(u_g, u, in.g(panel), column);
      }
      warpgroup::multiply<2, Over::columns>(out_u, d_out, in.u(), 32 * position.side, column);
      if (kErases)
        warpgroup::multiply<2, Over::columns>(v_u, d_v, in.u(), 32 * position.side, column);
      warpgroup::commit();
      warpgroup::wait<1>();
    }
    add_states(in, position, panel);
    warpgroup::wait(out_s, u_g, out_u);
    if (kErases) warpgroup::wait(v_s, v_u);
  }

  QDELTA_DEVICE static bool holds_diagonal() { return Block::row(0) / 2 == Block::column(0) / 2; }

 private:
  template <class T>
  QDELTA_DEVICE void add_states(const ProductStage<T>& in, const WarpPosition& position,
                                int panel) {
    Block states{};
#pragma unroll
    for (int column = 0; column < kPanel; column += 16) {
      multiply_add(states, in.g(panel).load_transposed(column, position.row),
                   in.s(panel).load_transposed(column, position.row));
    }
    const bool odd = Block::row(0) % 2 != 0;
    if (!holds_diagonal()) return;
    g_s[0] += odd ? states[1] : states[0];
    g_s[1] += odd ? states[7] : states[6];
  }
};

template <class T, bool kErases>
QDELTA_DEVICE void produce_columns(const Problem& p, const ScanResults& scanned) {
  if (!runs_tile_loader<kWarp>()) return;
  ProductStage<T> stage{scanned};
  for_each_task(p, scanned, [&](const Task& task) {
    const int skipped = 2 * task.key_tile * kPanelBytes;
    const int bytes = task.panels(scanned) * kPanelBytes;
    for (int member = 0; member < scanned.members; ++member) {
      const int head = task.head(p, scanned, member);
      const int chunk_head = task.chunk_head(p, head);
      for (int panel = 0; panel < scanned.replay.value_panels; ++panel) {
        const TileCoordinates where{task.chunk, head, kPanel * panel, 1};
        produce<kWarp>(stage, [&](TileLoader<kWarp>& loader) {
          loader.load(stage.d_out(), scanned.d_out, where);
          if (kErases) loader.load(stage.d_v(), scanned.d_v, where);
          loader.load(stage.u(), scanned.u, where);
          loader.load(stage.s(0).base, scanned.replay.checkpoint(chunk_head, panel) + skipped,
                      bytes);
          loader.load(stage.g(0).base, scanned.reverse.checkpoint(chunk_head, panel) + skipped,
                      bytes);
        });
      }
    }
  });
  ptx::cp_async_wait_all();
}

/// The epilogue gets the products of each head of a task, and then ends the task.
template <class T, class Epilogue>
QDELTA_DEVICE void consume_columns(const Problem& p, const ScanResults& scanned,
                                   const typename Epilogue::Results& results) {
  const WarpPosition position = WarpPosition::own();
  ProductStage<T> stage{scanned};
  Epilogue epilogue{p, scanned, results, position};
  for_each_task(
      p, scanned, [&](const Task& task) __attribute__((always_inline)) {
        // A warpgroup without keys repeats the other's, so that its numbers are finite.
        const int panel = min(position.side, task.panels(scanned) - 1);
        epilogue.begin_task();
        for (int member = 0; member < scanned.members; ++member) {
          Products products{};
#pragma unroll 1
          for (int left = scanned.replay.value_panels; left > 0; --left) {
            consume(stage, [&] {
              products.add<Epilogue::kKeysAreRows, Epilogue::kErases>(stage, position, panel);
            });
          }
          epilogue.add_head(task, products);
        }
        epilogue.end_task();
      });
}

template <class T, class Epilogue>
__global__ void __launch_bounds__(kProductThreads + kWarpgroup, 1)
    products_kernel(const __grid_constant__ Problem p, const __grid_constant__ ScanResults scanned,
                    const __grid_constant__ typename Epilogue::Results results) {
  if (threadIdx.x == 0) {
    Epilogue::init_barriers();
    for (ProductStage<T> stage{scanned}; stage.phase == 0; stage.advance()) {
      stage.barriers().init(TileLoader<kWarp>::kThreads, kProductThreads);
    }
  }
  __syncthreads();
  ptx::wait_for_previous_grid();
  const int helper_warp = warp_uniform(threadIdx.x / kWarp) - kProductThreads / kWarp;
  if (helper_warp < 0) {
    ptx::setmaxnreg<232>();
    consume_columns<T, Epilogue>(p, scanned, results);
  } else {
    ptx::setmaxnreg<40>();
    if (helper_warp == 0) produce_columns<T, Epilogue::kErases>(p, scanned);
    Epilogue::run_helper_warp(p, scanned, results, helper_warp);
  }
}

/// How many stages fit beside the epilogue's shared storage, which may be none.
inline int product_stages(const Gpu& gpu, int epilogue_bytes) {
  const Index left = gpu.shared_bytes - kEpilogueOffset - round_up(epilogue_bytes, 1024);
  return static_cast<int>(clamped(left / kColumnsBytes, 0, kMaxStages));
}

template <class T, class Epilogue>
void launch_products(const Queue& queue, const Problem& p, ScanResults scanned,
                     const typename Epilogue::Results& results) {
  scanned.stages = product_stages(queue.gpu, Epilogue::shared_bytes(p));
  scanned.stages_offset =
      kEpilogueOffset + static_cast<int>(round_up(Epilogue::shared_bytes(p), 1024));
  const Grid grid{min_of(scanned.tasks, queue.gpu.multiprocessors), kProductThreads + kWarpgroup,
                  scanned.stages_offset + scanned.stages * kColumnsBytes};
  launch(queue, products_kernel<T, Epilogue>, grid, p, scanned, results);
}

}  // namespace qdelta::detail::gpu
