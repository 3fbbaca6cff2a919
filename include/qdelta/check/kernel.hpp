// A kernel to be checked: how it is called, what it supports, and what comes back.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "qdelta/check/generate.hpp"
#include "qdelta/check/report.hpp"

namespace qdelta {

/// Computes a case, whose tensors are row-major and in host memory. It may leave a result absent.
using Kernel = std::function<Results(const Case&)>;

/// The gradients of a case's inputs, from those of its results. Absent ones are not judged.
using BackwardKernel = std::function<Gradients(const Case&, const Results& incoming)>;

/// What a kernel takes. It is given nothing else. Any batch size is assumed.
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
  bool packed = false;            ///< cu_seqlens, with empty sequences among them
  bool grouped_values = false;    ///< value heads that share a query and key head
  bool grouped_queries = false;   ///< query heads that share a state
  bool x = false;                 ///< the caller's own x
  bool hard_inputs = true;        ///< every `InputKind`, and not only ordinary ones
  bool strided = false;           ///< it heeds `Case::strided`
  std::vector<InputKind> skip{};  ///< kinds of input to leave out
  std::vector<Index> lengths{};   ///< that a sequence may have; any if empty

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

/// What a kernel made of one kind of input.
struct KindReport {
  InputKind kind = InputKind::ordinary;
  Index cases = 0;
  Index agreed = 0;
  double error = 0;      ///< the largest relative error of any tensor
  Report example{};      ///< on the case that disagreed, or else on one that could not tell
  std::string tensor{};  ///< the one with that largest error

  /// A kind agrees if most of its cases do, and none disagrees.
  [[nodiscard]] Verdict verdict() const {
    if (example.verdict() == Verdict::disagrees) return Verdict::disagrees;
    return 2 * agreed > cases ? Verdict::agrees : Verdict::cannot_tell;
  }
};

/// The report on the first case that failed, after shrinking it, and a verdict for each kind.
struct KernelReport : Report {
  Index cases = 0;                     ///< how many were run, failed ones included
  std::string origin{};                ///< the generated case that failed, in words
  std::optional<Recording> failure{};  ///< the smallest case found that fails in the same way
  std::vector<Comparison> original{};  ///< the tensors of the generated case, before shrinking
  std::vector<KindReport> kinds{};     ///< those that were run
};

inline std::string to_string(const KindReport& report) {
  const Verdict verdict = report.verdict();
  const std::string details[] = {"", report.example.diagnosis, report.example.reason};
  std::string line =
      detail::padded(verdict == Verdict::disagrees ? "DISAGREES" : name_of(verdict), 13) +
      detail::padded(std::to_string(report.agreed) + " of " + std::to_string(report.cases), 10) +
      detail::padded(detail::printed("%.1e", report.error), 9) + detail::padded(report.tensor, 13) +
      details[static_cast<int>(verdict)];
  line.erase(line.find_last_not_of(' ') + 1);
  return detail::labelled(name_of(report.kind), line);
}

inline std::string to_string(const KernelReport& report) {
  std::string text = detail::report_text(report, report.original);
  if (report.ok) {
    Index agreed = 0;
    for (const KindReport& kind : report.kinds) agreed += kind.agreed;
    const std::string some = agreed < report.cases ? std::to_string(agreed) + " of " : "";
    text.insert(text.find('\n'), " on " + some + std::to_string(report.cases) + " cases");
  }
  if (report.failure) {
    const Case& shrunk = report.failure->inputs;
    text += detail::labelled("found in", report.origin) +
            detail::labelled("shrunk to", "q " + to_string(shrunk.q.shape()) + ", v " +
                                              to_string(shrunk.v.shape()));
  }
  text += "\n" + detail::labelled("kind of input", "verdict      agreed    error    in");
  for (const KindReport& kind : report.kinds) text += to_string(kind);
  return text;
}

}  // namespace qdelta
