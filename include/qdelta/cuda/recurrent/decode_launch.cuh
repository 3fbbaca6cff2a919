// What the two decode kernels share: which warp takes which columns, and padding.
#pragma once

#include "qdelta/cuda/arch/launch.cuh"
#include "qdelta/cuda/recurrent/decode_call.cuh"

namespace qdelta::detail::gpu {

/// The grid is columns × heads × sequences. A `Decoder` takes one warp through a sequence.
template <class Decoder>
__global__ void __launch_bounds__(Decoder::kWarps* kWarp, Decoder::kBlocksPerSm)
    decode_kernel(const __grid_constant__ DecodeCall call) {
  const auto column =
      static_cast<int>((blockIdx.x * blockDim.x + threadIdx.x) / kWarp) * Decoder::columns(call);
  const auto head = static_cast<int>(blockIdx.y);
  Decoder decoder(call, head, column);
  ptx::wait_for_previous_grid();
  const DecodeSequence sequence = call.indices.sequence(static_cast<int>(blockIdx.z));
  if (column >= call.value_dim) return;
  if (sequence.padding) {
#pragma unroll 1
    for (int t = sequence.begin + lane_id(); t < sequence.end; t += kWarp) {
      const auto* out = call.out.vector_at<std::uint16_t>(sequence.row, t, head) + column;
      for (int i = 0; i < min(Decoder::columns(call), call.value_dim - column) / 4; ++i) {
        const_cast<uint2*>(reinterpret_cast<const uint2*>(out))[i] = {};
      }
    }
    return;
  }
  if (call.routing.chunked(sequence.end - sequence.begin, sequence.committed - sequence.begin)) {
    const Index state = Index{blockIdx.z} * gridDim.y + head;
    const Index group = state * (call.value_dim / kWarpColumns) + column / kWarpColumns;
    if (call.routing.needs_token_loop[group] == 0) return;
  }
  decoder.run(sequence);
}

/// Calls `work<the type of the states, whether their keys are contiguous>()`.
template <class T, class Work>
void with_state_layout(const Problem& p, Work work) {
  const auto with_type = [&]<class Stored>(Stored) {
    if (keys_are_contiguous(p)) return work.template operator()<Stored, true>();
    work.template operator()<Stored, false>();
  };
  has_16_bit_states(p) ? with_type(T{}) : with_type(float{});
}

template <class Decoder>
void launch_decoder(const Queue& queue, const Problem& p, const Routing& routing,
                    int warp_columns) {
  const Grid grid{.blocks = ceil_div(p.shape.value_dim, Decoder::kWarps * warp_columns),
                  .threads = Decoder::kWarps * kWarp,
                  .rows = p.shape.value_heads,
                  .layers = sequences_with_padding(p)};
  launch(queue, decode_kernel<Decoder>, grid, describe_decode(p, routing, warp_columns));
}

}  // namespace qdelta::detail::gpu
