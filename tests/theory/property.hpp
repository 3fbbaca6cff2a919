// Seeded rounds of a property.
#pragma once

#include "qdelta/check/generate.hpp"
#include "support/test.hpp"

namespace qdelta::test {

/// Calls `property(random)` once a round. A failure says how to get the same rounds again.
template <class Property>
void for_rounds(int rounds, const Property& property) {
  Random random(seed());
  for (int round = 0; round < rounds; ++round) {
    INFO("round " << round << " of QDELTA_SEED=" << seed());
    property(random);
  }
}

/// One head of Q-Delta in f64, of a small size.
inline Recipe one_head(Random& random, Decay decay) {
  return {.decay = decay,
          .tokens = random.integer(1, 40),
          .query_heads = 1,
          .key_heads = 1,
          .value_heads = 1,
          .key_dim = random.integer(2, 9),
          .value_dim = random.integer(1, 9),
          .dtype = DType::f64,
          .seed = random.bits()};
}

inline Decay any_decay(Random& random) {
  return random.pick({Decay::none, Decay::per_head, Decay::per_key});
}

}  // namespace qdelta::test
