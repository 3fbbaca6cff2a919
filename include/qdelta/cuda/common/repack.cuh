// Brings tensors whose rows are not aligned into a form that the tensor-core kernels can read.
#pragma once

#include "qdelta/cuda/tile/elements.cuh"
#include "qdelta/cuda/tile/tensor_map.cuh"

namespace qdelta::detail::gpu {

/// Copies between [B, T, H, D] views of 16-bit numbers with any strides. A block takes 64 tokens
/// by 64 columns through shared memory, so that both sides move in runs even if time is innermost.
template <int kThreads>
__global__ void __launch_bounds__(kThreads) repack_kernel(View from, MutableView to, bool aligned) {
  __shared__ alignas(4) std::uint16_t tile[kChunk][kPanel + 2];  // padded against bank conflicts
  unsigned job = blockIdx.x;
  const auto next = [&](Index size) {
    const unsigned index = job % static_cast<unsigned>(size);
    job /= static_cast<unsigned>(size);
    return Index{index};
  };
  const Index first_token = kChunk * next(ceil_div(from.shape[1], kChunk));
  const Index first_column = kPanel * next(ceil_div(from.shape[3], kPanel));
  const Index head = next(from.shape[2]);
  const auto tokens = static_cast<int>(min_of(from.shape[1] - first_token, kChunk));
  const auto columns = static_cast<int>(min_of(from.shape[3] - first_column, kPanel));
  // Neighbouring threads go along the axis that is contiguous in the tensor.
  const auto for_each_element = [&](const auto& tensor, auto move) {
    constexpr int kStep = kThreads / kChunk;
    const bool along_time = tensor.strides[1] == 1;
    const auto inner = static_cast<int>(threadIdx.x % kChunk);
    const auto outer = static_cast<int>(threadIdx.x / kChunk);
    const int token = along_time ? inner : outer;
    const int column = along_time ? outer : inner;
    const Index first = tensor.offset(job, first_token + token, head, first_column + column);
    const int left =
        inner < (along_time ? tokens : columns) ? (along_time ? columns : tokens) - outer : 0;
#pragma unroll
    for (int i = 0; i < kChunk; i += kStep) {
      std::uint16_t& shared = along_time ? tile[token][column + i] : tile[token + i][column];
      move(shared, first + i * (along_time ? tensor.strides[3] : tensor.strides[1]), i < left);
    }
  };
  const auto* source = static_cast<const std::uint16_t*>(from.data);
  auto* target = static_cast<std::uint16_t*>(to.data);
  ptx::wait_for_previous_grid();
  for_each_element(from, [&](std::uint16_t& shared, Index at, bool exists) {
    shared = exists ? __ldcs(source + at) : 0;
  });
  __syncthreads();
  if (!aligned) {
    return for_each_element(to, [&](std::uint16_t shared, Index at, bool exists) {
      if (exists) target[at] = shared;
    });
  }
  const auto column = static_cast<int>(threadIdx.x % 8 * 8);
  for (auto token = static_cast<int>(threadIdx.x / 8); token < tokens && column < columns;
       token += kThreads / 8) {
    const auto* words = reinterpret_cast<const Bits*>(&tile[token][column]);
    *reinterpret_cast<uint4*>(target +
                              to.offset(job, first_token + token, head, first_column + column)) = {
        words[0], words[1], words[2], words[3]};
  }
}

/// Does nothing if either is absent, or if they are one tensor.
inline void launch_repack(const Queue& queue, const View& from, const View& to) {
  if (!from || !to || from.data == to.data) return;
  constexpr int kThreads = 256;
  const Dims& s = from.shape;
  const Index blocks = s[0] * ceil_div(s[1], kChunk) * s[2] * ceil_div(s[3], kPanel);
  launch(queue, repack_kernel<kThreads>, {blocks, kThreads}, from, writable(to),
         has_aligned_rows(to));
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

inline Problem with_aligned_rows(Problem p, Arena& arena) {
  for (View* input : {&p.q, &p.k, &p.v, &p.x}) *input = aligned(p, *input, arena);
  p.out = aligned(p, p.out, arena);
  return p;
}

/// Makes those copies. The output needs one too, because tokens outside all sequences have to stay
/// as they are.
inline void launch_alignment(const Queue& queue, const Problem& given, const Problem& aligned) {
  for (const auto input : {&Problem::q, &Problem::k, &Problem::v, &Problem::x}) {
    launch_repack(queue, given.*input, aligned.*input);
  }
  if (given.cu_seqlens) launch_repack(queue, given.out, aligned.out);
}

}  // namespace qdelta::detail::gpu
