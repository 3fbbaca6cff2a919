// Gradients agree with the reference's, for backends that have a backward pass.
#include <array>
#include <cmath>

#include "properties/cases.hpp"

namespace qdelta::test {
namespace {

struct Member {
  const char* name;
  Tensor Gradients::*tensor;
};

constexpr std::array<Member, 8> kMembers{{{"q", &Gradients::q},
                                          {"k", &Gradients::k},
                                          {"v", &Gradients::v},
                                          {"log_decay", &Gradients::log_decay},
                                          {"beta", &Gradients::beta},
                                          {"lambda", &Gradients::lambda},
                                          {"x", &Gradients::x},
                                          {"initial_state", &Gradients::initial_state}}};

/// A case with random gradients for its results.
struct Loss {
  Trial& trial;
  Case c = generate(sturdy(trial.recipe));
  Tensor d_out = trial.random.normal(c.shape().output(), trial.result_type());
  Tensor d_final = trial.random.normal(state_shape(c.shape(), c.state_layout), trial.result_type());

  /// With one key, a normalised vector has no direction to move in, and its gradient is all
  /// rounding. With a few tokens, a gate's gradient is a handful of numbers.
  static Recipe& sturdy(Recipe& recipe) {
    recipe.key_dim = detail::max_of(recipe.key_dim, 3);
    recipe.batch = detail::max_of(recipe.batch, 16 / recipe.tokens);
    return recipe;
  }

  [[nodiscard]] Gradients gradients(DType type) const {
    Gradients got = c.blank_gradients(type);
    for (const Member& member : kMembers) {
      got.*member.tensor = poisoned((got.*member.tensor).shape(), type);
    }
    trial.backend.backward(c.inputs(), c.states(), {d_out, d_final}, got.views(), trial.options);
    return got;
  }

  /// Five times the forward pass's tolerance: 1e-5 for ordinary input in f32.
  void check() const {
    const Gradients want = expected_gradients(c, {d_out, d_final});
    const Gradients got = gradients(trial.result_type());
    for (const Member& member : kMembers) {
      INFO("the gradient of " << member.name);
      const Tensor& exact = want.*member.tensor;
      const Tensor zeros(exact.shape());
      if (relative_error(exact, zeros) < 1e-25) {  // at the edge of f32, where denormals flush
        CHECK(relative_error(got.*member.tensor, zeros) < 2e-25);
        continue;
      }
      // On one key with β near 1, each write undoes the last, and a chunk's C² terms for the
      // gradient of g cancel to a twentieth of one of them.
      const bool cancels =
          trial.recipe.kind == InputKind::identical_keys && member.tensor == &Gradients::log_decay;
      trial.check_close(got.*member.tensor, exact, cancels ? 100 : 5);
    }
  }
};

void for_each_differentiable_trial(const std::function<void(Trial&)>& property, double share) {
  for_each_trial(
      [&](Trial& trial) {
        if (trial.backend.backward) property(trial);
      },
      share);
}

TEST_CASE("gradients on ordinary input, in every rule, shape and convention", "[backward]") {
  for_each_differentiable_trial(
      [](Trial& trial) {
        if (trial.random.chance(0.3)) trial.pack_sequences();
        Loss loss{trial};
        if (trial.random.chance(0.2)) (trial.random.chance() ? loss.d_out : loss.d_final) = {};
        if (trial.random.chance(0.2)) {
          loss.c.beta = Tensor(loss.c.beta.view().slice(2, 0, 1));
          loss.c.lambda = Tensor(loss.c.lambda.view().slice(2, 0, 1));
        }
        loss.check();
      },
      1);
}

TEST_CASE("gradients on the hard kinds of input", "[backward]") {
  for_each_differentiable_trial(
      [](Trial& trial) {
        const auto last = static_cast<Index>(kInputKinds.size()) - 1;
        trial.recipe.kind = kInputKinds[static_cast<std::size_t>(trial.random.integer(1, last))];
        Loss{trial}.check();
      },
      1);
}

TEST_CASE("the gradient of g keeps its precision when every decay is strong", "[backward]") {
  for_each_differentiable_trial(
      [](Trial& trial) {
        trial.recipe.rule = Rule::gdn;
        Loss loss{trial};
        fill(loss.c.log_decay, -20);
        loss.check();
      },
      0.1);
}

TEST_CASE("so does that of one strong gate among mild ones", "[backward]") {
  for_each_differentiable_trial(
      [](Trial& trial) {
        trial.recipe.rule = Rule::gdn;
        trial.recipe.batch = 8;
        trial.recipe.tokens = 20;
        Loss loss{trial};
        const Index t = trial.random.integer(0, 19);
        fill(loss.c.log_decay.view().select(1, t), trial.random.pick({-20.0, -1e6, -HUGE_VAL}));
        const Gradients want = expected_gradients(loss.c, {loss.d_out, loss.d_final});
        const Gradients got = loss.gradients(trial.result_type());
        const View exact = want.log_decay.view().select(1, t);
        if (relative_error(exact, Tensor(exact.shape)) == 0) {
          CHECK(relative_error(got.log_decay.view().select(1, t), exact) == 0);
        }
        trial.check_close(got.log_decay.view().select(1, t), exact, 5);
      },
      0.1);
}

TEST_CASE("gradients repeat bit for bit, and narrow ones are rounded once", "[backward]") {
  for_each_differentiable_trial(
      [](Trial& trial) {
        trial.recipe.dtype = DType::bf16;
        const Loss loss{trial};
        const Gradients wide = loss.gradients(DType::f32);
        const Gradients narrow = loss.gradients(DType::bf16);
        for (const Member& member : kMembers) {
          INFO(trial.describe() << ", the gradient of " << member.name);
          CHECK(same_bits(Tensor(wide.*member.tensor, DType::bf16), narrow.*member.tensor));
        }
      },
      0.3);
}

TEST_CASE("one gradient alone, with any strides", "[backward]") {
  for_each_differentiable_trial(
      [](Trial& trial) {
        const Loss loss{trial};
        const Gradients all = loss.gradients(trial.result_type());
        const bool of_k = trial.random.chance();
        const Tensor& want = of_k ? all.k : all.v;
        const Scattered d_out(loss.d_out, trial.random);
        Scattered got(poisoned(want.shape(), want.dtype()), trial.random);
        InputGradients wanted;
        (of_k ? wanted.k : wanted.v) = got.view();
        trial.backend.backward(loss.c.inputs(), loss.c.states(), {d_out.view(), loss.d_final},
                               wanted, trial.options);
        trial.check_close(got.view(), want);
        CHECK(got.gaps_untouched());
      },
      0.3);
}

}  // namespace
}  // namespace qdelta::test
