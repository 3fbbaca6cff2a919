// Every size and threshold that was chosen by measurement, and how a call is cut into blocks.
#pragma once

#include <initializer_list>

#include "qdelta/core/config.hpp"
#include "qdelta/cuda/arch/architecture.hpp"

namespace qdelta::detail::gpu {

/// Tokens per chunk on tensor cores.
inline constexpr int kChunk = 64;
/// The same for the fused kernel, and its largest K.
inline constexpr int kFusedChunk = 32;
inline constexpr int kMaxFusedKeys = 128;
/// The same for the kernels in f32 and f64. Their scan has up to this many consumer warps in a
/// block, since more would spill registers, and this many keys in each.
inline constexpr int kPreciseChunk = 16;
inline constexpr int kPreciseWarps = 8;
inline constexpr int kPreciseKeys = 32;
/// The columns of a panel in shared memory, and the columns of S that a warpgroup holds.
inline constexpr int kPanel = 64;
/// The columns of S that one warp holds.
inline constexpr int kWarpColumns = 16;
/// The largest K whose state fits in registers.
inline constexpr int kMaxKeys = 256;
/// Shorter sequences take the token loop.
inline constexpr Index kShortestChunked = 16;
/// The most stages of a pipeline in shared memory.
inline constexpr int kMaxStages = 4;
inline constexpr int kMaxFusedStages = 10;
/// For sequences that are no longer than this on average, the fused kernel gives up stages for
/// buffers of states. It fetches the next state this many chunks before the end of a sequence.
inline constexpr Index kMaxBufferedTokens = 320;
inline constexpr int kStateFetchLead = 2;
/// Snapshots that are no further apart than this leave through those buffers.
inline constexpr Index kMaxBufferedSnapshotTokens = 256;
/// The largest K of the decode kernel, and its warps per block for each layout of the state.
inline constexpr int kMaxDecodeKeys = 128;
inline constexpr int kDecodeWarpsKv = 2;
inline constexpr int kDecodeWarpsVk = 1;
/// Groups of four columns of S in one of those warps.
inline constexpr int kDecodeSideKv = 4;
inline constexpr int kDecodeSideVk = 2;
inline constexpr int kDecodeSideVk16Bits = 4;
/// The warps of 16 columns that have to fit an SM. Per-key decay would spill with 128 registers.
inline constexpr int kDecodeSmWarps = 16;
inline constexpr int kPerKeyDecodeSmWarps = 12;
/// Its wide form takes calls with this many groups of 16 columns for each SM.
inline constexpr Index kWideDecodeGroups = 48;
/// With 16-bit states, a warp of that kernel prefetches this far ahead. Four times as much is
/// evicted from L2 before it is used.
inline constexpr Index kDecodeAheadBytes = Index{4} << 20;
/// Warps per block of the decode kernel that takes several tokens at once, and the most groups of
/// 16 columns that one of them takes in turn. The rows of a K-first state have to be read together.
inline constexpr int kDecodeMmaWarpsKv = 4;
inline constexpr int kDecodeMmaWarpsVk = 1;
inline constexpr int kDecodeMmaGroupsKv = 1;
inline constexpr int kDecodeMmaGroupsVk = 4;
/// The warps of that kernel that have to fit an SM, which limits their registers.
inline constexpr int kDecodeMmaSmWarps = 12;
/// Warps per block of the token loop.
inline constexpr int kStepWarps = 2;
/// T = (I + A)⁻¹ is kept to twice the precision in a chunk where the squares off its diagonal sum
/// to more than this for each token.
inline constexpr float kIllConditioned = 0.5F;
/// Warps per block of the kernel that prepares the WY factors.
inline constexpr int kPrepareWarps = 4;

/// The most segments into which the context-parallel scan cuts a sequence.
inline constexpr Index kMaxSegments = 64;
/// The columns of S in a block of the kernel that applies their maps.
inline constexpr int kSegmentScanColumns = 8;
/// Segments slow the fused kernel even if no packed sequence turns out to need them, so they have
/// to promise this gain.
inline constexpr double kPackedSegmentGain = 1.6;

/// Of the fused kernel on an H200, for 64 tokens. With per-key decay or shifted runs, the builders
/// set the pace.
inline constexpr ScanCosts kFusedCosts{
    .microseconds = 1.69, .paired_chunk = 1.48, .block = 2, .segment_map = 1.7};
inline constexpr ScanCosts kFusedPerKeyCosts{
    .microseconds = 4.5, .paired_chunk = 1.22, .block = 1.2, .segment_map = 0.65};
inline constexpr ScanCosts kFusedShiftedCosts{
    .microseconds = 3, .paired_chunk = 1.35, .block = 1.1, .segment_map = 1};
/// The microseconds that an SM spends on the first of two passes, for each chunk and head.
inline constexpr double kFirstPass = 2.2;
inline constexpr double kPerKeyFirstPass = 7;
/// The microseconds that the GPU spends on copying an element of an input.
inline constexpr double kCopyPerElement = 1e-6;

/// A backward pass sums dq and dk over at least this many heads in registers, if they share q and
/// k.
inline constexpr Index kFewestSummedHeads = 4;

/// The backward pass of linear attention has a kernel of its own, which needs a state for every so
/// many SMs.
inline constexpr Index kMultiprocessorsPerLinearState = 2;

/// Into how many equal groups, up to `most`, it divides such heads to keep more SMs busy.
inline Index plan_head_groups(Index heads, Index most) {
  Index groups = max_of(min_of(most, heads / kFewestSummedHeads), 1);
  while (heads % groups != 0) --groups;
  return groups;
}

/// How much of the state scan a GPU can run at once.
struct Capacity {
  int multiprocessors;
  int warpgroups;  ///< per block
  ScanCosts costs;
};

/// The first `paired` states get blocks of two warpgroups, and the others blocks of one.
struct ScanBlocks {
  Index paired;
  double time;
};

/// The fastest way to scan `states`, each `panels` wide, over `chunks`. With `mixed`, when the last
/// wave would leave SMs idle, its blocks may use one warpgroup instead of two.
inline ScanBlocks plan_scan_blocks(const Capacity& gpu, Index states, Index panels, Index chunks,
                                   bool mixed = false) {
  const Index pairs = ceil_div(panels, 2);
  const auto with = [&](Index paired) {
    const auto time = [&](Index blocks, double per_chunk) {
      return double(ceil_div(blocks, gpu.multiprocessors)) *
             (double(chunks) * per_chunk + gpu.costs.block);
    };
    return ScanBlocks{
        paired, time(paired * pairs, gpu.costs.paired_chunk) + time((states - paired) * panels, 1)};
  };
  ScanBlocks best = with(0);
  const Index whole_waves = states * pairs / gpu.multiprocessors * gpu.multiprocessors / pairs;
  for (const Index paired : {states, mixed ? whole_waves : states}) {
    if (gpu.warpgroups > 1 && with(paired).time < best.time) best = with(paired);
  }
  return best;
}

struct Segments {
  Index count;
  double time;
};

/// Into how many segments the context-parallel scan cuts each sequence. Cutting costs a second scan
/// of `map_panels`, so it pays only where most SMs would otherwise be idle.
inline Segments plan_segments(const Capacity& gpu, Index states, Index map_panels,
                              Index value_panels, Index chunks) {
  Segments best{1, plan_scan_blocks(gpu, states, value_panels, chunks).time};
  const Index map_blocks = states * value_panels * kPanel / kSegmentScanColumns;
  const double waves = double(max_of(map_blocks, gpu.multiprocessors)) / gpu.multiprocessors;
  for (Index count = 2; count <= min_of(kMaxSegments, gpu.multiprocessors / states); ++count) {
    const Index each = ceil_div(chunks, count);
    const double time = plan_scan_blocks(gpu, states * (count - 1), map_panels, each).time +
                        gpu.costs.block + gpu.costs.segment_map * waves * double(count - 1) +
                        plan_scan_blocks(gpu, states * count, value_panels, each).time;
    if (time < best.time) best = {count, time};
  }
  return best;
}

}  // namespace qdelta::detail::gpu
