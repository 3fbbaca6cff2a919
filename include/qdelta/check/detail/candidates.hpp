// Every mistake that a case leaves room for, as a hypothesis to evaluate.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>
#include <utility>
#include <vector>

#include "qdelta/check/detail/algorithms.hpp"
#include "qdelta/check/detail/mistakes.hpp"
#include "qdelta/check/detail/pattern.hpp"

namespace qdelta::detail::checker {

struct Candidate {
  const Mistake* mistake = nullptr;
  Hypothesis hypothesis{};
  std::string option{};  ///< what makes the case agree, if anything does
  Index chunk = 0;
  bool fits_scale = false;  ///< the scale is whatever fits the output best
  bool causal = true;       ///< an output does not depend on how many tokens follow
  int rounds_to = 0;        ///< bits, for a mistake of rounding, which repeats only roughly
};

/// Lists them from the likeliest, which wins where several fit alike.
class Candidates {
 public:
  Candidates(const Case& c, const Hypothesis& base, Index users_chunk)
      : case_(c), base_(base), problem_(base.problem), longest_(longest_sequence(base.problem)) {
    add_conventions();
    add_x_kinds();
    add_gates();
    add_states();
    add_orders();
    std::vector<Index> sizes{64, 32, 16, 128, 8, 256, 4, 48, 24, 96, 12, 2};
    if (users_chunk > 0) sizes.insert(sizes.begin(), users_chunk);
    bool whole = false;  // all sizes from the longest sequence's up are the same
    for (const Index size : sizes) {
      if (size < longest_ || !std::exchange(whole, true)) add_chunks(size);
    }
    add_roundings();
  }

  std::vector<Candidate> all;

 private:
  using Edit = decltype(Hypothesis::edit);

  Candidate& add(const Mistake& mistake) { return all.emplace_back(Candidate{&mistake, base_}); }

  Candidate& add(const Mistake& mistake, Algorithm algorithm, Index chunk = 0) {
    Candidate& candidate = add(mistake);
    candidate.hypothesis.algorithm = std::move(algorithm);
    candidate.chunk = chunk;
    return candidate;
  }

  void add_edit(const Mistake& mistake, const std::function<void(Head&)>& edit) {
    add(mistake).hypothesis.edit = [edit](Head& head, const Sequence&, Index) { edit(head); };
  }

  /// α becomes `alpha(g)`.
  void add_gate(const Mistake& mistake, double (*alpha)(double)) {
    add(mistake).hypothesis.edit = [gate = problem_.log_decay, alpha](Head& h, const Sequence& s,
                                                                      Index head) {
      for (Index key = 0; key < h.alpha.cols(); ++key) {
        const auto g = gather_gate(gate, s, head, 0.0, key);
        for (Index t = 0; t < h.length(); ++t) h.alpha(t, key) = alpha(g(t));
      }
    };
  }

  [[nodiscard]] StateLayout other_layout() const {
    return case_.state_layout == StateLayout::kv ? StateLayout::vk : StateLayout::kv;
  }
  [[nodiscard]] View misread_initial() const {
    return read_as(case_.initial_state.view(), problem_.shape, other_layout());
  }
  [[nodiscard]] bool square() const { return problem_.shape.key_dim == problem_.shape.value_dim; }

  /// Adds a copy of each candidate so far, with one more convention changed.
  template <class Change>
  void branch(const Mistake& mistake, const std::string& option, const Change& change) {
    for (std::size_t i = 0, count = all.size(); i < count; ++i) {
      Candidate candidate = all[i];
      if (candidate.mistake == nullptr) candidate.mistake = &mistake;
      append_clause(candidate.option, option, " ");
      change(candidate);
      all.push_back(std::move(candidate));
    }
  }

