// Every mistake that a case leaves room for, as a hypothesis to evaluate.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "qdelta/check/detail/algorithms.hpp"
#include "qdelta/check/detail/chunk_faults.hpp"
#include "qdelta/check/detail/mistakes.hpp"
#include "qdelta/check/detail/pattern.hpp"

namespace qdelta::detail::checker {

struct Candidate {
  std::string name{}, explanation{}, remedy{}, term{};
  std::vector<std::function<void(Hypothesis&)>> changes{};
  std::string option{};  ///< what makes the case agree, if anything does
  Index chunk = 0;
  bool fits_scale = false;  ///< the scale is whatever fits the output best
  bool at_the_end = false;  ///< it changes nothing before the last chunk of a sequence
  bool rounds = false;      ///< correct rounding resembles it
  int drifts_at = 0;        ///< bits, for a rounding of the state, which repeats only roughly

  [[nodiscard]] Hypothesis applied_to(Hypothesis hypothesis) const {
    for (const auto& change : changes) change(hypothesis);
    return hypothesis;
  }
};

/// Both mistakes at once.
inline Candidate paired(Candidate first, const Candidate& second) {
  const bool in_order = first.name <= second.name;
  first.name = in_order ? first.name + "+" + second.name : second.name + "+" + first.name;
  append_clause(first.explanation, second.explanation, "; and ");
  if (second.remedy != first.remedy) append_clause(first.remedy, second.remedy, "; and ");
  if (second.term != first.term) append_clause(first.term, second.term, ", ");
  first.changes.insert(first.changes.end(), second.changes.begin(), second.changes.end());
  first.option.clear();
  first.chunk = max_of(first.chunk, second.chunk);
  first.fits_scale = first.fits_scale || second.fits_scale;
  first.at_the_end = first.at_the_end || second.at_the_end;
  return first;
}

/// Each list starts from the likeliest, which wins where several fit alike.
class Candidates {
 public:
  Candidates(const Case& c, const Problem& problem)
      : case_(c), problem_(problem), longest_(longest_sequence(problem)), faults_(problem) {}

  /// Those that do not depend on a chunk size.
  std::vector<Candidate> of_tokens() {
    add_conventions();
    add_x_kinds();
    add_gates();
    add_heads_first_gates();
    add_states();
    add_orders();
    add_rounded_gates();
    return std::exchange(list_, {});
  }

  /// `all_faults` adds the rarer ones.
  std::vector<Candidate> of_chunks(Index size, bool all_faults) {
    if ((all_faults || size % 16 == 0) && size < longest_) add_chunk_loops(size);
    if (all_faults && size > 1) add_chunk_inputs(size);
    for (const ChunkFault& fault : faults_.all) {
      if (all_faults || fault.common) add_fault(fault, size, Scope::every_chunk);
    }
    return std::exchange(list_, {});
  }

  std::vector<Candidate> of_last_chunks(Index size) {
    bool some_whole = false;
    for (Index n = 0; n < problem_.shape.sequences; ++n) {
      const Index length = problem_.sequence(n).length();
      some_whole = some_whole || (length > 0 && length % size == 0);
    }
    for (const ChunkFault& fault : faults_.all) {
      add_fault(fault, size, Scope::last_chunk);
      if (some_whole && problem_.cu_seqlens) add_fault(fault, size, Scope::partial_chunk);
    }
    return std::exchange(list_, {});
  }

  std::vector<Candidate> of_drift() {
    add_rounded_states();
    add_gate_sums_in_f32();
    return std::exchange(list_, {});
  }

  /// None unless a gate is so large that it costs a sum in f32 ten bits.
  std::vector<Candidate> of_huge_gates() {
    const Tensor gates(case_.log_decay, DType::f64);
    if (gates && std::ranges::any_of(gates.elements<double>(), [](double g) { return g < -1e3; })) {
      add_gate_sums_in_f32();
    }
    return std::exchange(list_, {});
  }

 private:
  using Change = std::function<void(Hypothesis&)>;
  enum class Scope : std::uint8_t { every_chunk, last_chunk, partial_chunk };

  Candidate& add(const Mistake& mistake, Change change) {
    list_.push_back({mistake.name, mistake.explanation, mistake.remedy, "", {std::move(change)}});
    return list_.back();
  }

  Candidate& add_algorithm(const Mistake& mistake, const Algorithm& algorithm, Index chunk = 0) {
    Candidate& candidate = add(mistake, [algorithm](Hypothesis& h) {
      h.algorithm = algorithm;
      h.chunked = {};
    });
    candidate.chunk = chunk;
    return candidate;
  }

  Candidate& add_gathering(const Mistake& mistake, const Edit& edit) {
    return add(mistake, [edit](Hypothesis& h) { h.edits.push_back(edit); });
  }

