#include "qdelta/cuda/chunked.cuh"

namespace qdelta::detail::gpu {

template void launch_chunked<__half>(const Queue&, const Problem&, Plan);

}  // namespace qdelta::detail::gpu
