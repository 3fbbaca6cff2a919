// Queues a kernel.
#pragma once

#include <cuda_runtime.h>

#include <limits>
#include <string>

#include "qdelta/cuda/gpu.hpp"

namespace qdelta::detail::gpu {

/// Where kernels go.
struct Queue {
  Gpu gpu;
  cudaStream_t stream;
};

/// Grids have one axis, because the other two end at 65,535.
struct Grid {
  Index blocks;
  int threads;
  int shared_bytes = 0;
};

template <class... Parameters, class... Arguments>
void launch(const Queue& queue, void (*kernel)(Parameters...), const Grid& grid,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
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
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(static_cast<unsigned>(grid.threads));
  config.dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes);
  config.stream = queue.stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

}  // namespace qdelta::detail::gpu
