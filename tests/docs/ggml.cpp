// The code of docs/how-to/ggml.md runs.
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include "gated_delta_net.hpp"
#include "support/test.hpp"

TEST_CASE("ggml.md: two tokens, and the state after each") {
  const int threads = 2, slots = 2;
  const ggml_context_ptr owner{ggml_init({1 << 20, nullptr, false})};
  ggml_context* context = owner.get();
  const auto filled = [&](int tokens, float value) {
    return ggml_set_f32(ggml_new_tensor_4d(context, GGML_TYPE_F32, 1, 1, tokens, 1), value);
  };
  ggml_tensor *q = filled(2, 2), *k = filled(2, 1), *v = filled(2, 3);
  ggml_tensor *g = filled(2, 0), *beta = filled(2, 0.5F), *state = filled(1, 1);
#include "blocks/ggml_1.inc"
  ggml_cgraph* graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, result);
  REQUIRE(ggml_graph_compute_with_ctx(context, graph, threads) == GGML_STATUS_SUCCESS);

  // Each token takes the state half of the way to 3. The outputs come first, then the newest state.
  const float* values = ggml_get_data_f32(result);
  CHECK(std::vector(values, values + ggml_nelements(result)) == std::vector<float>{4, 5, 2.5F, 2});
}
