// Brings tensors whose rows are not aligned into a form that the tensor-core kernels can read.
#pragma once

#include <initializer_list>
#include <type_traits>
#include <utility>

#include "qdelta/cuda/tile/elements.cuh"
#include "qdelta/cuda/tile/tensor_map.cuh"

namespace qdelta::detail::gpu {

/// A copy between [B, T, H, D] views of 16-bit numbers with any strides.
struct Repack {
  View from;
  MutableView to;
  bool aligned;  ///< the rows of `to`
  Index blocks;
};
/// Those of one launch: the inputs and the output at most.
struct Repacks {
  Repack each[5];
};

/// This block's part of a copy: up to `kTokens` by `kColumns` of one head.
template <int kTokens, int kColumns>
struct RepackTile {
  const Repack* repack;
  Index row, first_token, head, first_column;
  int tokens, columns;

  static Index count(const Dims& s) {
    return s[0] * ceil_div(s[1], kTokens) * s[2] * ceil_div(s[3], kColumns);
  }

  QDELTA_DEVICE explicit RepackTile(const Repacks& repacks) : repack(repacks.each) {
    unsigned job = blockIdx.x;
    for (; job >= repack->blocks; ++repack) job -= static_cast<unsigned>(repack->blocks);
    const auto next = [&](Index size) {
      const unsigned index = job % static_cast<unsigned>(size);
      job /= static_cast<unsigned>(size);
      return Index{index};
    };
    const Dims& s = repack->from.shape;
    first_column = kColumns * next(ceil_div(s[3], kColumns));
    first_token = kTokens * next(ceil_div(s[1], kTokens));
    head = next(s[2]);
    row = job;
    tokens = static_cast<int>(min_of(s[1] - first_token, kTokens));
    columns = static_cast<int>(min_of(s[3] - first_column, kColumns));
  }

