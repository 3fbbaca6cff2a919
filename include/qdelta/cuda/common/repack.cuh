// Brings tensors whose rows are not aligned into a form that the tensor-core kernels can read.
#pragma once

#include "qdelta/cuda/tile/elements.cuh"
#include "qdelta/cuda/tile/tensor_map.cuh"

namespace qdelta::detail::gpu {

/// Copies between [B, T, H, D] views of 16-bit numbers with any strides. A warp takes 32 tokens of
/// eight columns, so that both sides are read in runs even if time is innermost.
template <int kThreads>
__global__ void __launch_bounds__(kThreads) repack_kernel(View from, MutableView to) {
  ptx::wait_for_previous_grid();
  const Index groups = ceil_div(from.shape[1], kWarp);
  Index job = (Index{blockIdx.x} * kThreads + threadIdx.x) / kWarp;
  const auto next = [&](Index size) {
    const Index index = job % size;
    job /= size;
    return index;
  };
  const Index column = 8 * next(from.shape[3] / 8);
  const Index token = kWarp * next(groups) + lane_id();
  const Index head = next(from.shape[2]);
  if (job >= from.shape[0] || token >= from.shape[1]) return;
  const auto* source =
      static_cast<const std::uint16_t*>(from.data) + from.offset(job, token, head, column);
  auto* target = static_cast<std::uint16_t*>(to.data) + to.offset(job, token, head, column);
  alignas(16) std::uint16_t vector[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) vector[i] = source[i * from.strides[3]];
  if (to.strides[3] == 1 && reinterpret_cast<std::uintptr_t>(target) % 16 == 0) {
    *reinterpret_cast<uint4*>(target) = bits_as<uint4>(reinterpret_cast<uint4&>(vector));
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) target[i * to.strides[3]] = vector[i];
}

/// Does nothing if either is absent, or if they are one tensor.
inline void launch_repack(const Queue& queue, const View& from, const View& to) {
  if (!from || !to || from.data == to.data) return;
  constexpr int kThreads = 256;
  const Dims& s = from.shape;
  const Index threads = s[0] * round_up(s[1], kWarp) * s[2] * (s[3] / 8);
  launch(queue, repack_kernel<kThreads>, {ceil_div(threads, kThreads), kThreads}, from,
         writable(to));
}

/// The tensor itself, or space for a copy in the workspace if its rows are not aligned.
template <class Void>
BasicView<Void> aligned(const BasicView<Void>& tensor, Arena& arena) {
  if (!tensor || has_aligned_rows(tensor)) return tensor;
  return take_tensor(arena, tensor.shape, tensor.dtype);
}

inline Problem with_aligned_rows(Problem p, Arena& arena) {
  for (View* input : {&p.q, &p.k, &p.v, &p.x}) *input = aligned(*input, arena);
  p.out = aligned(p.out, arena);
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
