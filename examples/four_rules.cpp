// One recall task under the four rules: store 256 pairs in a 32 × 32 state, then ask for them.
#include <array>
#include <cmath>
#include <qdelta/check/generate.hpp>
#include <qdelta/reference/executor.hpp>

#include "lesson.hpp"

namespace qd = qdelta;

constexpr qd::Index kTrials = 64;
constexpr qd::Index kPairs = 256;
constexpr qd::Index kSize = 32;

qd::Tensor gate(double value) {
  qd::Tensor tensor({kTrials, kPairs, 1});
  qd::fill(tensor, value);
  return tensor;
}

/// Stores the pairs by `rule`, and returns what each key then reads.
template <class Rule>
qd::Tensor store_and_ask(const Rule& rule, const qd::Inputs& pairs) {
  qd::State state(pairs.shape());
  qd::Tensor answers(pairs.shape().output());
  rule(qd::Reference{}, pairs, state, answers);
  // With β = 0 and no decay, tokens only read.
  const qd::Tensor zero = gate(0);
  qd::deltanet(qd::Reference{}, {.q = pairs.k, .k = pairs.k, .v = pairs.v, .beta = zero}, state,
               answers);
  return answers;
}

/// The mean cosine between answer and value, for the pair that `age` later ones followed.
double recall(const qd::View& answers, const qd::View& values, qd::Index age) {
  double sum = 0;
  for (qd::Index trial = 0; trial < kTrials; ++trial) {
    Eigen::Vector<double, kSize> answer;
    Eigen::Vector<double, kSize> value;
    qd::copy(answers.select(0, trial).select(0, kPairs - 1 - age), qd::view(answer, {1, kSize}));
    qd::copy(values.select(0, trial).select(0, kPairs - 1 - age), qd::view(value, {1, kSize}));
    sum += answer.normalized().dot(value.normalized());
  }
  return sum / kTrials;
}

int main() {
  // Random unit keys and values. Each query is close to its token's key.
  const qd::Case c = qd::generate({.batch = kTrials,
                                   .tokens = kPairs,
                                   .query_heads = 1,
                                   .key_heads = 1,
                                   .value_heads = 1,
                                   .key_dim = kSize,
                                   .value_dim = kSize,
                                   .kind = qd::InputKind::query_near_key});
  const qd::Tensor half = gate(0.5);
  const qd::Tensor decay = gate(std::log(0.95));

  // Each rule adds one gate to the one before it.
  std::array<qd::Tensor, 4> answers;
  qd::Inputs in{.q = c.q, .k = c.k, .v = c.v};
  answers[0] = store_and_ask(qd::linear_attention, in);
  in.beta = half;
  answers[1] = store_and_ask(qd::deltanet, in);
  in.log_decay = decay;
  answers[2] = store_and_ask(qd::gated_deltanet, in);
  in.lambda = half;
  answers[3] = store_and_ask(qd::q_delta, in);

  std::puts(" age   linear deltanet      gdn   qdelta");
  for (const int age : {0, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192}) {
    std::printf("%4d", age);
    for (const qd::Tensor& answer : answers) std::printf(" %8.3f", recall(answer, c.v, age));
    std::puts("");
  }
  const auto of = [&](std::size_t rule, int age) { return recall(answers[rule], c.v, age); };
  lesson::claim(of(0, 0) < 0.5 && of(0, 192) > 0.2,
                "linear attention keeps all pairs, all faintly");
  lesson::claim(of(1, 0) > of(0, 0) && of(1, 192) < of(0, 192),
                "DeltaNet gives old ones up for new");
  lesson::claim(of(2, 0) > of(1, 0) && of(2, 48) < of(1, 48), "decay goes further that way");
  lesson::claim(of(3, 0) > of(2, 0), "with q near k, lambda makes each write correct more");
}
