// Every size and threshold that was chosen by measurement, and how a call is cut into blocks.
#pragma once

#include <initializer_list>

#include "qdelta/core/config.hpp"

namespace qdelta::detail::gpu {

/// Tokens per chunk.
inline constexpr int kChunk = 64;
/// The columns of a panel in shared memory, and the columns of S that a warpgroup holds.
inline constexpr int kPanel = 64;
/// The largest K whose state fits in registers.
inline constexpr int kMaxKeys = 256;
/// Shorter sequences take the token loop.
inline constexpr Index kShortestChunked = 16;
/// The most chunks that a sweep holds in shared memory.
inline constexpr int kMaxStages = 4;
/// The largest K of the decode kernel, and its warps per block for each layout of the state.
inline constexpr int kMaxDecodeKeys = 128;
inline constexpr int kDecodeWarpsKv = 2;
inline constexpr int kDecodeWarpsVk = 1;
/// Groups of four columns of S in one of those warps.
inline constexpr int kDecodeSideKv = 4;
inline constexpr int kDecodeSideVk = 2;
/// Warps per block of the token loop.
inline constexpr int kStepWarps = 2;
/// T is kept to twice the precision where its rows' squares, off the diagonal, average more.
inline constexpr float kIllConditioned = 0.5F;
/// Warps per block of the first pass.
inline constexpr int kPrepareWarps = 4;

/// Times, in units of one chunk's by a warpgroup that has a multiprocessor to itself.
struct Costs {
  double paired_chunk = 1.5;  ///< a chunk by two warpgroups that share one
  double sweep = 8;           ///< starting and ending a block
  double compose = 3;         ///< applying one segment's map
};
inline constexpr Costs kCosts;
inline constexpr Index kMaxSegments = 64;

/// What a sweep can run at once.
struct Capacity {
  int multiprocessors;
  int warpgroups;  ///< per block
};

/// The first `paired` states get blocks of two warpgroups, and the others blocks of one.
struct Sweep {
  Index paired;
  double time;
};

/// The fastest way to take `states`, each `panels` wide, over `chunks`. With `mixed`, pairs that
/// would only partly fill the last wave may be split up.
inline Sweep plan_sweep(const Capacity& gpu, Index states, Index panels, Index chunks,
                        bool mixed = false) {
  const Index pairs = ceil_div(panels, 2);
  const auto with = [&](Index paired) {
    const auto time = [&](Index blocks, double per_chunk) {
      return double(ceil_div(blocks, gpu.multiprocessors)) *
             (double(chunks) * per_chunk + kCosts.sweep);
    };
    return Sweep{paired,
                 time(paired * pairs, kCosts.paired_chunk) + time((states - paired) * panels, 1)};
  };
  Sweep best = with(0);
  const Index whole_waves = states * pairs / gpu.multiprocessors * gpu.multiprocessors / pairs;
  for (const Index paired : {states, mixed ? whole_waves : states}) {
    if (gpu.warpgroups > 1 && with(paired).time < best.time) best = with(paired);
  }
  return best;
}

/// Into how many segments to cut each sequence. Cutting costs a second sweep, K columns wider,
/// so it pays only where the GPU would otherwise stand mostly idle.
inline Index plan_segments(const Capacity& gpu, Index states, Index key_panels, Index value_panels,
                           Index chunks) {
  Index best = 1;
  double least = plan_sweep(gpu, states, value_panels, chunks).time;
  for (Index count = 2; count <= min_of(kMaxSegments, gpu.multiprocessors / states); ++count) {
    const Index each = ceil_div(chunks, count);
    const double time =
        plan_sweep(gpu, states * (count - 1), value_panels + key_panels, each).time + kCosts.sweep +
        kCosts.compose * double(count - 1) +
        plan_sweep(gpu, states * count, value_panels, each).time;
    if (time >= least) continue;
    best = count;
    least = time;
  }
  return best;
}

}  // namespace qdelta::detail::gpu
