// RetNet, Mamba, Mamba-2, DPLR and RWKV-7 against their own equations.
#include "qdelta/rules.hpp"

#include <limits>
#include <numeric>
#include <vector>

#include "qdelta/check/distance.hpp"
#include "qdelta/check/random.hpp"
#include "qdelta/cpu.hpp"
#include "rules/textbook.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

constexpr Index kRows = 2, kTokens = 37, kHeads = 4, kKeys = 5, kValues = 3;
const Dims kKeyShape{kRows, kTokens, kHeads, kKeys};
const Dims kValueShape{kRows, kTokens, kHeads, kValues};
const Dims kStateShape{kRows, kHeads, kKeys, kValues};

/// A rule's inputs in the order of their struct, and last the initial state. Or their gradients.
using Tensors = std::vector<Tensor>;

template <class Void>
BasicView<Void> one_head(const BasicView<Void>& tensor, Index row, Index head) {
  return tensor.select(0, row).select(1, head);
}

struct RetNet {
  static constexpr int kShapeOfOutput = 2;

  static Tensors draw(Random& random) {
    return {random.normal(kKeyShape), random.normal(kKeyShape), random.normal(kValueShape),
            random.normal(kStateShape)};
  }
  static void equations(const Tensors& t, Index row, Index head, const MutableView& state,
                        const MutableView& out) {
    const auto of = [&](int n) { return one_head(t[n].view(), row, head); };
    const double gamma = 1 - 1.0 / (32 << head);
    textbook::retention(of(0), of(1), of(2), gamma, 1 / std::sqrt(kKeys), state, out);
  }
  static void forward(const Tensors& t, const States& states, const MutableView& out) {
    retnet(Cpu{}, {t[0], t[1], t[2]}, states, out);
  }
  static void backward(const Tensors& t, const OutputGradients& given, Tensors& g) {
    retnet_backward(Cpu{}, {t[0], t[1], t[2]}, {t[3]}, given,
                    {.q = g[0], .k = g[1], .v = g[2], .initial_state = g[3]});
  }
};

template <bool kRwkv7>
struct DplrRule {
  static constexpr int kShapeOfOutput = 2;

  static Tensors draw(Random& random) {
    const auto short_keys = [&] { return random.uniform(kKeyShape, -0.4, 0.4); };
    return {random.normal(kKeyShape),
            random.normal(kKeyShape),
            random.normal(kValueShape),
            short_keys(),
            short_keys(),
            random.uniform(kKeyShape, -0.5, -0.01),
            random.normal(kStateShape)};
  }
  static void equations(const Tensors& t, Index row, Index head, const MutableView& state,
                        const MutableView& out) {
    const auto of = [&](int n) { return one_head(t[n].view(), row, head); };
    const double scale = kRwkv7 ? 1 : 1 / std::sqrt(kKeys);
    textbook::dplr(of(0), of(1), of(2), of(3), of(4), of(5), scale, state, out);
  }
  static void forward(const Tensors& t, const States& states, const MutableView& out) {
    const DplrInputs in{t[0], t[1], t[2], t[3], t[4], t[5]};
    kRwkv7 ? rwkv7(Cpu{}, in, states, out) : dplr(Cpu{}, in, states, out);
  }
  static void backward(const Tensors& t, const OutputGradients& given, Tensors& g) {
    const DplrInputs in{t[0], t[1], t[2], t[3], t[4], t[5]};
    const DplrGradients wanted{g[0], g[1], g[2], g[3], g[4], g[5], g[6]};
    kRwkv7 ? rwkv7_backward(Cpu{}, in, {t[6]}, given, wanted)
           : dplr_backward(Cpu{}, in, {t[6]}, given, wanted);
  }
};
using Dplr = DplrRule<false>;
using Rwkv7 = DplrRule<true>;

struct DplrAtAnyDecay : Dplr {
  static Tensors draw(Random& random) {
    Tensors t = Dplr::draw(random);
    for (double& g : t[5].elements<double>()) {
      g = -random.pick({std::numeric_limits<double>::infinity(), 1e6, 90.0, 29.0, 12.0, 0.1, 0.01});
    }
    return t;
  }
};

struct Mamba2 {
  static constexpr int kShapeOfOutput = 0;

