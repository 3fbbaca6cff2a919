// Gradients agree with the reference's, for backends that have a backward pass.
#include <cmath>

#include "properties/loss.hpp"

namespace qdelta::test {
namespace {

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
        for (const auto& [name, field] : detail::kGradientFields) {
          INFO(trial.describe() << ", " << name);
          CHECK(same_bits(Tensor(wide.*field, DType::bf16), narrow.*field));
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