  [[nodiscard]] QDELTA_DEVICE Index offset(const View& tensor, int token, int column) const {
    return tensor.offset(row, first_token + token, head, first_column + column);
  }
};

/// From time innermost to aligned rows. A column's run of tokens may begin anywhere, so a block
/// loads the aligned 16-byte vectors that cover it.
template <int kThreads, int kTokens, int kColumns>
__global__ void __launch_bounds__(kThreads)
    transpose_kernel(const __grid_constant__ Repacks repacks) {
  constexpr int kVectors = kTokens / 8 + 1;  // odd, against bank conflicts
  constexpr int kGroups = kColumns / 8;
  __shared__ alignas(16) std::uint16_t runs[8][kGroups][8 * kVectors];
  const RepackTile<kTokens, kColumns> tile(repacks);
  const View& from = tile.repack->from;
  const MutableView& to = tile.repack->to;
  const auto* const corner = static_cast<const std::uint16_t*>(from.data) + tile.offset(from, 0, 0);
  const Index stride = from.strides[3];
  const auto skipped = [&](int column) {
    return static_cast<int>(reinterpret_cast<std::uintptr_t>(corner + column * stride) / 2 % 8);
  };
  ptx::wait_for_previous_grid();
#pragma unroll
  for (int first = 0; first < kColumns * kVectors; first += kThreads) {
    const int column = (first + threadIdx.x) / kVectors;
    const int at = (first + threadIdx.x) % kVectors * 8;
    const int token = at - skipped(column);
    if (column >= tile.columns || token >= tile.tokens) continue;
    std::uint16_t* const to_shared = &runs[column % 8][column / 8][at];
    const std::uint16_t* const vector = corner + column * stride + token;
    const Index left = from.shape[1] - tile.first_token - token;
    if (left >= 8) {
      ptx::cp_async(to_shared, vector);
      continue;
    }
#pragma unroll
    for (int i = 0; i < 7; ++i) to_shared[i] = i < left ? __ldcs(vector + i) : 0;  // the run's end
  }
  ptx::cp_async_wait_all();
  __syncthreads();
  const int group = threadIdx.x % kGroups;
  auto* const target = static_cast<std::uint16_t*>(to.data) + tile.offset(to, 0, 8 * group);
#pragma unroll
  for (int first = 0; first < kTokens; first += kThreads / kGroups) {
    const int token = first + threadIdx.x / kGroups;
    if (token >= tile.tokens || 8 * group >= tile.columns) break;
    const auto element = [&](int i) -> Bits { return runs[i][group][skipped(i) + token]; };
    const auto word = [&](int i) { return element(2 * i) | element(2 * i + 1) << 16; };
    *reinterpret_cast<uint4*>(target + token * to.strides[1]) = {word(0), word(1), word(2),
                                                                 word(3)};
  }
}

/// For any strides. A block takes its part through shared memory, so that both sides move in runs.
template <int kThreads, int kTokens, int kColumns>
__global__ void __launch_bounds__(kThreads) repack_kernel(const __grid_constant__ Repacks repacks) {
  __shared__ alignas(4) std::uint16_t tile[kTokens][kColumns + 2];  // padded against bank conflicts
  const RepackTile<kTokens, kColumns> part(repacks);
  const Repack* const repack = part.repack;
  const View& from = repack->from;
  const MutableView& to = repack->to;
  const int tokens = part.tokens, columns = part.columns;
  // Neighbouring threads go along the axis that is contiguous in the tensor.
  const auto along = [&]<bool kTime>(std::bool_constant<kTime>, const auto& tensor, auto move) {
    constexpr int kRun = kTime ? kTokens : kColumns;
    const auto inner = static_cast<int>(threadIdx.x % kRun);
    const auto outer = static_cast<int>(threadIdx.x / kRun);
    const int token = kTime ? inner : outer;
    const int column = kTime ? outer : inner;
    const Index first = part.offset(tensor, token, column);
    const Index step = tensor.strides[kTime ? 3 : 1];
    const int left = inner < (kTime ? tokens : columns) ? (kTime ? columns : tokens) - outer : 0;
#pragma unroll
    for (int i = 0; i < kTokens * kColumns / kRun; i += kThreads / kRun) {
      move(kTime ? tile[token][column + i] : tile[token + i][column], first + i * step, i < left);
    }
  };
  const auto for_each_element = [&](const auto& tensor, auto move) {
    tensor.strides[1] == 1 ? along(std::true_type{}, tensor, move)
                           : along(std::false_type{}, tensor, move);
  };
  const auto* source = static_cast<const std::uint16_t*>(from.data);
  auto* target = static_cast<std::uint16_t*>(to.data);
  ptx::wait_for_previous_grid();
  for_each_element(from, [&](std::uint16_t& shared, Index at, bool exists) {
    shared = exists ? __ldcs(source + at) : 0;
  });
  __syncthreads();
  if (!repack->aligned) {
    return for_each_element(to, [&](std::uint16_t shared, Index at, bool exists) {
      if (exists) target[at] = shared;
    });
  }
  constexpr int kVectors = kColumns / 8;
  const auto column = static_cast<int>(threadIdx.x % kVectors * 8);
  target += part.offset(to, 0, column);
  for (auto token = static_cast<int>(threadIdx.x / kVectors); token < tokens && column < columns;
       token += kThreads / kVectors) {
    const auto* words = reinterpret_cast<const Bits*>(&tile[token][column]);
    *reinterpret_cast<uint4*>(target + token * to.strides[1]) = {words[0], words[1], words[2],
                                                                 words[3]};
  }
}

/// Whether `transpose_kernel` can make a copy.
inline bool is_transposition(const View& from, const View& to) {
  return from.strides[1] == 1 && has_aligned_rows(to);
}

/// From the first of each pair to the second, unless either is absent or they are one tensor.
inline void launch_repacks(const Queue& queue, std::initializer_list<std::pair<View, View>> pairs) {
  constexpr int kThreads = 256, kLong = 128, kShort = 64;
  const auto launch_some = [&](auto* kernel, auto* count_tiles, bool transpositions) {
    Repacks repacks{};
    Repack* repack = repacks.each;
    Index blocks = 0;
    for (const auto& [from, to] : pairs) {
      if (!from || !to || from.data == to.data) continue;
      if (is_transposition(from, to) != transpositions) continue;
      *repack = {from, writable(to), has_aligned_rows(to), count_tiles(from.shape)};
      blocks += repack++->blocks;
    }
    launch(queue, kernel, {blocks, kThreads}, repacks);
  };
  launch_some(repack_kernel<kThreads, kShort, kLong>, RepackTile<kShort, kLong>::count, false);
  launch_some(transpose_kernel<kThreads, kLong, kShort>, RepackTile<kLong, kShort>::count, true);
}

inline void launch_repack(const Queue& queue, const View& from, const View& to) {
  launch_repacks(queue, {{from, to}});
}

inline bool needs_repack(const Problem& p, const View& tensor) {
  return tensor && (!has_aligned_rows(tensor) || (needs_window(p) && !can_window(tensor)));
}

/// The tensor itself, or space for a copy in the workspace if the tile loader cannot move it.
template <class Void>
BasicView<Void> aligned(const Problem& p, const BasicView<Void>& tensor, Arena& arena) {
  if (!needs_repack(p, tensor)) return tensor;
  return take_tensor(arena, tensor.shape, tensor.dtype);
}

/// A kernel that `transposes` takes inputs with time innermost as they are.
inline Problem with_aligned_rows(Problem p, Arena& arena, bool transposes = false) {
  const bool shifted = loads_shifted(p);
  for (View* input : {&p.q, &p.k, &p.v, &p.x}) {
    if (transposes && (shifted || loads_transposed(p, *input))) continue;
    *input = aligned(p, *input, arena);
  }
  p.out = aligned(p, p.out, arena);
  return p;
}

/// Makes those copies. The output needs one too, because tokens outside all sequences have to stay
/// as they are. q and k come last, so that the first pass finds some of them in L2.
inline void launch_alignment(const Queue& queue, const Problem& given, const Problem& aligned) {
  launch_repacks(queue, {{given.cu_seqlens ? View(given.out) : View{}, aligned.out},
                         {given.v, aligned.v},
                         {given.x, aligned.x},
                         {given.q, aligned.q},
                         {given.k, aligned.k}});
}

}  // namespace qdelta::detail::gpu
