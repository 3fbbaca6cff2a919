// The judge is judged too: its gradients against finite differences of its forward pass.
#include <cmath>

#include "properties/cases.hpp"

namespace qdelta::test {
namespace {

double inner_product(const Tensor& a, const Tensor& b) {
  double total = 0;
  const double* other = b.elements<double>().data();
  for (const double value : a.elements<double>()) total += value * *other++;
  return total;
}

Tensor moved(const Tensor& start, double step, const Tensor& direction) {
  Tensor end = start;
  const double* along = direction.elements<double>().data();
  for (double& value : end.elements<double>()) value += step * *along++;
  return end;
}

TEST_CASE("the reference's gradients agree with finite differences") {
  const std::pair<Tensor Case::*, Tensor Gradients::*> inputs[] = {
      {&Case::q, &Gradients::q},       {&Case::k, &Gradients::k},
      {&Case::v, &Gradients::v},       {&Case::log_decay, &Gradients::log_decay},
      {&Case::beta, &Gradients::beta}, {&Case::lambda, &Gradients::lambda},
      {&Case::x, &Gradients::x},       {&Case::initial_state, &Gradients::initial_state}};
  for_each_trial(
      [&](Trial& trial) {
        Recipe& r = trial.recipe;
        r.dtype = DType::f64;
        r.key_dim = 2 + r.key_dim % 5;
        r.value_dim = 1 + r.value_dim % 5;
        r.tokens = 1 + r.tokens % 9;
        if (trial.random.chance(0.3)) trial.pack_sequences();
        const Case c = generate(r);
        const Tensor d_out = trial.random.normal(c.shape().output());
        const Tensor d_final = trial.random.normal(state_shape(c.shape(), c.state_layout));
        const Gradients gradients = expected_gradients(c, {d_out, d_final});
        for (const auto& member : inputs) {
          if (!(c.*member.first)) continue;
          const Tensor direction = trial.random.normal((c.*member.first).shape());
          const auto loss = [&](double step) {
            Case near = c;
            near.*member.first = moved(c.*member.first, step, direction);
            const Results results = expected(near);
            return inner_product(results.out, d_out) + inner_product(results.final_state, d_final);
          };
          constexpr double kStep = 1e-6;
          INFO(trial.describe());
          CHECK((loss(kStep) - loss(-kStep)) / (2 * kStep) ==
                Approx(inner_product(gradients.*member.second, direction))
                    .epsilon(1e-6)
                    .margin(1e-6));
        }
      },
      0.3);
}

}  // namespace
}  // namespace qdelta::test
