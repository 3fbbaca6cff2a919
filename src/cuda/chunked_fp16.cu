#include "cuda/instances.cuh"

namespace qdelta::detail::gpu {

template void launch_first_pass<__half>(const Queue&, const Problem&, const Plan&);
template void launch_chunked<__half>(const Queue&, const Problem&, Plan);

}  // namespace qdelta::detail::gpu