  static Tensors draw(Random& random) {
    const Dims two_groups{kRows, kTokens, 2, kKeys};
    return {random.normal(kValueShape),
            random.uniform({kRows, kTokens, kHeads}, 0.1, 1),
            random.uniform({kHeads}, -0.5, -0.01),
            random.normal(two_groups),
            random.normal(two_groups),
            random.normal({kHeads}),
            random.normal(kStateShape)};
  }
  static void equations(const Tensors& t, Index row, Index head, const MutableView& state,
                        const MutableView& out) {
    const auto rate = [&](Index) { return t[2].view().get(head); };
    for (Index j = 0; j < kValues; ++j) {
      textbook::selective_scan(
          one_head(t[0].view(), row, head).select(1, j), one_head(t[1].view(), row, head), rate,
          one_head(t[3].view(), row, head / 2), one_head(t[4].view(), row, head / 2),
          t[5].view().get(head), state.select(1, j), out.select(1, j));
    }
  }
  static void forward(const Tensors& t, const States& states, const MutableView& out) {
    mamba2(Cpu{}, {t[0], t[1], t[2], t[3], t[4], t[5]}, states, out);
  }
  static void backward(const Tensors& t, const OutputGradients& given, Tensors& g) {
    mamba2_backward(Cpu{}, {t[0], t[1], t[2], t[3], t[4], t[5]}, {t[6]}, given,
                    {g[0], g[1], g[2], g[3], g[4], g[5], g[6]});
  }
};

struct Mamba {
  static constexpr int kShapeOfOutput = 0;

  static Tensors draw(Random& random) {
    const Dims channels{kRows, kTokens, kHeads}, keys{kRows, kTokens, kKeys};
    return {random.normal(channels),
            random.uniform(channels, 0.1, 1),
            random.uniform({kHeads, kKeys}, -0.5, -0.01),
            random.normal(keys),
            random.normal(keys),
            random.normal({kHeads}),
            random.normal({kRows, kHeads, kKeys})};
  }
  static void equations(const Tensors& t, Index row, Index channel, const MutableView& state,
                        const MutableView& out) {
    const auto rate = [&](Index n) { return t[2].view().get(channel, n); };
    textbook::selective_scan(one_head(t[0].view(), row, channel),
                             one_head(t[1].view(), row, channel), rate, t[3].view().select(0, row),
                             t[4].view().select(0, row), t[5].view().get(channel), state, out);
  }
  static void forward(const Tensors& t, const States& states, const MutableView& out) {
    mamba(Cpu{}, {t[0], t[1], t[2], t[3], t[4], t[5]}, states, out);
  }
  static void backward(const Tensors& t, const OutputGradients& given, Tensors& g) {
    mamba_backward(Cpu{}, {t[0], t[1], t[2], t[3], t[4], t[5]}, {t[6]}, given,
                   {g[0], g[1], g[2], g[3], g[4], g[5], g[6]});
  }
};

struct Result {
  Tensor out, state;
};

template <class Rule>
Result by_equations(const Tensors& t) {
  Result result{Tensor(t[Rule::kShapeOfOutput].shape(), DType::f64), t.back()};
  for (Index row = 0; row < kRows; ++row) {
    for (Index head = 0; head < kHeads; ++head) {
      Rule::equations(t, row, head, result.state.view().select(0, row).select(0, head),
                      one_head(result.out.view(), row, head));
    }
  }
  return result;
}

double dot(const Tensor& a, const Tensor& b) {
  const Tensor wide(a, DType::f64);
  return std::inner_product(wide.elements<double>().begin(), wide.elements<double>().end(),
                            b.elements<double>().begin(), 0.0);
}

Tensors converted(const Tensors& tensors, DType type) {
  Tensors copies;
  for (const Tensor& tensor : tensors) copies.emplace_back(tensor, type);
  return copies;
}

TEMPLATE_TEST_CASE("A rule gives the results of its equations", "[rules]", RetNet, Dplr, Rwkv7,
                   DplrAtAnyDecay, Mamba2, Mamba) {
  Random random(seed());
  const Tensors wide = TestType::draw(random);
  const Result want = by_equations<TestType>(wide);
  for (const auto& [type, tolerance] : {std::pair{DType::f64, 1e-13}, {DType::f32, 3e-6}}) {
    const Tensors inputs = converted(wide, type);
    Result got{Tensor(want.out.shape(), type), inputs.back()};
    TestType::forward(inputs, {got.state, got.state}, got.out);
    CHECK(relative_error(got.out, want.out) < tolerance);
    CHECK(relative_error(got.state, want.state) < tolerance);
  }
}

