// The code of docs/reference/cuda.md, behind a function that needs no nvcc.
#pragma once

#include "qdelta/core/inputs.hpp"
#include "qdelta/core/state.hpp"

namespace qdelta::test {

/// Continues `state` through DeltaNet in fp16. It then makes that call from `states`,
/// into `again`, on the workspace at `memory`.
void run_cuda_page(const Inputs& given, const MutableView& state, const MutableView& out,
                   const States& states, const MutableView& again, void* memory);

}  // namespace qdelta::test
