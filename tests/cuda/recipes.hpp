// Calls that the tests of the tensor-core kernels share.
#pragma once

#include "properties/cases.hpp"

namespace qdelta::test {

inline Trial tensor_core_trial(Recipe recipe) {
  if (size_of(recipe.dtype) != 2) recipe.dtype = DType::bf16;
  recipe.seed = seed();
  return {backends().back(), Random(seed()), recipe, {}};
}

/// So long, and with so few heads, that it is cut into segments. The decay is slight, so that what
/// a segment is handed still counts at its end.
inline Recipe segmented_recipe() {
  return {.tokens = 4096 + 63,
          .query_heads = 1,
          .key_heads = 1,
          .key_dim = 64,
          .value_dim = 24,
          .kind = InputKind::tiny_decay};
}

inline Case with_slow_forgetting(const Recipe& recipe) {
  Case c = generate(recipe);
  for (float& beta : c.beta.elements<float>()) beta *= 0.02F;
  return c;
}

/// Tails of many lengths, packed beside empty sequences.
inline Recipe tails_recipe(Decay decay) {
  Recipe recipe{.lengths = {0, 63, 0, 127, 1, 64, 65, 15, 16, 0}, .key_dim = 64, .value_dim = 64};
  recipe.decay = decay;
  for (Index length = 17; length < 63; length += 3) recipe.lengths.push_back(length);
  return recipe;
}

}  // namespace qdelta::test
