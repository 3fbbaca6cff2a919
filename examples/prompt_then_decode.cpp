// A prompt in chunks, then one token at a time from the state that it left.
#include <qdelta/check/distance.hpp>
#include <qdelta/check/generate.hpp>
#include <qdelta/qdelta.hpp>

#include "lesson.hpp"

namespace qd = qdelta;

int main() {
  constexpr qd::Index kPrompt = 200;
  constexpr qd::Index kTokens = 232;
  // In a model, each token's q, k, v and gates come from the layer's projections.
  const qd::Case c =
      qd::generate({.tokens = kTokens, .value_heads = 4, .key_dim = 64, .value_dim = 64});
  const qd::Inputs all = c.inputs();

  qd::Cpu cpu;
  qd::State state(all.shape());  // zeros; each call continues it in place
  qd::Tensor out(all.shape().output());
  qd::forward(cpu, all.tokens(0, kPrompt), state, out.view().slice(1, 0, kPrompt));
  for (qd::Index t = kPrompt; t < kTokens; ++t) {
    qd::forward(cpu, all.tokens(t, t + 1), state, out.view().slice(1, t, t + 1));
  }

  qd::Tensor at_once(all.shape().output());
  qd::forward(cpu, all, {}, at_once);
  const double error = qd::relative_error(out, at_once);
  std::printf("state %s, however long the prompt\n", to_string(state.view().shape).c_str());
  std::printf("%.1e from one call over all tokens\n", error);
  lesson::claim(error < 2e-6, "where a sequence is cut makes no difference beyond rounding");
}
