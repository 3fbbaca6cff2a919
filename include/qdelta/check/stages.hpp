// What a chunked kernel computes on the way, to compare with another kernel's stage by stage.
#pragma once

#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "qdelta/check/judge.hpp"
#include "qdelta/reference/chunk.hpp"

namespace qdelta {

/// For chunks of C tokens, counted from the start of each sequence. G is the running sum of g
/// within a chunk. Row i of a C × C matrix is stored with token i, and is zero where it is masked.
struct Stages {
  Tensor a{};  ///< [B, T, Hv, C]: A_ij = β_i exp(G_i − G_j) x_i·k_j for j < i
  Tensor t{};  ///< [B, T, Hv, C]: T = (I + A)⁻¹
  Tensor w{};  ///< [B, T, Hv, K]: W = T Diag(β) (exp(G) ⊙ X)
  Tensor u{};  ///< [B, T, Hv, V]: U = T Diag(β) V
  Tensor p{};  ///< [B, T, max(Hq, Hv), C]: P_ij = exp(G_i − G_j) q_i·k_j for j ≤ i, unscaled
  Tensor states{};  ///< [chunks of all sequences, Hv, K, V], or V first: S as each chunk begins
  Tensor z{};       ///< [B, T, Hv, V]: Z = U − W S
};

namespace detail::checker {

struct StageField {
  const char* name;
  Tensor Stages::*tensor;
  Mat ChunkStages::*matrix;
};

/// In the order in which they depend on each other.
inline constexpr StageField kStageFields[] = {
    {"A", &Stages::a, &ChunkStages::a}, {"T", &Stages::t, &ChunkStages::t},
    {"W", &Stages::w, &ChunkStages::w}, {"U", &Stages::u, &ChunkStages::u},
    {"P", &Stages::p, &ChunkStages::p}, {"states", &Stages::states, &ChunkStages::state},
    {"Z", &Stages::z, &ChunkStages::z}};

inline ChunkStages exact_chunk(const Head& part, Mat& state) {
  const reference::Chunk<double> c = reference::chunk_matrices(part);
  ChunkStages s{.a = c.a, .p = c.p, .state = state};
  s.t = substituted(c.a, Mat::Identity(part.length(), part.length()));
  s.w = substituted(c.a, part.beta.asDiagonal() * c.x_bar);
  s.u = substituted(c.a, part.beta.asDiagonal() * part.v);
  s.z = s.u - product(s.w, state);
  state = Mat(c.gamma.asDiagonal() * state) + product(c.k_hat.transpose(), s.z);
  return s;
}

/// The sequence and the first token of each chunk.
inline std::vector<Location> chunk_starts(const Problem& problem, Index size) {
  std::vector<Location> starts;
  for (Index n = 0; n < problem.shape.sequences; ++n) {
    const Sequence sequence = problem.sequence(n);
    for (Index t = 0; t < sequence.length(); t += size)
      starts.push_back({n, t, 0, sequence.begin + t});
  }
  return starts;
}

/// The stages of every chunk: exact, or with the rounding of `arithmetic` if that is given.
inline Stages all_stages(const Case& c, Index size, const Arithmetic* arithmetic) {
  if (size < 1) throw Error("chunk", "1 or more", std::to_string(size));
  const Hypothesis h{validate_inputs(c.inputs(), c.states())};
  const Shape& s = h.problem.shape;
  const std::vector<Location> starts = chunk_starts(h.problem, size);
  Shape of_states = s;
  of_states.sequences = std::ssize(starts);
  const auto rows = [&](Index heads, Index width) {
    return Tensor({s.batch, s.tokens, heads, width}, DType::f64);
  };
  Stages all{
      rows(s.value_heads, size),       rows(s.value_heads, size),
      rows(s.value_heads, s.key_dim),  rows(s.value_heads, s.value_dim),
      rows(s.output_heads(), size),    Tensor(state_shape(of_states, c.state_layout), DType::f64),
      rows(s.value_heads, s.value_dim)};
  for (Index head = 0; head < s.output_heads(); ++head) {
    Mat state;
    Index index = 0;
    for (const Location& start : starts) {
      HeadSlice slice{h.problem.sequence(start.sequence), head};
      slice.sequence.begin = start.position;
      slice.sequence.end = min_of(slice.sequence.end, start.position + size);
      if (start.token == 0) state = h.initial(slice);
      const Head part = h.inputs(slice);
      const ChunkStages one =
          arithmetic == nullptr
              ? exact_chunk(part, state)
              : simulated_chunk(with_gate_noise(part, *arithmetic), state, *arithmetic);
      for (const auto& [name, tensor, matrix] : kStageFields) {
        const MutableView to = all.*tensor;
        const Index own = tensor == &Stages::p ? head : h.value_head(slice);
        scatter(one.*matrix,
                tensor == &Stages::states
                    ? key_first(to, c.state_layout).select(0, index).select(0, own)
                    : head_rows(to, slice.sequence, own).slice(1, 0, (one.*matrix).cols()));
      }
      ++index;
    }
  }
  return all;
}

/// `simulated` is how far rounding moves each row. No row is held to less than the typical one.
inline Difference judge_stage(const Tensor& got, const Tensor& exact, const Tensor& simulated,
                              Index tokens, const Observed& observed) {
  const Dims& shape = exact.shape();
  std::vector<ErrorBound> bounds(
      static_cast<std::size_t>(shape[0] * shape[1] * (tokens > 0 ? shape[2] : 1)));
  const Difference moved = measure(simulated, DType::f64, exact, bounds, tokens);
  const double typical = typical_element(exact) * std::sqrt(static_cast<double>(moved.width));
  for (std::size_t i = 0; i < bounds.size(); ++i) {
    const Row& row = moved.rows[i];
    const double size = std::fmax(static_cast<double>(row.size), typical);
    bounds[i] = {
        .noise = std::fmax(static_cast<double>(row.error), observed.arithmetic.floor * size),
        .status = std::isfinite(row.error) ? RowStatus::judged : RowStatus::undefined,
        .negligible = observed.arithmetic.floor * typical};
  }
  Difference diff = measure(Tensor(got, DType::f64), got.dtype(), exact, bounds, tokens);
  judge(diff, resolution_of(observed.arithmetic.type), observed.options.tolerance);
  return diff;
}

/// A kernel may keep −A, or P with the scale in it.
inline void note_constant_factor(Report& report, const Tensor& got, const Tensor& exact,
                                 DType type) {
  const Tensor wide(got, DType::f64);
  const double factor = best_factor(exact.elements<double>(), wide.elements<double>());
  const Tensor scaled = changed(exact, [&](double value) { return factor * value; });
  if (!std::isnormal(factor) || relative_error(wide, scaled) > resolution_of(type)) return;
  report.notes.push_back("the kernel's " + report.term +
                         printed(" is the reference's times %.4g", factor));
}

}  // namespace detail::checker

/// The reference's stages, in f64.
inline Stages stages(const Case& c, Index chunk = 64) {
  return detail::checker::all_stages(c, chunk, nullptr);
}

/// Judges those of a kernel's stages that are given, for chunks of `options.chunk` or else 64.
/// If they disagree, the report's `term` is the first that does.
inline Report check_stages(const Case& c, const Stages& theirs, const CheckOptions& options = {}) {
  using namespace detail::checker;
  require_valid(options);
  const Recording recording{c};
  const Observed observed(recording, options);
  const Index size = options.chunk > 0 ? options.chunk : 64;
  const Stages exact = stages(c, size);
  const Stages simulated = all_stages(c, size, &observed.arithmetic);
  Report report;
  for (const auto& [name, field, matrix] : kStageFields) {
    Tensor got = theirs.*field;
    if (!got) continue;
    detail::require_usable({name, got}, Device::cpu);
    detail::require_shape({name, got}, "the shape that `stages` gives", (exact.*field).shape());
    const bool of_states = field == &Stages::states;
    const detail::Sequence trailing = observed.problem.trailing_padding();
    if (!of_states) fill(got.view().slice(1, trailing.begin, trailing.end), 0.0);
    const Difference diff = judge_stage(got, exact.*field, simulated.*field,
                                        of_states ? 0 : c.shape().tokens, observed);
    add_tensor(report, name, diff, observed);
    std::optional<Location>& at = report.tensors.back().first_bad;
    if (of_states && at) {  // from the index of a chunk to where it begins
      const Location of_chunk = *at;
      at = chunk_starts(observed.problem, size)[static_cast<std::size_t>(of_chunk.sequence)];
      at->head = of_chunk.head;
    }
    if (diff.ok || !report.diagnosis.empty()) continue;
    set_diagnosis(report, kWrongStage);
    report.term = name;
    report.chunk = size;
    note_constant_factor(report, got, exact.*field, observed.arithmetic.type);
  }
  if (report.tensors.empty()) throw Error("stages", "at least one", "none");
  return report;
}

}  // namespace qdelta