  Candidate& add_edit(const Mistake& mistake, const std::function<void(Head&)>& edit) {
    return add_gathering(mistake, [edit](Head& head, const Sequence&, Index) { edit(head); });
  }

  void add_fault(const ChunkFault& fault, Index size, Scope scope) {
    const auto change = [apply = fault.apply, size, scope](Hypothesis& h) {
      h.chunked.size = size;
      if (scope == Scope::partial_chunk) h.chunked.last_if_partial = true;
      if (scope == Scope::every_chunk) apply(h.chunked.earlier);
      apply(h.chunked.last);
    };
    Candidate c{fault.name, fault.explanation, fault.remedy, fault.term, {change}, "", size};
    if (scope != Scope::every_chunk) {
      c.name += "-in-last-chunk";
      c.explanation += scope == Scope::last_chunk ? ", in the last chunk only"
                                                  : ", in a partial last chunk only";
      c.at_the_end = true;
    } else if (fault.name == kTransposedGram.name) {
      c.option = "variant=transposed-gram variant_chunk=" + std::to_string(size);
    }
    list_.push_back(std::move(c));
  }

  /// α becomes `alpha(g)`.
  Candidate& add_gate(const Mistake& mistake, double (*alpha)(double)) {
    const Gate gate = problem_.log_decay;
    return add_gathering(mistake, [gate, alpha](Head& h, const Sequence& s, Index head) {
      for (Index key = 0; key < h.alpha.cols(); ++key) {
        const auto g = gather_gate(gate, s, head, 0.0, key);
        for (Index t = 0; t < h.length(); ++t) h.alpha(t, key) = alpha(g(t));
      }
    });
  }

  [[nodiscard]] StateLayout other_layout() const {
    return case_.state_layout == StateLayout::kv ? StateLayout::vk : StateLayout::kv;
  }
  [[nodiscard]] View misread_initial() const {
    return read_as(case_.initial_state.view(), problem_.shape, other_layout());
  }
  [[nodiscard]] bool square() const { return problem_.shape.key_dim == problem_.shape.value_dim; }

  /// Adds one more convention: alone, and on top of each candidate so far.
  void branch(const Mistake& mistake, const std::string& option, const Change& change) {
    const std::size_t count = list_.size();
    add(mistake, change).option = option;
    for (std::size_t i = 0; i < count; ++i) {
      Candidate candidate = list_[i];
      append_clause(candidate.option, option, " ");
      candidate.changes.push_back(change);
      list_.push_back(std::move(candidate));
    }
  }

  /// Every combination, since a library that differs in one convention often does in two.
  void add_conventions() {
    const Shape& s = problem_.shape;
    if (s.key_heads != s.value_heads || s.query_heads != s.value_heads) {
      const bool tiled = problem_.head_map == HeadMap::tiled;
      branch(kWrongHeadMap, tiled ? "head_map=interleaved" : "head_map=tiled", [=](Hypothesis& h) {
        h.problem.head_map = tiled ? HeadMap::interleaved : HeadMap::tiled;
      });
    }
    const char* layout = other_layout() == StateLayout::vk ? "state_layout=vk" : "state_layout=kv";
    branch(kTransposedState, square() || !case_.initial_state ? layout : "",
           [initial = misread_initial(), other = other_layout()](Hypothesis& h) {
             h.problem.initial = initial;
             h.final_layout = other;
           });
    // Normalising a vector that is nearly unit, and rounding it, is much like leaving it alone.
    std::size_t first = list_.size();
    branch(problem_.l2norm ? kMissingL2norm : kUnexpectedL2norm,
           problem_.l2norm ? "l2norm=false" : "l2norm=true",
           [](Hypothesis& h) { h.problem.l2norm = !h.problem.l2norm; });
    for (; first < list_.size(); ++first) list_[first].rounds = true;
    branch(kWrongScale, "", [](Hypothesis&) {});
    for (; first < list_.size(); ++first) list_[first].fits_scale = true;
    std::ranges::stable_sort(list_, {}, [](const Candidate& c) { return c.changes.size(); });
  }

