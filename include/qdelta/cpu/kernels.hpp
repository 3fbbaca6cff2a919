// The entry points of one instruction set's kernels.
#pragma once

#include "qdelta/cpu/backward/kernel.hpp"
#include "qdelta/cpu/chunked.hpp"
#include "qdelta/cpu/recurrent.hpp"

namespace qdelta::detail::cpu {

/// Each returns the bytes of scratch that the task needs, and runs it unless `scratch` is null.
template <class Isa>
struct Kernels {
  static const char* name() { return Isa::kName; }

  static Index vector_bytes() { return sizeof(typename Simd<float, Isa>::Vec); }

  static Index forward(const Problem& problem, const Task& task, std::byte* scratch) {
    return problem.options.precision == Precision::f64
               ? forward_in<Simd<double, Isa>>(problem, task, scratch)
               : forward_in<Simd<float, Isa>>(problem, task, scratch);
  }

  static Index backward(const BackwardProblem& problem, const BackwardTask& task,
                        std::byte* scratch) {
    const Sequence sequence = problem.forward.sequence(task.sequence);
    return problem.forward.options.precision == Precision::f64
               ? launch<BackwardKernel<Simd<double, Isa>>>(problem, task, sequence, scratch)
               : launch<BackwardKernel<Simd<float, Isa>>>(problem, task, sequence, scratch);
  }

 private:
  template <class S>
  static Index forward_in(const Problem& problem, const Task& task, std::byte* scratch) {
    const Sequence sequence = problem.sequence(task.sequence);
    if (task.kernel != Kernel::chunked) {
      return launch<RecurrentKernel<S>>(problem, task, sequence, scratch);
    }
    // Wide tiles serve where they add no padding. They round as narrow ones do.
    constexpr int kWide = kWideTileVectors<S>;
    if constexpr (kWide != kTileVectors) {
      if (round_up(task.columns, kTileWidth<S>) % kTileWidth<S, kWide> == 0) {
        return launch<ChunkedKernel<S, kWide>>(problem, task, sequence, scratch);
      }
    }
    return launch<ChunkedKernel<S, kTileVectors>>(problem, task, sequence, scratch);
  }

  template <class Chosen, class Call, class Work>
  static Index launch(const Call& call, const Work& task, const Sequence& sequence,
                      std::byte* scratch) {
    Arena arena(scratch);
    Chosen kernel(call, task, arena);
    if (scratch != nullptr) kernel.run(sequence);
    return arena.used();
  }
};

}  // namespace qdelta::detail::cpu
