// The builder warps of the fused kernel, which compute a chunk's WY factors within its stage.
#pragma once

#include "qdelta/cuda/chunk/shifted_runs.cuh"
#include "qdelta/cuda/chunk/staged_gates.cuh"
#include "qdelta/cuda/chunk/subchunk_decay.cuh"
#include "qdelta/cuda/chunk/wy_builder.cuh"

namespace qdelta::detail::gpu {

/// The Gram matrices of a chunk's two subchunks with per-key decay. It also leaves Γ x, Γ q and K̂
/// in the tiles of `out`.
template <class T>
struct TwoSubchunks {
  StagedGates gates;
  Vectors<T> in, out;
  float* gamma;
  OwnGram own[2]{};
  Block xk{}, qk{};  ///< of the second with the first

  template <int kKeys>
  QDELTA_DEVICE Gram<2> run(GramWeights<kFusedChunk>& weights) {
#pragma unroll 1
    for (int key = 0;; key += 16) {
      LogDecays g[2];
      key = add_mild_keys<kKeys>(key, g);
      if (key >= kKeys) break;
      add_keys(key, g[0], g[1]);
    }
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      own[b].qq.put(weights.q_norm + 16 * b);
      own[b].kk.put(weights.k_norm + 16 * b);
    }
    return {{own[0].xk, xk, own[1].xk}, {own[0].whole_qk(), qk, own[1].whole_qk()}};
  }

 private:
  /// Stops at the first block whose decay is not mild, and returns its key and its `g`. In a loop
  /// of its own, this path is spared the registers that the slower one spills.
  template <int kKeys>
  QDELTA_DEVICE int add_mild_keys(int key, LogDecays (&g)[2]) {
#pragma unroll 1
    for (; key < kKeys; key += 16) {
      gates.take(key, g);
      const AnchoredDecay first(g[0]), second(g[1]);
      if (!in_all_lanes(first.is_mild<T>() & second.is_mild<T>())) break;
      add_keys(key, first, second);
    }
    return key;
  }

  template <class Decay>
  QDELTA_DEVICE void add_keys(int key, const Decay& of_first, const Decay& of_second) {
    Subchunk<T> first(in, 0, key, of_first, own[0]);
    first.decay_readers(first.before);
    first.store_readers(out, 0, key);
    const Block first_keys = first.k * first.after;
    Subchunk<T> second(in, 16, key, of_second, own[1]);
    second.multiply(Fragment<T>(first_keys * second.before), true, xk, qk);
    second.decay_readers(first.total * second.before);
    second.store_readers(out, 16, key);
    out.k.store(0, key, Fragment<T>(first_keys * second.total));
    out.k.store(16, key, Fragment<T>(second.k * second.after));
    put_keys(first.total * second.total, gamma + key);
  }
};

/// Puts the vectors that arrived with time innermost into rows.
template <class T, int kPanels, bool kPerKey>
QDELTA_DEVICE void transpose_inputs(const FusedStage<T, kPanels, kPerKey>& stage) {
  static_assert(kFusedChunk == 32);
  const auto transpose = [](Tile<T> tile, const TmaTensor<const void>& tensor, int panels) {
#pragma unroll 1
    for (int panel = 0; tensor.transposed && panel < panels; ++panel) tile.transpose_panel(panel);
  };
  const ScanConfig& config = stage.config;
  const Vectors<T> vectors = stage.vectors();
  transpose(vectors.x, config.vectors.x, kPanels);
  transpose(vectors.q, config.vectors.q, kPanels);
  transpose(vectors.k, config.vectors.k, kPanels);
  transpose(stage.values(), config.v, config.warpgroups(0));
}

template <FusedForm kForm, class T, int kPanels, bool kPerKey>
QDELTA_DEVICE void build_factors(const Problem& p, const FusedStage<T, kPanels, kPerKey>& stage) {
  constexpr int kKeys = kPanels * kPanel;
  FusedFactors<kPerKey>& wy = stage.wy();
  const Vectors<T> vectors = stage.vectors();
  const auto wait_for_vectors = [&] {
    wy.loaded.wait(stage.phase);
    if constexpr (kForm == FusedForm::shifted) {
      ShiftedRuns<T, kPanels>(stage).transpose();
    } else if (stage.config.transposes) {
      transpose_inputs<T, kPanels, kPerKey>(stage);
    }
  };
  WyBuilder<T, FusedFactors<kPerKey>, kPerKey> builder(p, wy.weights, wy.triangles);
  if constexpr (kPerKey) {
    const Vectors<T> raw{p.x ? vectors.x : vectors.k, vectors.q, vectors.k};
    // The room of T and P is free until the Gram matrices are complete.
    const StagedGates gates(p, wy.chunk.tokens, wy.chunk.head, wy.triangles);
    wait_for_vectors();
    builder.gram() = TwoSubchunks<T>{gates, raw, vectors, wy.gamma}.template run<kKeys>(wy.weights);
  } else {
    wait_for_vectors();
    builder.template add_keys<kKeys>(vectors, true);
  }
  wy.gated.wait(stage.phase);
  builder.finish(static_cast<int>(wy.chunk.tokens.length()), wy.diagonal, wy, wy.t_low);
  ptx::fence_async_proxy();
}

}  // namespace qdelta::detail::gpu
