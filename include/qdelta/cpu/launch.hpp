// Runs a kernel on one task, or measures the scratch memory that it would need.
#pragma once

#include "qdelta/cpu/chunked.hpp"
#include "qdelta/cpu/matrix_stages.hpp"

namespace qdelta::detail::cpu {

/// Returns the bytes of scratch that the task needs, and runs it unless `scratch` is null.
template <class Chosen, class Call, class Work>
Index launch(const Call& call, const Work& task, const Sequence& sequence, std::byte* scratch) {
  Arena arena(scratch);
  Chosen kernel(call, task, arena);
  if (scratch != nullptr) kernel.run(sequence);
  return arena.used();
}

/// The same for the chunk loop with products in bf16, which decide its turns.
template <class S, class Products>
Index launch_in_bf16(Problem problem, const Task& task, std::byte* scratch) {
  problem.options.chunk = MatrixStages<S, Products>::tokens_in_turn(problem);
  return launch<ChunkedKernel<S, MatrixStages<S, Products>>>(
      problem, task, problem.sequence(task.sequence), scratch);
}

}  // namespace qdelta::detail::cpu
