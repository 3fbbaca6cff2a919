// The builder warps of the fused kernel, which compute a chunk's WY factors within its stage.
#pragma once

#include "qdelta/cuda/chunk/fused_stage.cuh"
#include "qdelta/cuda/chunk/subchunk_decay.cuh"
#include "qdelta/cuda/chunk/wy_builder.cuh"

namespace qdelta::detail::gpu {

/// The Gram matrices of a chunk's two subchunks with per-key decay. It also leaves Γ x, Γ q and K̂
/// in the tiles of `out`.
template <class T>
struct TwoSubchunks {
  KeyGates gates;
  Vectors<T> in, out;
  float* gamma;
  KeyGates::Fetched fetched[2]{};
  OwnGram own[2]{};
  Block xk{}, qk{};  ///< of the second with the first

  template <int kKeys>
  QDELTA_DEVICE Gram<2> run(GramWeights<kFusedChunk>& weights) {
    fetch(0);
#pragma unroll 1
    for (int key = 0; key < kKeys; key += 16) {
      const LogDecays g[] = {gates.convert<true>(fetched[0], 0, key),
                             gates.convert<true>(fetched[1], 1, key)};
      fetch(key + 16);
      const AnchoredDecay first(g[0]), second(g[1]);
      if (__builtin_expect(in_all_lanes(first.is_mild<T>() & second.is_mild<T>()), true)) {
        add_keys(key, first, second);
      } else {
        add_keys(key, g[0], g[1]);
      }
    }
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      own[b].qq.put(weights.q_norm + 16 * b);
      own[b].kk.put(weights.k_norm + 16 * b);
    }
    return {{own[0].xk, xk, own[1].xk}, {own[0].whole_qk(), qk, own[1].whole_qk()}};
  }

 private:
  QDELTA_DEVICE void fetch(int key) {
    fetched[0] = gates.fetch_words(0, key);
    fetched[1] = gates.fetch_words(1, key);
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

template <class T, int kPanels, bool kPerKey>
QDELTA_DEVICE void build_factors(const Problem& p, const FusedStage<T, kPanels, kPerKey>& stage) {
  constexpr int kKeys = kPanels * kPanel;
  FusedFactors<kPerKey>& wy = stage.wy();
  const Vectors<T> vectors = stage.vectors();
  wy.loaded.wait(stage.phase);
  if (stage.config.transposes) transpose_inputs<T, kPanels, kPerKey>(stage);
  WyBuilder<T, FusedFactors<kPerKey>> builder(p, wy.weights, wy.triangles);
  if constexpr (kPerKey) {
    const Vectors<T> raw{p.x ? vectors.x : vectors.k, vectors.q, vectors.k};
    builder.gram() = TwoSubchunks<T>{{p, wy.chunk.tokens, wy.chunk.head}, raw, vectors, wy.gamma}
                         .template run<kKeys>(wy.weights);
  } else {
    builder.template add_keys<kKeys>(vectors, true);
  }
  builder.finish(static_cast<int>(wy.chunk.tokens.length()), wy.diagonal, wy, wy.t_low);
  ptx::fence_async_proxy();
}

}  // namespace qdelta::detail::gpu
