#include "cuda/instances.cuh"

namespace qdelta::detail::gpu {

template void launch_unfused_epilogue<float>(const Queue&, const BackwardProblem&,
                                             const UnfusedPlan<float>&);
template Routing schedule_precise_chunks<float>(const Queue&, const Problem&, Index, Arena&);
template Routing schedule_precise_chunks<double>(const Queue&, const Problem&, Index, Arena&);
template void schedule_precise<float>(const Queue&, const BackwardProblem&, bool, Arena&);
template void schedule_precise<double>(const Queue&, const BackwardProblem&, bool, Arena&);

}  // namespace qdelta::detail::gpu
