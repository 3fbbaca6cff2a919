#include "cuda/instances.cuh"

namespace qdelta::detail::gpu {

template void launch_backward<__nv_bfloat16>(const Queue&, const BackwardProblem&,
                                             const BackwardPlan&);
template void launch_linear_backward<__nv_bfloat16>(const Queue&, const BackwardProblem&,
                                                    const LinearPlan&);

}  // namespace qdelta::detail::gpu
