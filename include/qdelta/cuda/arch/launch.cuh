// Queues a kernel.
#pragma once

#include <cuda_runtime.h>

#include <limits>
#include <string>

#include "qdelta/cuda/arch/memory.hpp"
#include "qdelta/cuda/arch/ptx.cuh"

namespace qdelta::detail::gpu {

/// Where kernels go.
struct Queue {
  Gpu gpu;
  cudaStream_t stream;
  bool hopper;            ///< the kernels that this GPU runs were compiled for sm_90a
  bool dependent_launch;  ///< they wait for their predecessors themselves, so they may be launched
                          ///< early
};

/// Never runs. Its attributes tell the host which build of the kernels the driver has picked.
template <int kIfHopper>
__global__ void __launch_bounds__(QDELTA_HOPPER ? kIfHopper : 2 * kIfHopper) marker_kernel() {}

inline Queue open_queue(int ordinal, cudaStream_t stream) {
  constexpr int kIfHopper = 32;
  const Gpu gpu = describe_gpu(ordinal);
  const CurrentGpu current(ordinal);
  const RelaxedCapture relaxed;
  cudaFuncAttributes built{};
  check(cudaFuncGetAttributes(&built, marker_kernel<kIfHopper>),
        ("find kernels compiled for sm_" + std::to_string(gpu.capability)).c_str());
  return {gpu, stream, built.maxThreadsPerBlock == kIfHopper, built.ptxVersion >= 90};
}

/// Most grids have one axis, because the other two end at 65,535.
struct Grid {
  Index blocks;
  int threads;
  int shared_bytes = 0;
  Index rows = 1;
  Index layers = 1;
};

template <class... Parameters, class... Arguments>
void launch(const Queue& queue, void (*kernel)(Parameters...), const Grid& grid,
            const Arguments&... arguments) {
  if (grid.blocks == 0 || grid.layers == 0) return;
  if (grid.blocks > std::numeric_limits<int>::max()) {
    throw CudaError("launch " + std::to_string(grid.blocks) + " blocks", "split the call");
  }
  if (grid.shared_bytes > 48 * 1024) {
    // Always the same value, so that calls from several threads cannot undo each other.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               queue.gpu.shared_bytes),
          "load a kernel");
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks), static_cast<unsigned>(grid.rows),
                        static_cast<unsigned>(grid.layers));
  config.blockDim = dim3(static_cast<unsigned>(grid.threads));
  config.dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes);
  config.stream = queue.stream;
  cudaLaunchAttribute dependent{};
  dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  dependent.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &dependent;
  config.numAttrs = queue.dependent_launch ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

}  // namespace qdelta::detail::gpu
