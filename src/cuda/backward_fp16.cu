#include "cuda/instances.cuh"

namespace qdelta::detail::gpu {

template void launch_backward<__half>(const Queue&, const BackwardProblem&, const BackwardPlan&);

}  // namespace qdelta::detail::gpu
