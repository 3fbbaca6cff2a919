// The entry points of one instruction set's kernels.
#pragma once

#include "qdelta/cpu/backward/kernel.hpp"
#include "qdelta/cpu/fma_stages.hpp"
#include "qdelta/cpu/launch.hpp"
#include "qdelta/cpu/recurrent.hpp"

namespace qdelta::detail::cpu {

/// Each returns the bytes of scratch that the task needs, and runs it unless `scratch` is null.
template <class Isa>
struct Kernels {
  static const char* name() { return Isa::kName; }

  static Index vector_bytes() { return sizeof(typename Simd<float, Isa>::Vec); }

  static bool has_matrix_unit() {
#ifdef QDELTA_HAS_AVX512_BF16
    return X86PairProducts<Simd<float, Isa>>::available();
#else
    return false;
#endif
  }

  static Index forward(const Problem& problem, const Task& task, std::byte* scratch) {
#ifdef QDELTA_HAS_AVX512_BF16
    if (task.kernel == Kernel::chunked_bf16) {
      using S = Simd<float, Isa>;
      return launch_in_bf16<S, X86PairProducts<S>>(problem, task, scratch);
    }
#endif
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
    if (task.kernel == Kernel::prepare) return prepare_for_others<S>(problem, task, scratch);
    const Sequence sequence = problem.sequence(task.sequence);
    if (task.kernel != Kernel::chunked) {
      return launch<RecurrentKernel<S>>(problem, task, sequence, scratch);
    }
    // Wide tiles serve where they add no padding. They round as narrow ones do.
    constexpr int kWide = kWideTileVectors<S>;
    if constexpr (kWide != kTileVectors) {
      if constexpr (S::kLanes >= kNarrowestSlice) {
        if (task.columns <= S::kLanes) {
          return launch<ChunkedKernel<S, FmaStages<S, 1>>>(problem, task, sequence, scratch);
        }
      }
      if (round_up(task.columns, kTileWidth<S>) % kTileWidth<S, kWide> == 0) {
        return launch<ChunkedKernel<S, FmaStages<S, kWide>>>(problem, task, sequence, scratch);
      }
    }
    return launch<ChunkedKernel<S, FmaStages<S, kTileVectors>>>(problem, task, sequence, scratch);
  }
};

}  // namespace qdelta::detail::cpu
