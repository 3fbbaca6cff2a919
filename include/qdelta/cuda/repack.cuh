// Brings tensors whose rows are not aligned into a form that the tensor-core kernels can read.
#pragma once

#include "qdelta/cuda/access.cuh"
#include "qdelta/cuda/launch.cuh"

namespace qdelta::detail::gpu {

/// Copies between [B, T, H, D] views of 16-bit numbers with any strides. A warp takes 32 tokens of
/// eight columns, so that both sides are read in runs even if time is innermost.
template <int kThreads>
__global__ void __launch_bounds__(kThreads) repack_kernel(View from, MutableView to) {
  ptx::follow_previous_kernel();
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
  alignas(16) std::uint16_t piece[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) piece[i] = source[i * from.strides[3]];
  if (to.strides[3] == 1 && reinterpret_cast<std::uintptr_t>(target) % 16 == 0) {
    *reinterpret_cast<uint4*>(target) = bits_as<uint4>(reinterpret_cast<uint4&>(piece));
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) target[i * to.strides[3]] = piece[i];
}

inline void launch_repack(const Queue& queue, const View& from, const MutableView& to) {
  constexpr int kThreads = 256;
  const Dims& s = from.shape;
  const Index threads = s[0] * round_up(s[1], kWarp) * s[2] * (s[3] / 8);
  launch(queue, repack_kernel<kThreads>, {ceil_div(threads, kThreads), kThreads}, from, to);
}

}  // namespace qdelta::detail::gpu
