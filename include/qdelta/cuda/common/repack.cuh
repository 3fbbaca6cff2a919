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

/// A block takes `kTokens` by `kColumns` through shared memory, so that both sides move in runs
/// even if time is innermost.
template <int kThreads, int kTokens, int kColumns>
__global__ void __launch_bounds__(kThreads) repack_kernel(const __grid_constant__ Repacks repacks) {
  __shared__ alignas(4) std::uint16_t tile[kTokens][kColumns + 2];  // padded against bank conflicts
  unsigned job = blockIdx.x;
  const Repack* repack = repacks.each;
  for (; job >= repack->blocks; ++repack) job -= static_cast<unsigned>(repack->blocks);
  const View& from = repack->from;
  const MutableView& to = repack->to;
  const auto next = [&](Index size) {
    const unsigned index = job % static_cast<unsigned>(size);
    job /= static_cast<unsigned>(size);
    return Index{index};
  };
  const Index first_token = kTokens * next(ceil_div(from.shape[1], kTokens));
  const Index first_column = kColumns * next(ceil_div(from.shape[3], kColumns));
  const Index head = next(from.shape[2]);
  const auto tokens = static_cast<int>(min_of(from.shape[1] - first_token, kTokens));
  const auto columns = static_cast<int>(min_of(from.shape[3] - first_column, kColumns));
  // Neighbouring threads go along the axis that is contiguous in the tensor.
  const auto along = [&]<bool kTime>(std::bool_constant<kTime>, const auto& tensor, auto move) {
    constexpr int kRun = kTime ? kTokens : kColumns;
    const auto inner = static_cast<int>(threadIdx.x % kRun);
    const auto outer = static_cast<int>(threadIdx.x / kRun);
    const int token = kTime ? inner : outer;
    const int column = kTime ? outer : inner;
    const Index first = tensor.offset(job, first_token + token, head, first_column + column);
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
  target += to.offset(job, first_token, head, first_column + column);
  for (auto token = static_cast<int>(threadIdx.x / kVectors); token < tokens && column < columns;
       token += kThreads / kVectors) {
    const auto* words = reinterpret_cast<const Bits*>(&tile[token][column]);
    *reinterpret_cast<uint4*>(target + token * to.strides[1]) = {words[0], words[1], words[2],
                                                                 words[3]};
  }
}

/// From the first of each pair to the second, unless either is absent or they are one tensor.
inline void launch_repacks(const Queue& queue, std::initializer_list<std::pair<View, View>> pairs) {
  constexpr int kThreads = 256, kTokens = 64, kColumns = 128;
  Repacks repacks{};
  Repack* repack = repacks.each;
  Index all_blocks = 0;
  for (const auto& [from, to] : pairs) {
    if (!from || !to || from.data == to.data) continue;
    const Dims& s = from.shape;
    const Index blocks = s[0] * ceil_div(s[1], kTokens) * s[2] * ceil_div(s[3], kColumns);
    *repack++ = {from, writable(to), has_aligned_rows(to), blocks};
    all_blocks += blocks;
  }
  launch(queue, repack_kernel<kThreads, kTokens, kColumns>, {all_blocks, kThreads}, repacks);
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
  for (View* input : {&p.q, &p.k, &p.v, &p.x}) {
    if (!transposes || !loads_transposed(p, *input)) *input = aligned(p, *input, arena);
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
