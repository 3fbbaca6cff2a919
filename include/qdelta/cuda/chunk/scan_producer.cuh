// The work of a block of the state scan, the stages of its pipeline, and its producer warp.
#pragma once

#include <array>

#include "qdelta/cuda/chunk/plan.cuh"
#include "qdelta/cuda/common/heads.cuh"
#include "qdelta/cuda/tile/pipeline.cuh"
#include "qdelta/cuda/tile/tile_loader.cuh"

namespace qdelta::detail::gpu {

/// One launch of the state scan.
struct ScanConfig {
  TmaVectors vectors;
  TmaTensor<const void> v;
  TmaTensor<void> out;
  bool x_is_k;
  bool maps;               ///< computes each segment's M and N, and no outputs
  int panels;              ///< of each state
  unsigned paired_states;  ///< the first states get blocks of two warpgroups
  Pipeline pipeline;
  bool transposes;  ///< whether an input of the fused kernel has time innermost
  /// The first so many jobs of the fused kernel become two of one warpgroup each, if their sequence
  /// has `long_tokens` or more.
  unsigned halved_blocks;
  Index long_tokens;

  [[nodiscard]] QDELTA_INLINE unsigned pairs() const { return (panels + 1) / 2; }
  [[nodiscard]] QDELTA_INLINE unsigned paired_blocks() const { return paired_states * pairs(); }
  [[nodiscard]] QDELTA_INLINE int warpgroups(unsigned block) const {
    return block < paired_blocks() ? 2 : 1;
  }
  [[nodiscard]] QDELTA_INLINE Index blocks(const Problem& p, const Plan& plan) const {
    return paired_blocks() + (plan.segments.count * p.shape.value_heads - paired_states) * panels;
  }

  /// With `mixed`, some blocks may have two warpgroups and others one.
  void pair_states(const Problem& p, const Plan& plan, const Capacity& gpu, bool mixed) {
    const Index segments = plan.segments.count - (maps ? p.cu_seqlens ? 1 : p.shape.sequences : 0);
    const Index paired =
        plan_scan_blocks(gpu, plan.scans * segments * p.shape.value_heads, panels,
                         ceil_div(min_of(plan.segments.tokens, p.shape.tokens), kChunk), mixed)
            .paired;
    const Index states = plan.segments.count * p.shape.value_heads;
    paired_states = static_cast<unsigned>(mixed || paired == 0 ? paired : states);
  }

  /// Only the device knows whether a packed sequence is so long that SMs would idle until it ends.
  /// There are SMs for both halves of all that are, and they come first in the table.
  void halve_long_jobs(const Problem& p, const Plan& plan, const Gpu& gpu) {
    const Index each = p.shape.value_heads * pairs();
    long_tokens = ceil_div(2 * each * p.shape.tokens, gpu.multiprocessors);
    halved_blocks =
        static_cast<unsigned>(each * min_of(p.shape.tokens / long_tokens, plan.segments.count));
  }
};

/// All but the pairs and the pipeline.
inline ScanConfig describe_scan(const Queue& queue, const Problem& p, const Plan& plan,
                                const std::array<View, 3>& x_q_k, bool maps) {
  const auto mapped = [&](const auto& tensor) {
    return with_tensor_map(queue, p, tensor, static_cast<int>(plan.chunks.tokens));
  };
  return {.vectors = {mapped(x_q_k[0]), mapped(x_q_k[1]), mapped(x_q_k[2])},
          .v = mapped(p.v),
          .out = mapped(p.out),
          .x_is_k = !p.x && p.decay != Decay::per_key,
          .maps = maps,
          .panels = plan.value_panels + (maps ? plan.key_panels : 0)};
}

/// The parameters of one scan.
struct ScanCall {
  Problem p;
  Plan plan;
  ScanConfig config;

  [[nodiscard]] Grid grid() const {
    return {plan.scans * config.blocks(p, plan), (1 + config.warpgroups(0)) * kWarpgroup,
            config.pipeline.bytes()};
  }
};

/// What one block does: some columns of one head, over one segment.
template <ScanKind kKind>
struct ScanJob {
  static constexpr bool kReversed = kKind == ScanKind::reverse;
  static constexpr bool kChunksReversed = kReversed || kKind == ScanKind::map;
  ChunkIndex entry;  ///< its index counts segments in the order of the scan
  Sequence whole, segment;
  int chunks;  ///< in the segment
  int head;
  int first_column;
  int warpgroups;

  /// Returns whether the block has anything to do.
  QDELTA_DEVICE bool find(const Problem& p, const Plan& plan, const ScanConfig& config,
                          unsigned block) {
    const auto value_heads = static_cast<unsigned>(p.shape.value_heads);
    warpgroups = config.warpgroups(block);
    const bool paired = warpgroups == 2;
    const unsigned number = paired ? block : block - config.paired_blocks();
    const unsigned each = paired ? config.pairs() : config.panels;
    const unsigned state = number / each + (paired ? 0 : config.paired_states);
    entry = plan.segments.at(p, state / value_heads);
    if (entry.sequence < 0) return false;
    whole = p.sequence(entry.sequence);
    const int segments = plan.segments.count_in(max_of(whole.length(), 1));
    segment = plan.segments.cut(whole, kReversed ? segments - 1 - entry.index : entry.index);
    chunks = plan.chunks.count_in(segment.length());
    head = static_cast<int>(state % value_heads);
    first_column = static_cast<int>(number % each) * warpgroups * kPanel;
    return plan.routing.chunked(p, entry.sequence) && !(config.maps && is_last());
  }

