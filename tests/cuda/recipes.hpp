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

}  // namespace qdelta::test
