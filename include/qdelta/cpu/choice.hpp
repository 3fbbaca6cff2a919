// Picks the kernel for a sequence, and says why.
#pragma once

#include "qdelta/cpu/task.hpp"

namespace qdelta::detail::cpu {

constexpr const char* name_of(Kernel kernel) {
  constexpr const char* kNames[] = {"chunked", "chunked-bf16", "recurrent-key-major",
                                    "recurrent-value-major", "recurrent-copy"};
  return kNames[static_cast<int>(kernel)];
}

struct SequenceChoice {
  Kernel kernel;
  const char* reason;
  const char* obstacle;  ///< what keeps the sequence off a faster kernel, or ""
};

/// The token loop works in the caller's memory if vectors of `vector_bytes` fit its states.
inline SequenceChoice choose_token_loop(const Problem& problem, Index length, Index vector_bytes,
                                        const char* reason) {
  const View from = problem.initial ? problem.initial : View(problem.final);
  const View to = problem.final ? View(problem.final) : problem.initial;
  const auto copy = [&](const char* obstacle) {
    return SequenceChoice{Kernel::on_copy, reason, obstacle};
  };
  if (!from) return copy("");
  const DType real = problem.options.precision == Precision::f64 ? DType::f64 : DType::f32;
  if (from.dtype != to.dtype) return copy("the initial and the final state differ in type");
  if (from.dtype != real) {
    if (real != DType::f32 || size_of(from.dtype) != 2) {
      return copy("the states are not in the type of the arithmetic");
    }
    // Nothing may read a state that has been rounded to 16 bits within the call.
    if (length != 1 || problem.snapshots || problem.query_group_size() > 1) return copy("");
  }
  // bf16 states are taken two vectors at a time.
  const Index lanes = vector_bytes / (from.dtype == DType::bf16 ? 2 : size_of(real));
  if (problem.shape.value_dim % lanes != 0) return copy("V is not a whole number of vectors");
  if (from.strides[3] == 1 && to.strides[3] == 1) return {Kernel::key_major, reason, ""};
  if (from.strides[2] != 1 || to.strides[2] != 1) {
    return copy("the states have no contiguous axis in common");
  }
  if (problem.shape.key_dim % lanes != 0) return copy("K is not a whole number of vectors");
  if (problem.query_group_size() > 1) return copy("query heads share a value-first state");
  return {Kernel::value_major, reason, ""};
}

constexpr bool is_chunked(Kernel kernel) {
  return kernel == Kernel::chunked || kernel == Kernel::chunked_bf16;
}

/// What the choice needs to know of the processor.
struct Hardware {
  Index vector_bytes;
  bool (*has_matrix_unit)();  ///< asked only for calls that could use it
};

inline SequenceChoice choose_chunks(const Problem& problem, const Hardware& hardware,
                                    const char* reason) {
  if (problem.options.precision != Precision::bf16) return {Kernel::chunked, reason, ""};
  if (problem.shape.key_dim < kFewestMatrixKeys) {
    return {Kernel::chunked, "K is too small for tiles, so the products are in f32", ""};
  }
  if (hardware.has_matrix_unit()) return {Kernel::chunked_bf16, reason, ""};
  return {Kernel::chunked, reason,
          "the products are in f32, because the processor, the system or the build lacks a faster "
          "unit: AMX, or AMD's AVX-512 BF16"};
}

/// The choice depends on this sequence's length alone, so its result does not depend on the batch.
inline SequenceChoice choose_kernel(const Problem& problem, Index length,
                                    const Hardware& hardware) {
  const Method method = problem.options.method;
  if (method == Method::chunked)
    return choose_chunks(problem, hardware, "the options ask for chunks");
  const bool is_short = length < kShortestChunkedRun;
  const bool dense_snapshots = problem.snapshots && problem.snapshot_every < kShortestChunkedRun;
  if (method == Method::automatic && !is_short && !dense_snapshots) {
    return choose_chunks(problem, hardware,
                         "the sequence is long enough to repay packing its state");
  }
  const char* reason = method == Method::recurrent ? "the options ask for the token loop"
                       : is_short ? "the sequence is too short to repay packing its state"
                                  : "snapshots are too close together for chunks";
  SequenceChoice choice = choose_token_loop(problem, length, hardware.vector_bytes, reason);
  if (!is_short) choice.obstacle = reason;
  return choice;
}

}  // namespace qdelta::detail::cpu
