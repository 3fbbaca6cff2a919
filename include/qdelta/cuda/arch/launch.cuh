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
  Architecture architecture;  ///< of the build of the kernels that the driver picks for this GPU
};

/// Never runs. Its launch bound tells the host which target it was compiled for.
template <int kUnit>
__global__ void __launch_bounds__(kUnit*(kTargetIndex + 1)) target_kernel() {}

inline Queue open_queue(const Gpu& gpu, cudaStream_t stream) {
  constexpr int kUnit = 32;
  const CurrentGpu current(gpu.ordinal);
  const RelaxedCapture relaxed;
  cudaFuncAttributes built{};
  check(cudaFuncGetAttributes(&built, target_kernel<kUnit>),
        ("find kernels compiled for sm_" + std::to_string(gpu.capability)).c_str());
  return {gpu, stream, kArchitectures[built.maxThreadsPerBlock / kUnit - 1]};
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
  if (grid.blocks > (std::numeric_limits<int>::max)()) {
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
  config.numAttrs = queue.architecture.dependent_launch ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

}  // namespace qdelta::detail::gpu