  void add_x_kinds() {
    const XKind x_kind = problem_.x_kind;
    add_edit(kWrongQuery, [](Head& h) { h.q = h.k; });
    if (x_kind == XKind::none) return;
    if (x_kind == XKind::key_and_query) {
      add_edit(kLambdaIgnored, [](Head& h) { h.x = h.k; }).option =
          case_.log_decay ? "rule=gdn" : "rule=deltanet";
      add_edit(kScaleInsideX, [](Head& h) { h.x = h.k + h.scale * (h.x - h.k); });
      add_edit(kLambdaSign, [](Head& h) { h.x = 2 * h.k - h.x; });
    }
    if (x_kind == XKind::given) add_edit(kXIgnored, [](Head& h) { h.x = h.k; });
    if (x_kind != XKind::key) add_edit(kWriteAlongX, [](Head& h) { h.k = h.x; });
    if (x_kind != XKind::key) add_edit(kWrongQuery, [](Head& h) { h.q = h.x; });
    if (x_kind != XKind::key) {
      add_edit(kXNormalised, [](Head& h) {
        for (Index t = 0; t < h.length(); ++t) {
          h.x.row(t) /= std::sqrt(h.x.row(t).squaredNorm() + kL2Epsilon);
        }
      });
    }
    add_edit(kMissingErase, [](Head& h) { h.x.setZero(); }).option =
        x_kind != XKind::given ? "rule=linear" : "";
    for (const bool on_value : {true, false}) {
      add_edit(on_value ? kBetaOnValueOnly : kBetaOnPredictionOnly, [=](Head& h) {
        Mat& side = on_value ? h.v : h.x;
        side = h.beta.asDiagonal() * side;
        h.beta.setOnes();
      });
    }
  }

  void add_gates() {
    if (problem_.beta) {
      // Where every β is above 1, these two are the same, and the first claims less.
      add_edit(kBetaClamped, [](Head& h) { h.beta = h.beta.cwiseMin(1.0); });
      add_edit(kBetaIgnored, [](Head& h) { h.beta.setOnes(); });
      add_edit(kBetaTwice, [](Head& h) { h.beta = h.beta.cwiseProduct(h.beta); });
      add_edit(kShiftedBeta, [](Head& h) {
        for (Index t = h.length() - 1; t > 0; --t) h.beta(t) = h.beta(t - 1);
      });
    }
    if (!problem_.log_decay) return;
    add_gate(kLinearGate, [](double g) { return g; });
    add_gate(kGateBase, [](double g) { return std::exp2(g); });
    add_edit(kDecayIgnored, [](Head& h) { h.alpha.setOnes(); });
    for (const double lowest : {std::exp(-5.0), std::exp(-10.0), std::exp(-20.0)}) {
      add_edit(kGateFloor, [=](Head& h) { h.alpha = h.alpha.cwiseMax(lowest); });
    }
    add_gate(kGateSign, [](double g) { return std::exp(-g); });
    add_gate(kDecayTwice, [](double g) { return std::exp(2 * g); });
  }

  /// Token t takes entry t mod `period` of `values` for one of its gates.
  Candidate& add_misread_gate(const Mistake& mistake, Gate Problem::*field, const Gate& values,
                              Index period) {
    return add_gathering(mistake, [=](Head& h, const Sequence& s, Index head) {
      for (Index key = 0; key < (field == &Problem::log_decay ? h.alpha.cols() : 1); ++key) {
        const auto read = gather_gate(values, s, head, 0.0, key);
        for (Index t = 0; t < h.length(); ++t) {
          const double value = read(t % period);
          if (field == &Problem::log_decay) h.alpha(t, key) = std::exp(value);
          if (field == &Problem::beta) h.beta(t) = value;
          if (field == &Problem::lambda) h.x.row(t) = h.k.row(t) + value * h.q.row(t);
        }
      }
    });
  }

  void add_heads_first_gates() {
    const Index tokens = problem_.shape.tokens;
    for (const GateMistakes& mistakes : kGateMistakes) {
      Gate gate = problem_.*mistakes.gate;
      auto& strides = gate.values.strides;
      if (!gate || strides[1] != problem_.shape.value_heads * strides[2]) continue;  // broadcast
      strides[1] = strides[2];
      strides[2] *= tokens;
      add_misread_gate(mistakes.heads_first, mistakes.gate, gate, tokens);
    }
  }

  /// Mistakes in what a chunk loads.
  void add_chunk_inputs(Index size) {
    for (const GateMistakes& mistakes : kGateMistakes) {
      const Gate& gate = problem_.*mistakes.gate;
      if (!gate || size >= longest_) continue;
      add_misread_gate(mistakes.not_advanced, mistakes.gate, gate, size).chunk = size;
    }
    for (const Padding padding : {Padding::last_gate, Padding::last_token}) {
      Candidate& candidate = add(kTailPadding, [=](Hypothesis& h) {
        h.chunked.size = size;
        h.chunked.last.padding = padding;
      });
      candidate.chunk = size;
      candidate.at_the_end = true;
    }
    if (!problem_.log_decay) return;
    Candidate& sum = add_gate_sum(kGateSumInBf16, DType::bf16, size, -1e4);
    sum.chunk = size;
    sum.rounds = true;
  }

  void add_states() {
    const bool several = problem_.shape.sequences > 1;
    if (case_.initial_state) {
      add(kInitialStateIgnored, [](Hypothesis& h) { h.problem.initial = {}; });
      add(kTransposedInitial,
          [view = misread_initial()](Hypothesis& h) { h.problem.initial = view; });
      add(kTransposedFinal, [other = other_layout()](Hypothesis& h) { h.final_layout = other; });
      if (several) add(kFirstStateReused, [](Hypothesis& h) { h.problem.initial.strides[0] = 0; });
    }
    if (several) add(kStateLeak, [](Hypothesis& h) { h.leaks = true; });
    add_algorithm(kStaleFinal, storing_early(1));
  }

