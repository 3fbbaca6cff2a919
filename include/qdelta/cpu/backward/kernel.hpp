// The backward pass over a sequence: recompute its states, then go through it in reverse.
#pragma once

#include <cmath>

#include "qdelta/cpu/backward/head_sums.hpp"
#include "qdelta/cpu/backward/recompute.hpp"
#include "qdelta/cpu/backward/vectors.hpp"

namespace qdelta::detail::cpu {

/// A sequence is cut into segments whose states, one for each chunk, fit a budget. Only the first
/// state of each segment is kept throughout; the others are recomputed when their segment is
/// reached. Gradients are linear in those of the results, so each output head is a pass of its own.
template <class S>
class BackwardKernel {
  using Real = typename S::Real;
  static constexpr Index kPanel = kTileWidth<S>;

 public:
  BackwardKernel(const BackwardProblem& problem, const BackwardTask& task, Arena& arena)
      : problem_(problem.forward),
        given_(problem.given),
        wanted_(problem.wanted),
        task_(task),
        chunk_(problem_, arena),
        recomputation_(chunk_, problem_, arena, prefetcher_),
        products_(chunk_, problem_, arena, prefetcher_),
        vectors_(chunk_, products_, problem_, arena),
        keys_(problem_.shape.key_dim),
        width_(products_.width()),
        size_(chunk_size(problem_)),
        chunks_(ceil_div(problem_.sequence(task.sequence).length(), size_)),
        d_q_(by_chunk(wanted_.q, arena)),
        d_k_(by_chunk(wanted_.k, arena)),
        d_v_(by_chunk(wanted_.v, arena)),
        d_x_(by_chunk(wanted_.x, arena)),
        d_log_decay_(by_chunk(wanted_.log_decay, arena)),
        d_beta_(by_chunk(wanted_.beta, arena)),
        d_lambda_(by_chunk(wanted_.lambda, arena)),
        d_initial_(problem_, task, arena, wanted_.initial_state.shape[1], width_ / kPanel, keys_,
                   kPanel) {
    Arena one;
    const SavedChunk measured(problem_, width_, one);
    saved_bytes_ = one.used();
    const Index affordable = kKeptStateBytes / (state_size() * Index{sizeof(Real)} + saved_bytes_);
    const auto balanced = static_cast<Index>(std::sqrt(static_cast<double>(chunks_)));
    segment_ = max_of(min_of(chunks_, max_of(affordable, balanced)), 1);
    segments_ = ceil_div(chunks_, segment_);
    g_ = arena.take<Real>(state_size());
    saved_ = arena.take<std::byte>(segment_ * saved_bytes_);
    states_ = arena.take<Real>((segments_ + segment_ + 1) * state_size());
  }

  void run(const Sequence& sequence) {
    sequence_ = sequence;
    for (Index chunk = 0; chunk < segment_; ++chunk) saved_chunk(chunk).packing.clear();
    const Shape& shape = problem_.shape;
    const Index heads = shape.output_heads();
    for (Index member = 0; member < heads / task_.groups; ++member) {
      out_head_ = problem_.sharing_head(task_.group, member, heads, task_.groups);
      head_ = problem_.shared_head(out_head_, heads, shape.value_heads);
      query_in_group_ = problem_.head_map == HeadMap::tiled
                            ? out_head_ / shape.value_heads
                            : out_head_ % problem_.query_group_size();
      run_head();
    }
  }

 private:
  /// What recomputation saves for the reverse pass, beside the state.
  struct SavedChunk {
    Packing<S> packing;
    Rows<Real> errors;

    SavedChunk(const Problem& problem, Index width, Arena& arena)
        : packing(problem, arena), errors(arena.take_rows<Real>(chunk_size(problem), width)) {}
  };

  /// A chunk of a [B, T, H, D] gradient is C rows, and of a [B, T, H] one a single row.
  SharedGradient<S> by_chunk(const MutableView& gradient, Arena& arena) const {
    const bool vectors = gradient.rank() == 4;
    return {problem_,
            task_,
            arena,
            gradient.shape[2],
            chunks_,
            vectors ? size_ : 1,
            vectors ? gradient.shape[3] : size_};
  }

  [[nodiscard]] Tokens tokens_of(Index chunk) const {
    const Index first = sequence_.begin + chunk * size_;
    return {sequence_.row, first, min_of(size_, sequence_.end - first)};
  }

  [[nodiscard]] Index state_size() const { return PanelState<S>::elements(keys_, width_); }

  /// The first state of each segment has a place of its own. The rest share theirs.
  [[nodiscard]] PanelState<S> state_before(Index chunk) const {
    const Index within = chunk == chunks_ ? segment_ : chunk % segment_;
    const Index place = within == 0 ? chunk / segment_ : segments_ + within;
    return {states_ + place * state_size(), keys_, width_};
  }
  [[nodiscard]] PanelState<S> g() const { return {g_, keys_, width_}; }

  [[nodiscard]] std::byte* saved_memory(Index chunk) const {
    return saved_ + chunk % segment_ * saved_bytes_;
  }
  [[nodiscard]] SavedChunk saved_chunk(Index chunk) const {
    Arena arena(saved_memory(chunk));
    return {problem_, width_, arena};
  }

