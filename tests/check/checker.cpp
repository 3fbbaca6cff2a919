#include "check/checker.hpp"

#include "qdelta/check.hpp"
#include "runtime/runtime.hpp"

namespace qdelta::test {

Report checked(const Recording& recording, const CheckOptions& options) {
  return check(recording, options);
}

KernelReport driven(const Kernel& kernel, const KernelOptions& options) {
  return check(kernel, options);
}

Verified verified(const Case& c, const CheckOptions& options) {
  const Verification v = verify(runtime::cpu({.threads = 1}), c, options);
  return {v.verdict(), v.recurrent, v.chunked, v.out_apart};
}

Verified verified(const Case& c, const Results& recurrent, const Results& chunked) {
  const Verification v = verify(c, recurrent, chunked);
  return {v.verdict(), v.recurrent, v.chunked, v.out_apart};
}

Report checked_stages(const Case& c, Index chunk,
                      const std::function<void(const std::vector<Tensor*>&)>& change) {
  Stages s = stages(c, chunk);
  change({&s.a, &s.t, &s.w, &s.u, &s.p, &s.states, &s.z});
  return check_stages(c, s, {.chunk = chunk});
}

Results exact_results(const Case& c, DType type) { return evaluate(Reference{}, c, type); }

Gradients exact_gradients(const Case& c, const Results& incoming, DType type) {
  Gradients gradients = c.blank_gradients(type);
  backward(Reference{}, c.inputs(), c.states(), {incoming.out, incoming.final_state},
           gradients.views());
  return gradients;
}

Results authors_results(const Case& c, const Options& options) {
  return evaluate(TransposedGram{}, c, DType::f64, options);
}

void disturb(const MutableView& part, double size, Random& random) {
  Tensor values(part, DType::f64);
  const double typical = detail::checker::typical_element(values);
  for (double& value : values.elements<double>()) {
    value += size * typical * (random.chance() ? 1 : -1);
  }
  copy(values, part);
}

Recipe random_recipe(Random& random, Rule rule, Decay decay, DType dtype) {
  Recipe recipe{.rule = rule,
                .decay = decay,
                .tokens = random.integer(70, 100),
                .query_heads = 1,
                .key_heads = 1,
                .value_heads = random.integer(1, 2),
                .key_dim = random.integer(6, 16),
                .value_dim = random.integer(6, 16),
                .initial_state = random.chance(),
                .l2norm = random.chance(),
                .head_map = random.pick({HeadMap::interleaved, HeadMap::tiled}),
                .state_layout = random.pick({StateLayout::kv, StateLayout::vk}),
                .dtype = dtype,
                .seed = random.bits()};
  if (random.chance(0.3)) recipe.lengths = {random.integer(0, 9), recipe.tokens, 0, 5};
  if (rule != Rule::qdelta && random.chance(0.3)) recipe.query_heads = 2;
  return recipe;
}

std::string in_words(const Recipe& r) {
  return std::string(name_of(r.rule)) + ", decay " + std::to_string(static_cast<int>(r.decay)) +
         ", " + name_of(r.dtype) + ", " + name_of(r.kind) + ", T, Hq, Hv, K, V " +
         to_string(Dims{r.tokens, r.query_heads, r.value_heads, r.key_dim, r.value_dim}) +
         (r.lengths.empty() ? "" : ", packed") + (r.l2norm ? ", l2norm" : "") +
         (r.initial_state ? ", initial state" : "") + ", case seed " + std::to_string(r.seed);
}

}  // namespace qdelta::test
