// What a serving engine needs: state pools, snapshots, speculation, padding and raw gates.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "properties/engine_step.hpp"
#include "reference/compiled.hpp"

namespace qdelta::test {
namespace {

TEST_CASE("a pool is updated in place through slots, and padding touches nothing") {
  for_each_trial([](Trial& trial) {
    Random& random = trial.random;
    if (random.chance()) {
      trial.pack_sequences();
    } else {
      trial.recipe.batch += 3;
      trial.recipe.tokens = random.pick<Index>({1, 1, 3, 20});
    }
    trial.recipe.initial_state = true;
    const Case c = generate(trial.recipe);
    const auto sequences = sequences_of(c);
    Shape pool_shape = c.shape();
    pool_shape.sequences += 3;
    std::vector<Index> slots(static_cast<std::size_t>(pool_shape.sequences));
    std::iota(slots.begin(), slots.end(), 0);
    for (Index& slot : slots) {
      std::swap(slot, slots[static_cast<std::size_t>(random.integer(0, pool_shape.sequences - 1))]);
    }
    slots.resize(sequences.size());

    Tensor pool = random.normal(state_shape(pool_shape, c.state_layout), trial.result_type());
    Results want = expected(c);
    Tensor want_pool(pool, DType::f64);
    for (const detail::Sequence& sequence : sequences) {
      Index& slot = slots[static_cast<std::size_t>(sequence.slot)];
      if (random.chance(0.2)) {
        slot = random.pick<Index>({-1, -7});
        fill(want.out.view().select(0, sequence.row).slice(0, sequence.begin, sequence.end), 0);
        continue;
      }
      copy(c.initial_state.view().select(0, sequence.slot), pool.view().select(0, slot));
      copy(want.final_state.view().select(0, sequence.slot), want_pool.view().select(0, slot));
    }

    const Tensor indices(view(slots), random.pick({DType::i32, DType::i64}));
    Tensor out = poisoned(want.out.shape(), trial.result_type());
    trial.backend.forward(c.inputs(), {pool, pool, c.state_layout, indices}, out, trial.options);
    trial.check_close({out, pool}, {want.out, want_pool});
    for (Index slot = 0; slot < pool_shape.sequences; ++slot) {
      if (std::find(slots.begin(), slots.end(), slot) != slots.end()) continue;
      CHECK(relative_error(pool.view().select(0, slot), want_pool.view().select(0, slot)) == 0);
    }
  });
}

TEST_CASE("snapshots are the states after every so many tokens") {
  for_each_trial(
      [](Trial& trial) {
        const auto every = trial.random.pick<Index>({1, 1, 2, 7, 16, 40, 64});
        trial.recipe.tokens = std::min(trial.recipe.tokens, 4 * every + 1);
        if (every > 2 && trial.random.chance()) trial.pack_sequences();
        const Case c = generate(trial.recipe);
        const auto sequences = sequences_of(c);
        Index longest = 0;
        for (const auto& sequence : sequences) longest = std::max(longest, sequence.length());
        const Dims shape = state_shape(c.shape(), c.state_layout).with(1, longest / every + 1);

        Tensor snapshots(shape, trial.result_type());
        Results got = c.blank_results(trial.result_type(), trial.result_type());
        States states = c.states(got.final_state);
        states.snapshots = snapshots;
        states.snapshot_every = every;
        trial.backend.forward(c.inputs(), states, got.out, trial.options);
        trial.check_close(got, expected(c));

        Tensor want(shape, DType::f64);
        for (const auto& sequence : sequences) {
          for (Index m = 0; m < sequence.length() / every; ++m) {
            const Results prefix = expected(sequence_alone(c, sequence.slot, (m + 1) * every));
            copy(prefix.final_state.view().select(0, 0),
                 want.view().select(0, sequence.slot).select(0, m));
          }
        }
        trial.check_close(snapshots, want);
      },
      0.5);
}

TEST_CASE("an engine's step gives what its sequences do alone, and writes only their rows") {
  for_each_trial([](Trial& trial) { EngineStep(trial).check(trial.backend.forward); }, 2);
}

TEST_CASE("so does the reference, which judges the others") {
  const auto reference = [](const auto&... call) { forward(runtime::Reference{}, call...); };
  for_each_trial([&](Trial& trial) { EngineStep(trial).check(reference); }, 0.25);
}

TEST_CASE("tokens after the last sequence are not read, and have zero gradients") {
  for_each_trial(
      [](Trial& trial) {
        if (!trial.backend.backward) return;
        trial.recipe.key_dim = std::max<Index>(trial.recipe.key_dim, 3);
        trial.pack_sequences();
        trial.recipe.lengths.push_back(trial.random.pick<Index>({1, 5, 70}));
        trial.recipe.initial_state = false;
        Case c = generate(trial.recipe);
        Tensor d_out = trial.random.normal(c.shape().output(), trial.result_type());
        const detail::Sequence tail = make_last_sequence_padding(c);
        fill(d_out.view().slice(1, tail.begin, tail.end), NAN);

        const auto per_token = {&Gradients::q,    &Gradients::k,      &Gradients::v,
                                &Gradients::beta, &Gradients::lambda, &Gradients::log_decay,
                                &Gradients::x};
        Gradients got;
        for (Gradients blank = c.blank_gradients(trial.result_type());
             const auto field : per_token) {
          got.*field = poisoned((blank.*field).shape(), trial.result_type());
        }
        trial.backend.backward(c.inputs(), {}, {d_out}, got.views(), trial.options);

        // The same call without those tokens.
        Case cut = c;
        for (Tensor* tensor : token_tensors(cut))
          *tensor = Tensor(tensor->view().slice(1, 0, tail.begin));
        Gradients want = cut.blank_gradients(trial.result_type());
        trial.backend.backward(cut.inputs(), {}, {d_out.view().slice(1, 0, tail.begin)},
                               want.views(), trial.options);
        for (const auto field : per_token) {
          const View gradient = got.*field;
          trial.check_close(gradient.slice(1, 0, tail.begin), want.*field);
          const View padding = gradient.slice(1, tail.begin, tail.end);
          CHECK(relative_error(padding, Tensor(padding.shape)) == 0);
        }
      },
      0.3);
}

/// A tensor like `like`, of `value(head, key, index)`.
template <class Value>
Tensor per_gate(const Tensor& like, Value value) {
  Tensor made(like.shape(), DType::f64);
  const Index keys = like.shape().rank() == 4 ? like.shape()[3] : 1;
  Index at = 0;
  for (double& entry : made.elements<double>()) {
    entry = value(at / keys % like.shape()[2], at % keys, at);
    ++at;
  }
  return made;
}

TEST_CASE("raw gates give what their formulas do") {
  for_each_trial([](Trial& trial) {
    Random& random = trial.random;
    trial.recipe.rule = random.pick({Rule::gdn, Rule::qdelta});
    trial.recipe.query_heads = trial.recipe.key_heads;
    if (trial.recipe.decay == Decay::none) trial.recipe.decay = Decay::per_head;
    Case c = generate(trial.recipe);
    const DType type = trial.result_type();
    const auto flat = [](const Tensor& tensor, Index at) {
      return tensor.view().reshaped({tensor.size()}).get(at);
    };
    const Tensor a = random.uniform(c.log_decay.shape(), -6, random.pick({1.0, 120.0}), type);
    const auto bound = random.pick<std::optional<double>>({std::nullopt, std::nullopt, -5, -0.5});
    const Tensor a_log = bound && random.chance()
                             ? Tensor()
                             : random.uniform({trial.recipe.value_heads}, -3, 0, type);
    const bool biased = random.chance(0.7);
    const Tensor bias =
        biased ? random.normal(c.log_decay.shape().without(0).without(0), type) : Tensor();
    const Tensor b = random.normal(c.beta.shape(), type);
    const Tensor l = c.lambda ? random.normal(c.lambda.shape(), type) : Tensor();
    const double beta_max = c.lambda ? 1.0 : 1.25;

    c.log_decay = per_gate(a, [&](Index head, Index key, Index at) {
      const double shifted = flat(a, at) + (biased ? bias.view().get(head, key) : 0.0);
      const double rate = a_log ? std::exp(a_log.view().get(head)) : 1.0;
      if (bound) return *bound / (1 + std::exp(-rate * shifted));
      return -rate * std::log(1 + std::exp(shifted));
    });
    c.beta = per_gate(
        b, [&](Index, Index, Index at) { return beta_max / (1 + std::exp(-flat(b, at))); });
    c.lambda =
        per_gate(l, [&](Index, Index, Index at) { return 1 / (1 + std::exp(-flat(l, at))); });
    const Tensor alpha(
        per_gate(a, [&](Index, Index, Index at) { return std::exp(flat(c.log_decay, at)); }), type);

    Inputs in = c.inputs();
    in.log_decay = in.beta = in.lambda = {};
    in.raw = !bound && random.chance()
                 ? RawGates{.decay = alpha}
                 : RawGates{.a = a, .a_log = a_log, .dt_bias = bias, .lower_bound = bound};
    in.raw.beta_logit = b;
    in.raw.lambda_logit = l;
    in.raw.beta_max = beta_max;
    trial.check_close(trial.run(c, in), expected(c));
  });
}

TEST_CASE("a rate of decay may be past the range of a double") {
  for_each_trial(
      [](Trial& trial) {
        trial.recipe.rule = Rule::gdn;
        trial.recipe.query_heads = trial.recipe.key_heads;
        if (trial.recipe.decay == Decay::none) trial.recipe.decay = Decay::per_head;
        Case c = generate(trial.recipe);
        const bool bounded = trial.random.chance();
        const auto by_turns = [&](std::array<double, 3> values) {
          return per_gate(c.log_decay, [&](Index, Index, Index at) { return values[at / 2 % 3]; });
        };
        const Tensor a(by_turns({-800, -804, 0}), trial.result_type());
        Tensor a_log({trial.recipe.value_heads}, trial.result_type());
        fill(a_log, 800);
        c.log_decay = bounded ? by_turns({0, 0, -2.5}) : by_turns({-1, -std::exp(-4), -HUGE_VAL});

        Inputs in = c.inputs();
        in.log_decay = {};
        in.raw = {.a = a, .a_log = a_log};
        if (bounded) in.raw.lower_bound = -5;
        trial.check_close(trial.run(c, in), expected(c));
      },
      0.2);
}

}  // namespace
}  // namespace qdelta::test
