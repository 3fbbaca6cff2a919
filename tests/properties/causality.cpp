// A result depends on earlier tokens of its own head and sequence, and on nothing else.
#include <algorithm>
#include <cmath>
#include <limits>

#include "properties/cases.hpp"

namespace qdelta::test {
namespace {

TEST_CASE("a sequence cut anywhere continues from its state") {
  for_each_trial([](Trial& trial) {
    trial.recipe.kind = trial.random.pick({InputKind::ordinary, InputKind::reset_gate});
    const Case c = generate(trial.recipe);
    State state(c.shape(), trial.result_type(), c.state_layout);
    if (c.initial_state) copy(c.initial_state, state.view());
    Tensor out = poisoned(c.shape().output(), trial.result_type());
    for (Index begin = 0, end = 0; begin < trial.recipe.tokens; begin = end) {
      const Index length = trial.random.pick<Index>({0, 1, 1, trial.random.integer(2, 80)});
      end = std::min(begin + length, trial.recipe.tokens);
      trial.backend.forward(c.inputs().tokens(begin, end), state, out.view().slice(1, begin, end),
                            trial.options);
    }
    trial.check_close({out, Tensor(state.view())}, expected(c));
  });
}

/// Zeroes, in both, what the reference says a bad value reaches. Returns whether it reaches any.
bool forget_spoiled(Tensor& got, Tensor& want) {
  const MutableView actual = got.view().reshaped({got.size()});
  const MutableView exact = want.view().reshaped({want.size()});
  bool any = false;
  for (Index at = 0; at < exact.shape[0]; ++at) {
    if (std::isfinite(exact.get(at))) continue;
    any = true;
    actual.set(0.0, at);
    exact.set(0.0, at);
  }
  return any;
}

TEST_CASE("a NaN leaves earlier outputs, other heads and other sequences correct") {
  for_each_trial(
      [](Trial& trial) {
        Random& random = trial.random;
        if (random.chance()) trial.pack_sequences();
        Case c = generate(trial.recipe);
        Tensor* victim = random.pick({&c.q, &c.k, &c.v, &c.log_decay, &c.beta, &c.lambda, &c.x});
        if (!*victim) victim = &c.k;
        // The whole of one token's vector, so that all that follows in its heads is spoiled.
        MutableView spot = victim->view();
        for (int axis = 0; axis < 3; ++axis) {
          const Index at = random.integer(0, spot.shape[axis] - 1);
          spot = spot.slice(axis, at, at + 1);
        }
        fill(spot, std::numeric_limits<double>::quiet_NaN());

        Results want = expected(c);
        Results got = trial.run(c);
        INFO(trial.describe());
        CHECK(std::isinf(relative_error(got.out, got.out)));  // it is not swallowed
        CHECK(forget_spoiled(got.out, want.out));
        forget_spoiled(got.final_state, want.final_state);
        // What is left may be a handful of numbers, so its error is taken against the usual size.
        const Results clean = expected(generate(trial.recipe));
        for (const auto member : {&Results::out, &Results::final_state}) {
          const Tensor zeros((want.*member).shape());
          const double left = relative_error(want.*member, zeros);
          const double whole = relative_error(clean.*member, zeros);
          trial.check_close(got.*member, want.*member, left > 0 ? std::max(whole / left, 1.0) : 1);
        }
      },
      2);
}

TEST_CASE("with batch_invariant, bits depend on neither the batch nor cuts between chunks") {
  for_each_trial(
      [](Trial& trial) {
        constexpr Index kCut = 64;  // a multiple of every executor's own chunk
        trial.options = {.batch_invariant = true};
        trial.recipe.batch = 2;
        trial.recipe.tokens = kCut + trial.random.pick<Index>({1, 3, 40, 70});
        trial.recipe.initial_state = true;
        const Case c = generate(trial.recipe);
        const Results whole = trial.run(c);
        const Case alone = sequence_alone(c, 1);
        Tensor state(alone.initial_state, trial.result_type());
        Tensor out = poisoned(alone.shape().output(), trial.result_type());
        for (const auto& [begin, end] : {std::pair{Index{0}, kCut}, {kCut, trial.recipe.tokens}}) {
          trial.backend.forward(alone.inputs().tokens(begin, end), {state, state, c.state_layout},
                                out.view().slice(1, begin, end), trial.options);
        }
        INFO(trial.describe());
        CHECK(same_bits(out, whole.out.view().slice(0, 1, 2)));
        CHECK(same_bits(state, whole.final_state.view().slice(0, 1, 2)));
      },
      0.3);
}

TEST_CASE("a call repeats bit for bit") {
  for_each_trial(
      [](Trial& trial) {
        const Case c = generate(trial.recipe);
        const Results first = trial.run(c);
        const Results second = trial.run(c);
        INFO(trial.describe());
        CHECK(same_bits(first.out, second.out));
        CHECK(same_bits(first.final_state, second.final_state));
      },
      0.3);
}

}  // namespace
}  // namespace qdelta::test