  /// Every combination, since a library that differs in one convention often does in two.
  void add_conventions() {
    all.push_back({.hypothesis = base_});
    const Shape& s = problem_.shape;
    if (s.key_heads != s.value_heads || s.query_heads != s.value_heads) {
      const bool tiled = problem_.head_map == HeadMap::tiled;
      branch(kWrongHeadMap, tiled ? "head_map=interleaved" : "head_map=tiled", [&](Candidate& c) {
        c.hypothesis.problem.head_map = tiled ? HeadMap::interleaved : HeadMap::tiled;
      });
    }
    const char* layout = other_layout() == StateLayout::vk ? "state_layout=vk" : "state_layout=kv";
    branch(kTransposedState, square() || !case_.initial_state ? layout : "", [&](Candidate& c) {
      c.hypothesis.problem.initial = misread_initial();
      c.hypothesis.final_layout = other_layout();
    });
    branch(problem_.l2norm ? kMissingL2norm : kUnexpectedL2norm,
           problem_.l2norm ? "l2norm=false" : "l2norm=true",
           [&](Candidate& c) { c.hypothesis.problem.l2norm = !problem_.l2norm; });
    branch(kWrongScale, "", [](Candidate& c) { c.fits_scale = true; });
    all.erase(all.begin());
    // Fewest changes first.
    std::ranges::stable_sort(all, {}, [](const Candidate& c) {
      return std::ranges::count(c.option, '=') + (c.fits_scale ? 1 : 0);
    });
  }

  void add_x_kinds() {
    const XKind x_kind = problem_.x_kind;
    if (x_kind == XKind::none) return;
    if (x_kind == XKind::key_and_query) {
      add_edit(kLambdaIgnored, [](Head& h) { h.x = h.k; });
      all.back().option = case_.log_decay ? "rule=gdn" : "rule=deltanet";
      add_edit(kScaleInsideX, [](Head& h) { h.x = h.k + h.scale * (h.x - h.k); });
      add_edit(kLambdaSign, [](Head& h) { h.x = 2 * h.k - h.x; });
    }
    if (x_kind == XKind::given) add_edit(kXIgnored, [](Head& h) { h.x = h.k; });
    if (x_kind != XKind::key) add_edit(kWriteAlongX, [](Head& h) { h.k = h.x; });
    add_edit(kMissingErase, [](Head& h) { h.x.setZero(); });
    if (x_kind != XKind::given) all.back().option = "rule=linear";
    add_edit(kBetaOnValueOnly, [](Head& h) {
      h.v = h.beta.asDiagonal() * h.v;
      h.beta.setOnes();
    });
  }

  void add_gates() {
    if (problem_.beta) add_edit(kBetaIgnored, [](Head& h) { h.beta.setOnes(); });
    if (!problem_.log_decay) return;
    add_gate(kLinearGate, [](double g) { return g; });
    add_gate(kGateBase, [](double g) { return std::exp2(g); });
    add_edit(kDecayIgnored, [](Head& h) { h.alpha.setOnes(); });
  }

  void add_states() {
    const bool several = problem_.shape.sequences > 1;
    if (case_.initial_state) {
      add(kInitialStateIgnored).hypothesis.problem.initial = {};
      add(kTransposedInitial).hypothesis.problem.initial = misread_initial();
      add(kTransposedFinal).hypothesis.final_layout = other_layout();
      if (several) add(kFirstStateReused).hypothesis.problem.initial.strides[0] = 0;
    }
    if (several) add(kStateLeak).hypothesis.leaks = true;
  }

  void add_orders() {
    using enum Stage;
    add(kReadBeforeWrite, in_order({decay, read, predict, write}));
    if (!problem_.log_decay) return;
    add(kReadBeforeWrite, in_order({read, decay, predict, write}));
    add(kDecayAfterWrite, in_order({predict, write, decay, read}));
    add(kDecayAfterWrite, in_order({predict, write, read, decay}));
    add(kUndecayedPrediction, in_order({predict, decay, write, read}));
    add_edit(kShiftedGate, [](Head& h) {
      for (Index t = h.length() - 1; t > 0; --t) h.alpha.row(t) = h.alpha.row(t - 1);
      if (h.length() > 0) h.alpha.row(0).setOnes();
    });
  }

