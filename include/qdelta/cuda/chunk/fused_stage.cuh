// The pipeline of the fused kernel. A chunk stays in one stage of shared memory while the warps
// work on it in turn. Each step ends at a barrier of its own:
//
//     announced   the loader has chosen the chunk
//     loaded      its vectors have arrived
//     gated       a gate warp has read its gates, and summed its decays
//     built       a builder warp has computed its WY factors
//     consumed    the consumers have updated the state, and left the outputs in place of V
//     stored      the outputs have left the stage
#pragma once

#include "qdelta/cuda/chunk/gram_weights.cuh"
#include "qdelta/cuda/chunk/scan_producer.cuh"
#include "qdelta/cuda/chunk/triangular_inverse.cuh"

namespace qdelta::detail::gpu {

using FusedJob = ScanJob<ScanKind::forward>;

/// One in each stage, one whose state is being stored, and one that is being found.
inline constexpr int kJobsInFlight = kMaxFusedStages + 2;

/// These warps take turns, a chunk each.
inline constexpr int kGateWarps = 2;
inline constexpr int kBuilderWarps = 4;
/// A pipeline has at least this many stages, so that each of those warps can be told the end.
inline constexpr int kMinFusedStages = kBuilderWarps;

/// The builders' code barely fits the instruction cache and their registers, so what only some
/// calls need is compiled into forms of their own.
enum class FusedForm : std::uint8_t {
  plain,
  per_key,
  serving,  ///< halves the jobs of long packed sequences, and sends snapshots through buffers
  shifted,  ///< loads `ShiftedRuns`
};

/// What the loader announces.
struct FusedChunk {
  Sequence tokens;
  int job;  ///< among those in flight; negative after the block's last chunk
  int head, out_head;
  std::uint8_t shifts[3];  ///< for `ShiftedRuns`
};

template <bool kPerKey>
struct FusedFactors : BasicWyFactors<kFusedChunk, kPerKey ? kMaxFusedKeys : 1> {
  union {  // in the order of their use
    GramWeights<kFusedChunk> weights;
    Diagonal<kFusedChunk / 16> diagonal;
    typename FusedFactors::BasicWyFactors::LowHalfOfT t_low;
  };
  FusedChunk chunk;
  ptx::Mbarrier announced, loaded, gated, built, consumed, stored;

  QDELTA_DEVICE void init_barriers(int consumer_warps) {
    announced.init(1);
    loaded.init(1);
    gated.init(kWarp);
    built.init(kWarp);
    consumed.init(consumer_warps * kWarp);
    stored.init(kWarp);
  }
};
static_assert(sizeof(FusedFactors<true>) <= 8192, "seven stages of 128 × 128 have to fit an SM");

template <class T, int kPanels, bool kPerKey>
using FusedStage = ScanStage<T, kPanels, FusedFactors<kPerKey>>;

/// Waits for a stage's chunk, and returns its job, which is negative if there is none.
template <class Stage>
QDELTA_DEVICE int announced_job(const Stage& stage) {
  stage.wy().announced.wait(stage.phase);
  return warp_uniform(stage.wy().chunk.job);
}

/// For the `warp`-th of `kWarps`: calls `work()` on every `kWarps`-th chunk, and then arrives at
/// `kDone`. Only announcements come in order, so it is those that keep a warp in the right phase.
template <int kWarps, auto kDone, class Stage, class Work>
QDELTA_DEVICE void take_turns(Stage& stage, int warp, Work work) {
  for (stage.advance(warp); announced_job(stage) >= 0; stage.advance(kWarps)) {
    work();
    (stage.wy().*kDone).arrive();
    __syncwarp();
  }
}

}  // namespace qdelta::detail::gpu
