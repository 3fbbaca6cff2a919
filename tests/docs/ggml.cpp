// The code of docs/how-to/ggml.md compiles. examples/ggml runs the same call.
#include "gated_delta_net.hpp"

ggml_tensor* from_the_page(int threads, ggml_context* context, ggml_tensor* q, ggml_tensor* k,
                           ggml_tensor* v, ggml_tensor* g, ggml_tensor* beta, ggml_tensor* state,
                           int slots) {
#include "blocks/ggml_1.inc"
  return result;
}