  [[nodiscard]] QDELTA_DEVICE bool is_last() const {
    return kReversed ? segment.begin == whole.begin : segment.end == whole.end;
  }
  /// The c-th in the order of the scan.
  [[nodiscard]] QDELTA_DEVICE Sequence chunk(const Plan& plan, int c) const {
    return plan.chunks.cut(segment, kChunksReversed ? chunks - 1 - c : c);
  }
  /// The first one's index in a [chunks, Hv] array, and the step to the next.
  [[nodiscard]] QDELTA_DEVICE int first_chunk_head(const Problem& p, const Plan& plan) const {
    const int before = plan.chunks.count_in(segment.begin - whole.begin);
    const int number = entry.first_chunk + before + (kChunksReversed ? chunks - 1 : 0);
    return number * static_cast<int>(p.shape.value_heads) + head;
  }
  QDELTA_DEVICE static int chunk_head_step(const Problem& p) {
    return static_cast<int>(kChunksReversed ? -p.shape.value_heads : p.shape.value_heads);
  }
};

/// A stage holds `Factors`; X and Q, panel by panel, so that they are one operand; K if that is not
/// X; and a panel of V for each warpgroup.
template <class T, int kPanels, class Factors = WyFactors>
struct ScanStage : PipelineStage {
  static constexpr int kFactorBytes = static_cast<int>(round_up(sizeof(Factors), 1024));
  static constexpr int kPanelStride = Factors::kTokens * kRowBytes;
  static constexpr int kTileBytes = kPanels * kPanelStride;
  const ScanConfig& config;

  QDELTA_DEVICE explicit ScanStage(const ScanConfig& config)
      : PipelineStage{config.pipeline}, config(config) {}

  [[nodiscard]] QDELTA_DEVICE Factors& wy() const { return *reinterpret_cast<Factors*>(base()); }
  [[nodiscard]] QDELTA_DEVICE Vectors<T> vectors() const {
    std::byte* const x = base() + kFactorBytes;
    const Tile<T> own_k{x + 2 * kTileBytes, kPanelStride};
    const Tile<T> first{x, 2 * kPanelStride};
    return {first, {x + kPanelStride, 2 * kPanelStride}, config.x_is_k ? first : own_k};
  }
  [[nodiscard]] QDELTA_DEVICE Tile<T> values(int warpgroup = 0) const {
    const int before = kFactorBytes + (config.x_is_k ? 2 : 3) * kTileBytes;
    return {base() + before + warpgroup * kPanelStride, kPanelStride};
  }
};

/// The size of such a stage.
template <class Factors>
int stage_bytes(const Problem& p, int warpgroups) {
  const int tiles = p.x || p.decay == Decay::per_key ? 3 : 2;
  const Index panels = tiles * ceil_div(p.shape.key_dim, kPanel) + warpgroups;
  return static_cast<int>(round_up(sizeof(Factors), 1024) + panels * Factors::kTokens * kRowBytes);
}

/// The most panels of M, and of N, that `map_scan_kernel` has registers for.
inline constexpr int kMapPanels = 2;

using ScanLoader = TileLoader<kWarpgroup>;

/// Whenever the consumers release a stage, stores its outputs and loads a later chunk into it.
template <class T, int kPanels, ScanKind kKind>
QDELTA_DEVICE void produce_chunks(const Problem& p, const Plan& plan, const ScanConfig& config,
                                  const ScanJob<kKind>& job) {
  if (!runs_tile_loader<kWarpgroup>()) return;
  Heads heads(p, job.head, plan.member);
  if (p.decay == Decay::per_key) heads.x = heads.query = heads.key = job.head;
  ScanStage<T, kPanels> stage{config};
  const auto store_outputs_before = [&](int c) {
    if (c < config.pipeline.stages || config.maps || kKind == ScanKind::additive) return;
    const Sequence chunk = job.chunk(plan, c - config.pipeline.stages);
    ScanLoader::store(stage.values(), config.out,
                      {chunk, heads.out, job.first_column, job.warpgroups});
  };
  int chunk_head = job.first_chunk_head(p, plan);
  for (int c = 0; c < job.chunks; ++c, chunk_head += job.chunk_head_step(p)) {
    const Sequence chunk = job.chunk(plan, c);
    produce<kWarpgroup>(stage, [&](ScanLoader& loader) {
      store_outputs_before(c);
      const Vectors<T> vectors = stage.vectors();
      loader.load(vectors.k, config.vectors.k, {chunk, heads.key, 0, kPanels});
      if constexpr (kKind == ScanKind::additive) {
        loader.load(stage.wy().write_weight, plan.wy(chunk_head).write_weight,
                    plan.wy_bytes - static_cast<int>(offsetof(WyFactors, write_weight)));
      } else {
        loader.load(&stage.wy(), &plan.wy(chunk_head), plan.wy_bytes);
        if (kKind != ScanKind::map || p.lambda) {
          loader.load(vectors.q, config.vectors.q, {chunk, heads.query, 0, kPanels});
        }
        if (!config.x_is_k) loader.load(vectors.x, config.vectors.x, {chunk, heads.x, 0, kPanels});
      }
      loader.wait_for_stores();
      // The columns of M lie past the end of V, so they get the zeros that they need.
      loader.load(stage.values(), config.v,
                  kKind == ScanKind::map
                      ? TileCoordinates{chunk, job.head, 0, kMapPanels}
                      : TileCoordinates{chunk, job.head, job.first_column, job.warpgroups});
    });
  }
  for (int c = job.chunks; c < job.chunks + config.pipeline.stages; ++c, stage.advance()) {
    acquire(stage);
    store_outputs_before(c);
  }
  ScanLoader::wait_for_stores();
}

}  // namespace qdelta::detail::gpu