TEMPLATE_TEST_CASE("A rule's gradients are the slopes of its equations", "[rules]", RetNet, Dplr,
                   Rwkv7, DplrAtAnyDecay, Mamba2, Mamba) {
  Random random(seed());
  const Tensors inputs = TestType::draw(random);
  const Result weights{random.normal(inputs[TestType::kShapeOfOutput].shape()),
                       random.normal(inputs.back().shape())};
  Tensors gradients = inputs, in_f32 = converted(inputs, DType::f32);
  TestType::backward(inputs, {weights.out, weights.state}, gradients);
  TestType::backward(converted(inputs, DType::f32),
                     {Tensor(weights.out, DType::f32), Tensor(weights.state, DType::f32)}, in_f32);
  for (std::size_t n = 0; n < inputs.size(); ++n) {
    const Tensor direction = random.normal(inputs[n].shape());
    const auto loss = [&](double step) {
      Tensors moved = inputs;
      const double* change = direction.elements<double>().data();
      for (double& entry : moved[n].template elements<double>()) entry += step * *change++;
      const Result result = by_equations<TestType>(moved);
      return dot(result.out, weights.out) + dot(result.state, weights.state);
    };
    CAPTURE(n);
    const double size = std::sqrt(dot(gradients[n], gradients[n]));
    const double slope = (loss(1e-6) - loss(-1e-6)) / 2e-6;
    CHECK(std::abs(dot(gradients[n], direction) - slope) < 1e-6 * size);
    CHECK(relative_error(in_f32[n], gradients[n]) < 2e-5);
  }
}

TEMPLATE_TEST_CASE("A rule refuses a tensor of another shape, and writes nothing", "[rules]",
                   RetNet, Dplr, Mamba2, Mamba) {
  Random random(seed());
  const Tensors sound = TestType::draw(random);
  const Tensor before = random.normal(sound[TestType::kShapeOfOutput].shape());
  for (std::size_t n = 0; n < sound.size(); ++n) {
    CAPTURE(n);
    Tensors spoilt = sound;
    spoilt[n] = Tensor(sound[n].view().slice(0, 0, 1));
    Tensor out = before;
    CHECK_THROWS_AS(TestType::forward(spoilt, {spoilt.back()}, out), Error);
    CHECK(relative_error(out, before) == 0);
    CHECK_THROWS_WITH(TestType::backward(sound, {before}, spoilt), contains("grad_"));
  }
}

TEST_CASE("DPLR's full decay leaves nothing of a state, in either layout", "[rules]") {
  Random random(seed());
  Tensors t = Dplr::draw(random);
  fill(t[5].view().select(1, 0), -std::numeric_limits<double>::infinity());
  fill(t[3].view().select(1, 0), 0);
  fill(t[6], 0);
  const Result want = by_equations<Dplr>(t);
  Tensor out(kValueShape, DType::f64);
  Tensor state = random.uniform({kRows, kHeads, kValues, kKeys}, 1e200, 2e200);
  Dplr::forward(t, {.initial = state, .final = state, .layout = StateLayout::vk}, out);
  CHECK(relative_error(out, want.out) < 1e-13);
  CHECK(relative_error(state.view().transposed(2, 3), want.state) < 1e-13);
}

TEST_CASE("A rule names what it does not take", "[rules]") {
  Random random(seed());
  Tensors t = Dplr::draw(random), m = Mamba::draw(random);
  Tensor out(kValueShape);
  const Tensor commit({kRows}, DType::i32);
  CHECK_THROWS_WITH(Dplr::forward(t, {.commit = commit}, out), contains("commit: expected none"));
  CHECK_THROWS_WITH(Mamba::forward(m, {}, m[0]), contains("overlaps x"));
  CHECK_THROWS_WITH(retnet(Cpu{}, {t[0], t[1], t[2], t[5]}, {}, out), contains("decay is fixed"));
  DplrInputs in{t[0], t[1], t[2], t[3], t[4], t[5]};
  in.a = in.a.on(Device::cuda);
  CHECK_THROWS_WITH(dplr(Cpu{}, in, {}, out), contains("a: expected host memory"));
}

}  // namespace
}  // namespace qdelta::test
