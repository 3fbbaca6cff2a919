// With time innermost, each column of q, k and v is a run of tokens. Unless 8 divides the length,
// those runs start anywhere, and TMA moves only what is aligned to 16 bytes. But every eighth run
// is shifted alike. So the fused kernel loads the aligned tokens that cover a chunk, in a box for
// each of the eight shifts, and a builder warp then shifts and transposes them.
#pragma once

#include "qdelta/cuda/chunk/fused_stage.cuh"

namespace qdelta::detail::gpu {

/// Of one tensor, the first, second, … or eighth run in each group of eight.
struct ShiftedBox {
  static constexpr int kTokens = kFusedChunk + 8;
  static constexpr int kGroups = 2 * kPanel / 8;

  Word words[kGroups][kTokens / 2];
};

/// For a call that `loads_shifted`. The second axis of the map has the groups. The first reaches
/// all else, from the start of the 16 bytes in which the tensor begins.
inline TmaTensor<const void> describe_shifted_runs(const View& tensor, int panels) {
  const Dims& s = tensor.shape;
  const auto skipped = static_cast<Index>(reinterpret_cast<std::uintptr_t>(tensor.data) / 2 % 8);
  const auto span = static_cast<cuuint64_t>(skipped + tensor.offset(s[0] - 1, s[1], s[2] - 1, 7));
  const int groups = panels * kPanel / 8;
  const CUtensorMap map =
      encode_tensor_map(CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_SWIZZLE_NONE,
                        static_cast<const std::uint16_t*>(tensor.data) - skipped,
                        {span, static_cast<cuuint64_t>(s[3] / 8), 1, 1, 1},
                        {static_cast<cuuint64_t>(16 * tensor.strides[3]), 16, 16, 16},
                        {ShiftedBox::kTokens, static_cast<cuuint32_t>(groups), 1, 1, 1});
  return {.map = map, .view = tensor, .rows = groups};
}

/// The boxes of k, q and v in one stage. They take the place of the tiles, in an order in which
/// those of one tensor overwrite no box of the next. The last few take the place of T and P.
template <class T, int kPanels>
class ShiftedRuns {
  static constexpr int kGap = 2048, kBoxesOverTiles = 21;
  using Stage = FusedStage<T, kPanels, false>;

 public:
  static constexpr int kStageBytes = static_cast<int>(
      round_up(Stage::kFactorBytes + kGap + kBoxesOverTiles * sizeof(ShiftedBox), 1024));

  QDELTA_DEVICE explicit ShiftedRuns(const Stage& stage) : stage_(stage) {}

  /// By one thread.
  QDELTA_DEVICE void load(const Sequence& chunk, const Heads& heads, int first_column) const {
    FusedFactors<false>& wy = stage_.wy();
    int bytes = 0;
#pragma unroll 1
    for (int i = 0; i < 3; ++i) {
      const TmaTensor<const void>& from = tensor(i);
      const auto stride = [&](int axis) { return static_cast<int>(from.view.strides[axis]); };
      const int first = static_cast<int>(reinterpret_cast<std::uintptr_t>(from.view.data) / 2 % 8) +
                        static_cast<int>(chunk.row) * stride(0) + static_cast<int>(chunk.begin) +
                        of(i, heads.key, heads.query, heads.value) * stride(2);
      const int group = of(i, 0, 0, first_column / 8);
#pragma unroll 2
      for (int run = 0; run < 8; ++run) {
        ptx::tma_load(&box(i, run), from.map, {(first + run * stride(3)) & ~7, group, 0, 0, 0},
                      wy.loaded);
      }
      wy.chunk.shifts[i] = first % 8;
      bytes += 8 * from.rows * 2 * ShiftedBox::kTokens;
    }
    wy.loaded.arrive_expect_tx(bytes);
  }

  /// By one warp, into the tiles.
  QDELTA_DEVICE void transpose() const {
#pragma unroll 1
    for (int i = 0; i < 3; ++i) {
      transpose(i, of(i, stage_.vectors().x, stage_.vectors().q, stage_.values()));
    }
  }

 private:
  static constexpr int kGroups = ShiftedBox::kGroups;
  static_assert((24 - kBoxesOverTiles) * sizeof(ShiftedBox) <=
                sizeof(FusedFactors<false>::triangles));

  template <class Any>
  QDELTA_DEVICE static Any of(int i, Any k, Any q, Any v) {
    return i == 0 ? k : (i == 1 ? q : v);
  }
  [[nodiscard]] QDELTA_DEVICE const TmaTensor<const void>& tensor(int i) const {
    const ScanConfig& config = stage_.config;
    return *of(i, &config.vectors.k, &config.vectors.q, &config.v);
  }
  [[nodiscard]] QDELTA_DEVICE ShiftedBox& box(int i, int run) const {
    const int number = 8 * i + run;
    const bool over_tiles = number < kBoxesOverTiles;
    std::byte* const first = over_tiles ? stage_.vectors().x.base + kGap : stage_.wy().triangles;
    return reinterpret_cast<ShiftedBox*>(first)[over_tiles ? number : number - kBoxesOverTiles];
  }

  /// A lane takes eight tokens of one run in each group. It starts at a pair of them that keeps the
  /// stores free of bank conflicts.
  QDELTA_DEVICE void transpose(int i, Tile<T> tile) const {
    const FusedChunk& chunk = stage_.wy().chunk;
    const int groups = tensor(i).rows;
    const int run = lane_id() / 4, part = lane_id() % 4;
    const int shift = (chunk.shifts[i] + run * static_cast<int>(tensor(i).view.strides[3])) & 7;
    const Word* const own = &box(i, run).words[0][shift / 2 + 4 * part];
    Word pairs[kGroups][4];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group == kGroups / 2 && groups == group) break;
      const auto word = [&](int w) { return own[group * ShiftedBox::kTokens / 2 + w]; };
      const Word rotated[] = {word(part), word((part + 1) % 4), word((part + 2) % 4),
                              word((part + 3) % 4)};
      const Word last = word(4);
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const Word next = part + w == 3 ? last : rotated[(w + 1) % 4];
        pairs[group][w] = __funnelshift_r(rotated[w], next, 16 * shift);
      }
    }
    __syncwarp();
    const int source = lane_id() % 8 / 2;  // the part whose token this lane gives the address of
    const int token = 8 * source + (lane_id() / 8 + source) % 4 * 2 + lane_id() % 2;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group == kGroups / 2 && groups == group) break;
      ptx::stmatrix_trans(pairs[group], tile.at(0, 8 * group, token, 0));
    }
    __syncwarp();
    // What follows the last token belongs to other runs.
#pragma unroll 1
    for (int group = 0; lane_id() >= chunk.tokens.length() && group < groups; ++group) {
      *reinterpret_cast<uint4*>(tile.at(0, 8 * group, lane_id(), 0)) = {};
    }
    __syncwarp();
  }

  const Stage& stage_;
};

}  // namespace qdelta::detail::gpu