  void add_chunks(Index size) {
    const auto add_step = [&](const Mistake& mistake, const Algorithm& step) {
      add(mistake, in_chunks(size, step), size);
    };
    const bool erases = problem_.x_kind != XKind::none;
    if (erases && problem_.x_kind != XKind::key) {
      add_step(kTransposedGram, transposed_gram_step());
      all.back().option = "variant=transposed-gram variant_chunk=" + std::to_string(size);
    }
    if (problem_.log_decay) {
      add_step(kMissingOutputRatios, without_ratios({&Chunk::p}));
      if (erases) add_step(kMissingRatios, without_ratios({&Chunk::a}));
      if (erases) add_step(kMissingRatios, without_ratios({&Chunk::a, &Chunk::p}));
      add_step(kMissingRatios, without_ratios({&Chunk::k_hat}));
      add_step(kMissingRatios, without_ratios({&Chunk::a, &Chunk::p, &Chunk::k_hat}));
    }
    if (size % 16 != 0 && size != 8) return;  // the rarer mistakes, at the commoner sizes only
    if (square()) add_step(kTransposedRead, reading_transpose(reference::recurrent<double>));
    if (square() && problem_.log_decay) {
      add_step(kTransposedRead, reading_transpose(without_ratios({&Chunk::p})));
    }
    if (erases) add_step(kMissingSolve, altered([](Chunk& c, const Head&) { c.a.setZero(); }));
    if (erases) add_step(kSolveSign, altered([](Chunk& c, const Head&) { c.a *= -1; }));
    if (size >= longest_) return;
    add(kStateNotCarried, forgetting_between_chunks(size), size);
    add(kTailDropped, dropping_tail(size, true), size).causal = false;
    add(kTailDropped, dropping_tail(size, false), size);
  }

  void add_roundings() {
    using enum Stage;
    for (const DType type : {DType::bf16, DType::f16}) {
      const Mistake& mistake = type == DType::bf16 ? kStateInBf16 : kStateInF16;
      const Stage round = type == DType::bf16 ? round_to_bf16 : round_to_f16;
      const std::size_t first = all.size();
      add(mistake, in_order({decay, predict, write, round, read}));
      add(mistake, in_order({decay, predict, write, read, round}));
      add(mistake, in_order({decay, round, predict, write, round, read}));
      for (const Index size : {64, 32, 16}) {
        add(mistake, in_chunks(size, rounding_state_after(type)), size);
      }
      // A state that is kept in a type is also loaded into it.
      for (std::size_t i = first, last = all.size(); i < last; ++i) {
        all[i].rounds_to = bits_of(type);
        if (!case_.initial_state) continue;
        Candidate loaded = all[i];
        loaded.hypothesis.algorithm = [type, then = all[i].hypothesis.algorithm](const Head& head,
                                                                                 Mat& state) {
          state = rounded(state, bits_of(type));
          return then(head, state);
        };
        all.push_back(std::move(loaded));
      }
    }
    if (!problem_.log_decay) return;
    for (const Index size : {64, 32, 16, 128}) add_gate_sum(size);
  }

  void add_gate_sum(Index size) {
    Candidate& candidate = add(kGateSumInF32, base_.algorithm, size);
    candidate.rounds_to = bits_of(DType::f32);
    candidate.hypothesis.edit = [gate = problem_.log_decay, size](Head& h, const Sequence& s,
                                                                  Index head) {
      for (Index key = 0; key < h.alpha.cols(); ++key) {
        const auto g = gather_gate(gate, s, head, 0.0, key);
        double sum = 0;
        for (Index t = 0; t < h.length(); ++t) {
          const double before = t % size == 0 ? 0 : sum;
          sum = round_to_bits(before + g(t), bits_of(DType::f32));
          h.alpha(t, key) = std::exp(sum - before);
        }
      }
    };
  }

  const Case& case_;
  const Hypothesis& base_;
  const Problem& problem_;
  Index longest_;
};

}  // namespace qdelta::detail::checker
