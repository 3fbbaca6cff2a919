// The backward pass over a sequence: replay it to find the states, then go through it in reverse.
#pragma once

#include "qdelta/cpu/backward_sums.hpp"
#include "qdelta/cpu/backward_vectors.hpp"

namespace qdelta::detail::cpu {

/// A sequence is cut into segments whose states, one for each chunk, fit a budget. Only the first
/// state of each segment is kept throughout; the others are replayed when their segment's turn
/// comes. Gradients are linear in those of the results, so each output head is a pass of its own.
template <class S>
class BackwardKernel {
  using Real = typename S::Real;

 public:
  BackwardKernel(const BackwardProblem& problem, const BackwardTask& task, Arena& arena)
      : problem_(problem.forward),
        given_(problem.given),
        wanted_(problem.wanted),
        task_(task),
        chunk_(problem_, arena, Erasing::spelled),
        products_(chunk_, problem_, arena, ahead_),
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
        d_initial_(problem_, task, arena, wanted_.initial_state.shape[1], 1, keys_, width_) {
    const Index affordable = kKeptStateBytes / (keys_ * width_ * Index{sizeof(Real)});
    const auto balanced = static_cast<Index>(__builtin_sqrt(static_cast<double>(chunks_)));
    segment_ = max_of(min_of(chunks_, max_of(affordable, balanced)), 1);
    segments_ = ceil_div(chunks_, segment_);
    g_ = arena.take_rows<Real>(keys_, width_);
    last_state_ = arena.take_rows<Real>(keys_, width_);
    errors_ = arena.take_rows<Real>(segment_ * size_, width_);
    states_ = arena.take_rows<Real>((segments_ + segment_) * keys_, width_);
  }

  void run(const Sequence& sequence) {
    sequence_ = sequence;
    const Shape& shape = problem_.shape;
    const Index heads = shape.output_heads();
    for (Index member = 0; member < heads / task_.groups; ++member) {
      out_head_ = problem_.sharing_head(task_.group, member, heads, task_.groups);
      head_ = problem_.shared_head(out_head_, heads, shape.value_heads);
      reader_ = problem_.head_map == HeadMap::tiled ? out_head_ / shape.value_heads
                                                    : out_head_ % problem_.readers();
      run_head();
    }
  }

 private:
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

  /// The first state of each segment has a place of its own. The rest share theirs.
  [[nodiscard]] Rows<Real> state_before(Index chunk) const {
    const Index within = chunk % segment_;
    return states_.from((within == 0 ? chunk / segment_ : segments_ + within) * keys_);
  }
  [[nodiscard]] Rows<Real> errors_of(Index chunk) const {
    return errors_.from(chunk % segment_ * size_);
  }

  void read_or_zero(const Block& from, Index rows, Rows<Real> to) const {
    if (from) return Pack<S>::read(from, to, width_);
    Pack<S>::fill(to, rows, width_, 0);
  }

  void run_head() {
    const Index n = task_.sequence;
    read_or_zero(state_block(problem_.initial, n, head_), keys_, state_before(0));
    read_or_zero(reader_ == 0 ? state_block(given_.final_state, n, head_) : Block{}, keys_, g_);
    for (Index chunk = 0; chunk < chunks_; ++chunk) replay(chunk);
    for (Index segment = segments_ - 1; segment >= 0; --segment) {
      const Index first = segment * segment_;
      const Index end = min_of(first + segment_, chunks_);
      for (Index chunk = first; end < chunks_ && chunk < end; ++chunk) replay(chunk);
      for (Index chunk = end - 1; chunk >= first; --chunk) reverse(chunk);
    }
    d_initial_.add(out_head_, 0, g_, state_block(wanted_.initial_state, n, head_));
  }

  void replay(Index chunk) {
    const Tokens tokens = tokens_of(chunk);
    queue_prefetch(chunk + 1, false);
    chunk_.prepare(tokens, head_, reader_, false);
    Pack<S>::read(token_block(problem_.v, tokens, head_), errors_of(chunk), width_);
    const Rows<Real> next = chunk + 1 < chunks_ ? state_before(chunk + 1) : last_state_;
    products_.replay(state_before(chunk), errors_of(chunk), next);
  }

  void reverse(Index chunk) {
    const Tokens tokens = tokens_of(chunk);
    queue_prefetch(chunk - 1, true);
    chunk_.prepare(tokens, head_, reader_);
    const Rows<Real> d_out = products_.flow.alternate(1);
    read_or_zero(token_block(given_.out, tokens, out_head_), tokens.count, d_out);
    for (Index i = 0; i < tokens.count; ++i) {
      S::scale(d_out[i], static_cast<Real>(problem_.scale), d_out[i], width_);
    }
    products_.reverse(state_before(chunk), errors_of(chunk), g_);
    vectors_.compute();

    const auto deliver = [&](const SharedGradient<S>& sum, Rows<Real> share,
                             const MutableView& to) {
      sum.add(out_head_, chunk, share, own_block(to, tokens));
    };
    deliver(d_q_, vectors_.q, wanted_.q);
    deliver(d_k_, vectors_.k, wanted_.k);
    deliver(d_x_, vectors_.x, wanted_.x);
    deliver(d_v_, products_.flow.alternate(0), wanted_.v);
    deliver(d_beta_, {products_.d_beta, 0}, wanted_.beta);
    deliver(d_lambda_, {vectors_.lambda, 0}, wanted_.lambda);
    deliver(d_log_decay_,
            chunk_.per_key() ? vectors_.log_decay : Rows<Real>{vectors_.head_decay, 0},
            wanted_.log_decay);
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

  void queue_prefetch(Index chunk, bool reversing) {
    ahead_.clear();
    if (chunk < 0 || chunk >= chunks_) return;
    const Tokens tokens = tokens_of(chunk);
    ahead_.add(own_block(problem_.k, tokens));
    ahead_.add(own_block(problem_.q, tokens));
    ahead_.add(own_block(problem_.x, tokens));
    ahead_.add(own_block(reversing ? given_.out : problem_.v, tokens));
    if (chunk_.per_key()) ahead_.add(own_block(problem_.log_decay.values, tokens));
    if (reversing) {
      if (d_q_.is_last(out_head_)) ahead_.add(own_block(wanted_.q, tokens));
      if (d_k_.is_last(out_head_)) ahead_.add(own_block(wanted_.k, tokens));
      ahead_.add(own_block(wanted_.v, tokens));
    }
    ahead_.add(errors_of(chunk), size_);
    ahead_.add(state_before(reversing || chunk + 1 == chunks_ ? chunk : chunk + 1), keys_);
    ahead_.spread_over(products_.prefetch_steps());
  }

  const Problem& problem_;
  const OutputGradients& given_;
  const InputGradients& wanted_;
  const BackwardTask& task_;
  Prefetcher ahead_;
  Chunk<S> chunk_;
  StateProducts<S> products_;
  VectorGradients<S> vectors_;
  Index keys_;
  Index width_;
  Index size_;
  Index chunks_;
  SharedGradient<S> d_q_, d_k_, d_v_, d_x_, d_log_decay_, d_beta_, d_lambda_, d_initial_;
  Index segment_ = 1;  ///< chunks in each
  Index segments_ = 0;
  Rows<Real> g_;
  Rows<Real> last_state_;
  Rows<Real> errors_;
  Rows<Real> states_;

  Sequence sequence_{};
  Index out_head_ = 0;
  Index head_ = 0;
  Index reader_ = 0;
};

}  // namespace qdelta::detail::cpu
