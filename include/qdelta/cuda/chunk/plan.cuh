// The sizes and the workspace that the kernels of a chunked call share.
#pragma once

#include "qdelta/cuda/chunk/wy_factors.cuh"
#include "qdelta/cuda/common/chunk_indices.cuh"

namespace qdelta::detail::gpu {

/// A backward pass replays the states, and scans their gradients in reverse. The replay of a rule
/// that does not erase is additive. `map` finds the affine map of a segment.
enum class ScanKind : int { forward, replay, additive, reverse, map };

struct Plan {
  Routing routing;
  ChunkIndices chunks;
  ChunkIndices segments;
  int chunks_per_snapshot;
  int key_panels;
  int value_panels;
  int scans;          ///< that share a launch: 1 forward, 2 backward
  int member;         ///< of the group of query heads that read a state (GQA)
  bool keeps_states;  ///< only the last member writes states
  bool fused;         ///< one kernel does both passes, and needs none of their workspace

  int wy_bytes;
  std::byte* wy_factors;  ///< [chunks, Hv]
  LowHalfOfT* t_low;      ///< [chunks, Hv]
  ChunkScalars* scalars;  ///< [chunks, Hv], if a backward pass wants them
  /// If a backward pass wants them, the state with which the scan enters each chunk: [chunks, Hv,
  /// value panels, key panels] of `FragmentTile`.
  std::byte* checkpoints;

  /// With per-key decay, Γ x, Γ q and K̂ stand in for x, q and k: [B, T, Hv, K].
  MutableView decayed_x, decayed_q, decayed_k;

  /// For each whole segment that another follows, S_out = M S_in + N: [segments, Hv, K, columns].
  /// The columns hold N, which S_out replaces; then M; then a first segment's S_in.
  MutableView maps;

  [[nodiscard]] QDELTA_DEVICE int map_column() const { return kPanel * value_panels; }
  [[nodiscard]] QDELTA_DEVICE int entry_column() const {
    return kPanel * (value_panels + key_panels);
  }
  /// Whole segments do not overlap, so where they start numbers them.
  [[nodiscard]] QDELTA_DEVICE Index map_of(const Problem& p, const Sequence& whole,
                                           int index) const {
    return (whole.row * p.shape.tokens + whole.begin) / segments.tokens + index;
  }
  [[nodiscard]] QDELTA_DEVICE WyFactors& wy(Index chunk_head) const {
    return *reinterpret_cast<WyFactors*>(wy_factors + chunk_head * wy_bytes);
  }
  [[nodiscard]] QDELTA_DEVICE std::byte* checkpoint(Index chunk_head, int value_panel) const {
    return checkpoints + (chunk_head * value_panels + value_panel) * key_panels * kPanelBytes;
  }
};

}  // namespace qdelta::detail::gpu
