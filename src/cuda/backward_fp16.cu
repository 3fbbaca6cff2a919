#include "cuda/instances.cuh"

namespace qdelta::detail::gpu {

template void launch_backward<__half>(const Queue&, const BackwardProblem&, const BackwardPlan&);
template void launch_linear_backward<__half>(const Queue&, const BackwardProblem&,
                                             const LinearPlan&);

}  // namespace qdelta::detail::gpu
