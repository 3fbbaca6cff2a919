#include "cuda/instances.cuh"

namespace qdelta::detail::gpu {

template void launch_unfused_epilogue<float>(const Queue&, const BackwardProblem&,
                                             const UnfusedPlan<float>&);
template void schedule_general<float>(const Queue&, const BackwardProblem&, Arena&);
template void schedule_general<double>(const Queue&, const BackwardProblem&, Arena&);

}  // namespace qdelta::detail::gpu
