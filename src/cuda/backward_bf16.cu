#include "cuda/instances.cuh"

namespace qdelta::detail::gpu {

template void launch_backward<__nv_bfloat16>(const Queue&, const BackwardProblem&,
                                             const BackwardPlan&);

}  // namespace qdelta::detail::gpu
