// Runs a validated call on the executor that suits its arrays.
#pragma once

#include <cstdint>

#include "call.hpp"
#include "qdelta/core/explain.hpp"

namespace qdelta::python {

/// What the array library would use for an operation of its own.
struct Context {
  int threads;            ///< unless the call names a number; 0 for OpenMP's default
  std::uintptr_t stream;  ///< on the GPU of the tensors, which need not be the current one
};

/// The device whose memory the executor reads.
Device device_of(const Call& call);

template <class Problem>
KernelChoice explain(const Call& call, const Context& context, const Problem& problem);

/// Warns if the call is large and slow, and computes it without the GIL.
template <class Problem>
void run(Call& call, const Context& context, const Problem& problem);

}  // namespace qdelta::python