  void add_orders() {
    using enum Stage;
    add_algorithm(kReadBeforeWrite, in_order({decay, read, predict, write}));
    if (!problem_.log_decay) return;
    add_algorithm(kReadBeforeWrite, in_order({read, decay, predict, write}));
    add_algorithm(kDecayAfterWrite, in_order({predict, write, decay, read}));
    add_algorithm(kDecayAfterWrite, in_order({predict, write, read, decay}));
    add_algorithm(kUndecayedPrediction, in_order({predict, decay, write, read}));
    add_edit(kShiftedGate, [](Head& h) {
      for (Index t = h.length() - 1; t > 0; --t) h.alpha.row(t) = h.alpha.row(t - 1);
      if (h.length() > 0) h.alpha.row(0).setOnes();
    });
  }

  void add_chunk_loops(Index size) {
    add_algorithm(kStateNotCarried, forgetting_between_chunks(size), size);
    add_algorithm(kTailDropped, dropping_tail(size, true), size).at_the_end = true;
    add_algorithm(kTailDropped, dropping_tail(size, false), size).at_the_end = true;
    add_algorithm(kStaleFinal, storing_early(size), size).at_the_end = true;
  }

  void add_rounded_gates() {
    constexpr int kBits = bits_of(DType::bf16);
    const std::size_t first = list_.size();
    if (problem_.beta) add_edit(kBetaInBf16, [](Head& h) { h.beta = rounded(h.beta, kBits); });
    if (problem_.log_decay) {
      add_gate(kGateInBf16, [](double g) { return std::exp(round_to_bits(g, kBits)); });
      add_edit(kGateInBf16, [](Head& h) { h.alpha = rounded(h.alpha, kBits); });
    }
    for (std::size_t i = first; i < list_.size(); ++i) list_[i].rounds = true;
  }

  void add_rounded_states() {
    using enum Stage;
    for (const DType type : {DType::bf16, DType::f16}) {
      const Mistake& mistake = type == DType::bf16 ? kStateInBf16 : kStateInF16;
      const auto add_rounding = [&](const Algorithm& algorithm, Index size) {
        add_algorithm(mistake, algorithm, size).drifts_at = bits_of(type);
        if (!case_.initial_state) return;
        // A state that is kept in a type is also loaded into it.
        const auto loaded = [type, algorithm](const Head& head, Mat& state) {
          state = rounded(state, bits_of(type));
          return algorithm(head, state);
        };
        add_algorithm(mistake, loaded, size).drifts_at = bits_of(type);
      };
      const Stage round = type == DType::bf16 ? round_to_bf16 : round_to_f16;
      add_rounding(in_order({decay, predict, write, round, read}), 0);
      add_rounding(in_order({decay, predict, write, read, round}), 0);
      add_rounding(in_order({decay, round, predict, write, round, read}), 0);
      for (const Index size : {64, 32, 16}) {
        add_rounding(in_chunks(size, rounding_state_after(type)), size);
      }
    }
  }

  /// Several chunk sizes fit about as well, so none is reported.
  void add_gate_sums_in_f32() {
    if (!problem_.log_decay) return;
    for (const double lowest : {-std::numeric_limits<double>::infinity(), -1e4}) {
      for (const Index size : {64, 32, 16, 128}) {
        add_gate_sum(kGateSumInF32, DType::f32, size, lowest).drifts_at = bits_of(DType::f32);
      }
    }
  }

  /// The running sum of g, clamped at `lowest`, in `type`. It is summed in f32 or better.
  Candidate& add_gate_sum(const Mistake& mistake, DType type, Index size, double lowest) {
    const auto edit = [=, gate = problem_.log_decay](Head& h, const Sequence& s, Index head) {
      for (Index key = 0; key < h.alpha.cols(); ++key) {
        const auto g = gather_gate(gate, s, head, 0.0, key);
        double sum = 0;
        for (Index t = 0; t < h.length(); ++t) {
          const double before = t % size == 0 ? 0 : sum;
          sum = round_to_bits(before + std::fmax(g(t), lowest), bits_of(DType::f32));
          h.alpha(t, key) =
              std::exp(round_to_bits(sum, bits_of(type)) - round_to_bits(before, bits_of(type)));
        }
      }
    };
    return add_gathering(mistake, edit);
  }

  const Case& case_;
  const Problem& problem_;
  Index longest_;
  ChunkFaults faults_;
  std::vector<Candidate> list_;
};

}  // namespace qdelta::detail::checker
