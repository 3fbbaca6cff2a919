// What <qdelta/theory.hpp>, <qdelta/memory.hpp> and the headers of qdelta/reference promise.
#include <random>

#include "qdelta/memory.hpp"
#include "qdelta/reference/executor.hpp"
#include "qdelta/reference/transposed_gram.hpp"
#include "qdelta/theory.hpp"
#include "surface/pin.hpp"

namespace qdelta::test {
namespace {

using Matrix = Eigen::MatrixXd;
using Vector = Eigen::VectorXd;

TEST_CASE("the fields of the textbook forms") {
  static_assert(std::same_as<reference::Matrix<double>, Matrix> &&
                std::same_as<reference::Vector<double>, Vector>);
  using H = reference::Head<double>;
  Fields<H>()
      .next<Matrix>({&H::q, &H::k, &H::v, &H::x, &H::alpha})
      .next<Vector>({&H::beta})
      .next<double>(&H::scale, 1);
  using G = reference::HeadGradients<double>;
  Fields<G>().next<Matrix>({&G::q, &G::k, &G::v, &G::x, &G::log_decay}).next<Vector>({&G::beta});
  using C = reference::Chunk<double>;
  Fields<C>()
      .next<Matrix>({&C::a, &C::p, &C::x_bar, &C::q_bar, &C::k_hat})
      .next<Vector>({&C::gamma});
  using P = reference::PaperChunk<double>;
  Fields<P>()
      .next<Vector>({&P::gamma})
      .next<Matrix>({&P::h, &P::gram, &P::w, &P::u, &P::z, &P::out, &P::state});
  using M = reference::Misprints;
  Fields<M>()
      .next<bool>(&M::transposed_gram, false)
      .next<bool>(&M::missing_decay_ratios, false)
      .next<bool>(&M::untransposed_state, false);
}

TEST_CASE("the fields of traces") {
  using T = Trace;
  Fields<T>().next<Tensor>({&T::beta_a, &T::contracts, &T::error_before, &T::error_after, &T::drift,
                            &T::gated_drift, &T::closed_bound, &T::running_bound, &T::slack,
                            &T::growth, &T::state_norm, &T::state_bound, &T::cosine,
                            &T::query_energy, &T::key_energy, &T::key_energy_on_query});
  static_assert(Trace::per_token()[0].second == &T::beta_a &&
                Trace::per_head()[0].second == &T::query_energy);
  Fields<Statistics>().next<double>({&Statistics::min, &Statistics::mean, &Statistics::max});
  using S = TraceSummary;
  Fields<S>()
      .next<Index>({&S::steps, &S::contracting, &S::over_bound, &S::not_finite})
      .next<Statistics>({&S::beta_a, &S::error_before, &S::error_after, &S::drift, &S::gated_drift,
                         &S::closed_bound, &S::running_bound, &S::growth, &S::state_norm,
                         &S::cosine})
      .next<double>({&S::query_energy, &S::key_energy_on_query});
}

TEST_CASE("the fields and enumerators of the memory analysis") {
  using namespace memory;
  static_assert(std::same_as<memory::Matrix, Eigen::MatrixXd> &&
                std::same_as<memory::Vector, Eigen::VectorXd>);
  static_assert(count_from_zero({Write::value, Write::residual}));
  static_assert(count_from_zero({Side::keys, Side::values, Side::whole}));
  Fields<Span>().next<Index>(&Span::begin, 0).next<Index>(&Span::end, 0);
  Fields<Place>().next<Index>(&Place::sequence, 0).next<Index>(&Place::head, 0);
  Fields<Retention>().next<Matrix>({&Retention::keys, &Retention::contents, &Retention::rest});
  Fields<Access>().next<Vector>({&Access::weights, &Access::rest});
  Fields<Parts>().next<Matrix>({&Parts::parallel, &Parts::orthogonal});
  Fields<Weights>()
      .next<Tensor>({&Weights::weights, &Weights::contents, &Weights::rest})
      .next<double>(&Weights::scale, 1);
  Fields<Intervention>()
      .next<Place>({&Intervention::place})
      .next<std::function<void(Head&)>>({&Intervention::change});
}

[[maybe_unused]] void pin_textbook(const reference::Head<double>& head, Matrix& state,
                                   const reference::Chunk<double>& chunk) {
  PIN_CALL(Index, head.tokens(0, 1).length());
  PIN_CALL(Matrix, reference::step(head, 0, state));
  PIN_CALL(Matrix, reference::recurrent(head, state));
  PIN_CALL(Matrix, reference::chunked(head, state, 64));
  PIN_CALL(reference::Chunk<double>, reference::chunk_matrices(head));
  PIN_CALL(Matrix, reference::chunk_writes(head, chunk, state));
  PIN_CALL(Matrix, reference::chunk_step(head, chunk, state));
  PIN_CALL(reference::HeadGradients<double>, reference::gradients(head, Matrix(), Matrix(), state));
  PIN_CALL(reference::PaperChunk<double>, reference::paper_chunk(head, state));
  PIN_CALL(reference::PaperChunk<double>,
           reference::paper_chunk(head, state, reference::Misprints()));
  PIN_CALL(Matrix, reference::paper_chunked(head, state, 64));
  PIN_CALL(Matrix, reference::paper_chunked(head, state, 64, reference::Misprints()));
  static_assert(Executor<TransposedGram>);
}

[[maybe_unused]] void pin_theory(const Inputs& in, const Trace& traced) {
  PIN_CALL(Trace, trace(in));
  PIN_CALL(Trace, trace(in, States()));
  PIN_CALL(TraceSummary, summarize(traced));
  PIN_CALL(bool, summarize(traced, 1).state_is_bounded());
  static_assert(theory::contracts(1));
  PIN_CALL(double, theory::tracking_bound(3, 0.5, 1.0, 0.1));
  PIN_CALL(double, theory::transition_norm(0.5, Vector(), Vector()));
}

[[maybe_unused]] void pin_readings(const Inputs& in, const memory::Head& head, memory::Write write,
                                   void (*visit)(Index, const memory::Access&)) {
  PIN_CALL(memory::Head, memory::Head(in, {}, {.sequence = 0, .head = 1}));
  PIN_CALL(Index, head.length() + head.readers() + memory::Span().size());
  PIN_CALL(double, head.scale());
  PIN_CALL(const Matrix&, head.keys());
  PIN_CALL(Matrix, head.state(3));
  PIN_CALL(Matrix, head.outputs());
  PIN_CALL(Matrix, head.outputs(1));
  PIN_CALL(Matrix, head.contents());
  PIN_CALL(Matrix, head.contents(write));
  PIN_CALL(memory::Access, head.access(3));
  PIN_CALL(memory::Access, head.access(3, write, 1));
  PIN_CALL(void, head.for_each_access({0, 3}, write, 1, visit));
  PIN_CALL(Matrix, head.access_map());
  PIN_CALL(Matrix, head.access_map(write, 1));
  PIN_CALL(memory::Retention, head.retention(3));
  PIN_CALL(memory::Retention, head.retention(3, write));
  PIN_CALL(Vector, head.fading(3));
  PIN_CALL(Vector, head.fading(3, write));
  PIN_CALL(bool, head.changes_state() && head.changes_output(3) && head.changes_output(3, 1));
  PIN_CALL(memory::Weights, memory::weights(in));
  PIN_CALL(memory::Weights, memory::weights(in, States(), write, memory::Span{0, 3}));
}

[[maybe_unused]] void pin_edits(memory::Head& head, const Matrix& edit,
                                const std::vector<Matrix>& edits,
                                const std::vector<memory::Intervention>& changes,
                                std::mt19937& engine) {
  PIN_CALL(void, head.block({0, 3}, memory::Write::value));
  PIN_CALL(void, head.replace_writes({0, 3}, head));
  PIN_CALL(void, head.replace_writes({0, 3}, head, 5));
  PIN_CALL(void, head.turn_keys({0, 3}, Vector()));
  PIN_CALL(void, head.turn_keys({0, 3}, Vector(), 0.5));
  PIN_CALL(void, head.set_state(3, edit));
  PIN_CALL(void, head.add_to_state(3, edit));
  PIN_CALL(void, head.patch_outputs({0, 3}, edit));
  PIN_CALL(void, head.patch_outputs({0, 3}, edit, 1));
  PIN_CALL(void, memory::swap_states(head, head, 3));
  PIN_CALL(void, memory::intervene(Reference{}, Inputs(), {}, MutableView(), changes));
  PIN_CALL(void, memory::intervene(Reference{}, Inputs(), {}, MutableView(), changes, Options()));

  PIN_CALL(memory::Parts, memory::split(edit, edit));
  PIN_CALL(Matrix, memory::random_control(edit, engine));
  PIN_CALL(Matrix, memory::low_rank(edit, 1));
  PIN_CALL(const Matrix&, memory::Subspace(edits, 2).basis());
  PIN_CALL(memory::Parts, memory::Subspace(edits, 2, memory::Side::keys).split(edit));
}

}  // namespace
}  // namespace qdelta::test
