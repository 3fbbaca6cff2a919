// The large kernels are compiled in files of their own, once each and side by side.
#pragma once

#include "qdelta/cuda/backward/chunked.cuh"
#include "qdelta/cuda/backward/linear_scans.cuh"
#include "qdelta/cuda/backward/precise.cuh"

namespace qdelta::detail::gpu {

extern template void launch_first_pass<__nv_bfloat16>(const Queue&, const Problem&, const Plan&);
extern template void launch_first_pass<__half>(const Queue&, const Problem&, const Plan&);
extern template void launch_chunked<__nv_bfloat16>(const Queue&, const Problem&, Plan);
extern template void launch_chunked<__half>(const Queue&, const Problem&, Plan);

extern template void launch_backward<__nv_bfloat16>(const Queue&, const BackwardProblem&,
                                                    const BackwardPlan&);
extern template void launch_backward<__half>(const Queue&, const BackwardProblem&,
                                             const BackwardPlan&);
extern template void launch_linear_backward<__nv_bfloat16>(const Queue&, const BackwardProblem&,
                                                           const LinearPlan&);
extern template void launch_linear_backward<__half>(const Queue&, const BackwardProblem&,
                                                    const LinearPlan&);
extern template void launch_unfused_epilogue<float>(const Queue&, const BackwardProblem&,
                                                    const UnfusedPlan<float>&);
extern template Routing schedule_precise_chunks<float>(const Queue&, const Problem&, Index, Arena&);
extern template Routing schedule_precise_chunks<double>(const Queue&, const Problem&, Index,
                                                        Arena&);
extern template void schedule_precise<float>(const Queue&, const BackwardProblem&, bool, Arena&);
extern template void schedule_precise<double>(const Queue&, const BackwardProblem&, bool, Arena&);

}  // namespace qdelta::detail::gpu
