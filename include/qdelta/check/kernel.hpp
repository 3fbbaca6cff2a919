// A kernel to be checked: how it is called, what it supports, and what comes back.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "qdelta/check/report.hpp"

namespace qdelta {

/// Computes a case, whose tensors are row-major and in host memory. It may leave a result absent.
using Kernel = std::function<Results(const Case&)>;

/// The gradients of a case's inputs, from those of its results. Absent ones are not judged.
using BackwardKernel = std::function<Gradients(const Case&, const Results& incoming)>;

/// What a kernel takes. It is given nothing else. Any batch size and length are assumed.
struct Support {
  std::vector<Rule> rules{Rule::qdelta};
  std::vector<Decay> decays{Decay::per_head};  ///< DeltaNet never has one, and GDN always
  std::vector<DType> dtypes{DType::f32};       ///< of q, k, v and x. The rest is f32, or f64
  std::vector<Index> key_dims{};               ///< any if empty
  std::vector<Index> value_dims{};
  std::vector<HeadMap> head_maps{HeadMap::interleaved};
  std::vector<StateLayout> state_layouts{StateLayout::kv};
  bool initial_state = true;  ///< some cases have one, and some do not
  bool scale = false;         ///< other than K^-½
  bool l2norm = false;
  bool packed = false;           ///< cu_seqlens, with empty sequences among them
  bool grouped_values = false;   ///< value heads that share a query and key head
  bool grouped_queries = false;  ///< query heads that share a state
  bool x = false;                ///< the caller's own x
  bool hard_inputs = true;       ///< every `InputKind`, and not only ordinary ones

  /// All that `forward` takes.
  static Support everything() {
    return {.rules = {Rule::qdelta, Rule::gdn, Rule::deltanet, Rule::linear},
            .decays = {Decay::per_head, Decay::per_key, Decay::none},
            .dtypes = {DType::f32, DType::f64, DType::bf16, DType::f16},
            .head_maps = {HeadMap::interleaved, HeadMap::tiled},
            .state_layouts = {StateLayout::kv, StateLayout::vk},
            .scale = true,
            .l2norm = true,
            .packed = true,
            .grouped_values = true,
            .grouped_queries = true,
            .x = true};
  }
};

struct KernelOptions {
  Support supports{};
  BackwardKernel backward{};  ///< if given, gradients are judged too
  Index cases = 60;
  std::uint64_t seed = 0;
  std::string save_to{};  ///< where to write a failure as a case file; nowhere if empty
  CheckOptions check{};
};

/// The report on the first case that failed, after shrinking it.
struct KernelReport : Report {
  Index cases = 0;                     ///< how many were run, a failed one included
  std::string origin{};                ///< the generated case that failed, in words
  std::optional<Recording> failure{};  ///< the smallest case found that fails in the same way
};

inline std::string to_string(const KernelReport& report) {
  if (!report.failure) return "agrees on " + std::to_string(report.cases) + " cases\n";
  const Case& small = report.failure->inputs;
  return to_string(static_cast<const Report&>(report)) + "  found in case " +
         std::to_string(report.cases) + ": " + report.origin + "\n  shrunk to q " +
         to_string(small.q.shape()) + ", v " + to_string(small.v.shape()) + "\n";
}

}  // namespace qdelta