  void run_head() {
    const Index n = task_.sequence;
    state_before(0).read(state_block(problem_.initial, n, head_));
    g().read(query_in_group_ == 0 ? state_block(given_.final_state, n, head_) : Block{});
    for (Index chunk = 0; chunk < chunks_; ++chunk) recompute(chunk);
    for (Index segment = segments_ - 1; segment >= 0; --segment) {
      const Index first = segment * segment_;
      const Index end = min_of(first + segment_, chunks_);
      for (Index chunk = first; end < chunks_ && chunk < end; ++chunk) recompute(chunk);
      for (Index chunk = end - 1; chunk >= first; --chunk) reverse(chunk);
    }
    const MutableBlock d_initial = state_block(wanted_.initial_state, n, head_);
    for (Index column = 0; column < width_; column += kPanel) {
      d_initial_.add(out_head_, column / kPanel, g().panel(column).rows(),
                     d_initial.some_columns(column, kPanel));
    }
  }

  void recompute(Index chunk) {
    const Tokens tokens = tokens_of(chunk);
    const SavedChunk saved = saved_chunk(chunk);
    chunk_.prepare(saved.packing, tokens, head_, query_in_group_);
    Pack<S>::read(token_block(problem_.v, tokens, head_), saved.errors, width_);
    prefetcher_.clear();
    prefetch_inputs(chunk + 1, problem_.v);
    start_prefetch(recomputation_.prefetch_steps());
    recomputation_.run(state_before(chunk), saved.errors, state_before(chunk + 1));
  }

  void reverse(Index chunk) {
    const Tokens tokens = tokens_of(chunk);
    const SavedChunk saved = saved_chunk(chunk);
    chunk_.prepare(saved.packing, tokens, head_, query_in_group_);
    const Rows<Real> d_out = products_.d_value_out.alternate(1);
    if (given_.out) {
      Pack<S>::read(token_block(given_.out, tokens, out_head_), d_out, width_);
    } else {
      Pack<S>::fill(d_out, tokens.count, width_, 0);
    }
    for (Index i = 0; i < tokens.count; ++i) {
      S::scale(d_out[i], static_cast<Real>(problem_.scale), d_out[i], width_);
    }
    prefetcher_.clear();
    for_each_gradient(tokens,
                      [&](const SharedGradient<S>& sum, Rows<Real>, const MutableBlock& to) {
                        sum.prefetch(prefetcher_, out_head_, chunk, to);
                      });
    prefetch_inputs(chunk - 1, given_.out);
    start_prefetch(products_.prefetch_steps());
    products_.reverse(state_before(chunk), saved.errors, g(), state_before(max_of(chunk - 1, 0)));
    vectors_.compute();
    for_each_gradient(tokens,
                      [&](const SharedGradient<S>& sum, Rows<Real> share, const MutableBlock& to) {
                        sum.add(out_head_, chunk, share, to);
                      });
  }

  /// Calls `visit(sum over heads, this head's share, the caller's block)`.
  template <class Visit>
  void for_each_gradient(Tokens tokens, const Visit& visit) const {
    visit(d_q_, vectors_.q(), own_block(wanted_.q, tokens));
    visit(d_k_, vectors_.k(), own_block(wanted_.k, tokens));
    visit(d_x_, vectors_.x(), own_block(wanted_.x, tokens));
    visit(d_v_, products_.d_value_out.alternate(0), own_block(wanted_.v, tokens));
    visit(d_beta_, {products_.d_beta, 0}, own_block(wanted_.beta, tokens));
    visit(d_lambda_, {vectors_.lambda, 0}, own_block(wanted_.lambda, tokens));
    visit(d_log_decay_, vectors_.log_decay, own_block(wanted_.log_decay, tokens));
  }

  /// The head of a [B, T, H, …] tensor that serves the current output head.
  template <class Void>
  [[nodiscard]] Index own_head(const BasicView<Void>& tensor) const {
    return problem_.shared_head(out_head_, problem_.shape.output_heads(), tensor.shape[2]);
  }

  template <class Void>
  [[nodiscard]] BasicBlock<Void> own_block(const BasicView<Void>& tensor, Tokens tokens) const {
    if (!tensor) return {};
    return tensor.rank() == 4 ? token_block(tensor, tokens, own_head(tensor))
                              : gate_block(tensor, tokens, own_head(tensor));
  }

  /// `values` is v for recomputation, and do for the reverse pass.
  void prefetch_inputs(Index chunk, const View& values) {
    if (chunk < 0 || chunk >= chunks_) return;
    const Tokens tokens = tokens_of(chunk);
    prefetcher_.add(saved_memory(chunk), saved_bytes_);
    chunk_.prefetch(prefetcher_, saved_chunk(chunk).packing, tokens, head_, query_in_group_);
    prefetcher_.add(own_block(values, tokens));
  }

  void start_prefetch(Index steps) { prefetcher_.spread_over(steps); }

  const Problem& problem_;
  const OutputGradients& given_;
  const InputGradients& wanted_;
  const BackwardTask& task_;
  Prefetcher prefetcher_;
  Chunk<S> chunk_;
  Recomputation<S> recomputation_;
  StateProducts<S> products_;
  VectorGradients<S> vectors_;
  Index keys_;
  Index width_;
  Index size_;
  Index chunks_;
  SharedGradient<S> d_q_, d_k_, d_v_, d_x_, d_log_decay_, d_beta_, d_lambda_, d_initial_;
  Index segment_ = 1;  ///< chunks in each
  Index segments_ = 0;
  Index saved_bytes_ = 0;
  Real* g_;
  std::byte* saved_;
  Real* states_;

  Sequence sequence_{};
  Index out_head_ = 0;
  Index head_ = 0;
  Index query_in_group_ = 0;
};

}  // namespace qdelta::detail::cpu
