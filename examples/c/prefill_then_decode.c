/* Q-Delta from C: a prompt in one call, then a token a call on the same state.
 *
 *   cc prefill_then_decode.c $(pkg-config --cflags --libs qdelta)
 */
#include <qdelta.h>
#include <stdio.h>
#include <stdlib.h>

enum { kTokens = 48, kPrompt = 40, kHeads = 2, kDim = 16 };

static float q[kTokens][kHeads][kDim], k[kTokens][kHeads][kDim], v[kTokens][kHeads][kDim];
static float log_decay[kTokens][kHeads], beta[kTokens][kHeads], lambda[kTokens][kHeads];

static void require(qdelta_status status) {
  if (status == QDELTA_OK) return;
  fprintf(stderr, "%s: %s\n", qdelta_status_name(status), qdelta_last_error());
  exit(1);
}

static float uniform(void) { return (float)rand() / (float)RAND_MAX; }

static void draw_inputs(void) {
  for (int t = 0; t < kTokens; ++t) {
    for (int h = 0; h < kHeads; ++h) {
      for (int d = 0; d < kDim; ++d) {
        q[t][h][d] = uniform() - 0.5F;
        k[t][h][d] = uniform() - 0.5F;
        v[t][h][d] = uniform() - 0.5F;
      }
      log_decay[t][h] = -0.1F * uniform();
      beta[t][h] = uniform();
      lambda[t][h] = 0.3F;
    }
  }
}

/* The fields that are left out are zero, which means f32 and row-major. */
static qdelta_tensor vectors(void* data, int tokens) {
  return (qdelta_tensor){.data = data, .rank = 4, .shape = {1, tokens, kHeads, kDim}};
}
static qdelta_tensor gates(void* data, int tokens) {
  return (qdelta_tensor){.data = data, .rank = 3, .shape = {1, tokens, kHeads}};
}

/* Runs `count` tokens from `first` on, and updates the state in place. */
static void advance(qdelta_executor* executor, int first, int count, void* state, void* out) {
  const qdelta_inputs inputs = {.struct_size = sizeof inputs,
                                .q = vectors(q[first], count),
                                .k = vectors(k[first], count),
                                .v = vectors(v[first], count),
                                .log_decay = gates(log_decay[first], count),
                                .beta = gates(beta[first], count),
                                .lambda = gates(lambda[first], count),
                                .l2norm = 1};
  const qdelta_tensor held = {.data = state, .rank = 4, .shape = {1, kHeads, kDim, kDim}};
  const qdelta_states states = {.struct_size = sizeof states, .initial = held, .final = held};
  const qdelta_tensor output = vectors(out, count);
  require(qdelta_forward(executor, &inputs, &states, &output, NULL));
}

int main(void) {
  static float state[kHeads][kDim][kDim], out[kTokens][kHeads * kDim];
  static float other_state[kHeads][kDim][kDim], want[kTokens][kHeads * kDim];
  qdelta_executor* cpu = NULL;
  qdelta_executor* reference = NULL;
  require(qdelta_create_cpu(0, &cpu));
  require(qdelta_create_reference(&reference));
  draw_inputs();

  advance(cpu, 0, kPrompt, state, out);
  for (int t = kPrompt; t < kTokens; ++t) advance(cpu, t, 1, state, out[t]);

  advance(reference, 0, kTokens, other_state, want);
  int wrong = 0;
  for (int t = 0; t < kTokens; ++t) {
    for (int i = 0; i < kHeads * kDim; ++i) {
      const float difference = out[t][i] - want[t][i];
      wrong += !(difference > -1e-6F && difference < 1e-6F);
    }
  }
  printf("libqdelta %s on %s: %d outputs are more than 1e-6 from the reference\n", qdelta_version(),
         qdelta_instruction_set(cpu), wrong);

  qdelta_destroy(cpu);
  qdelta_destroy(reference);
  return wrong == 0 ? 0 : 1;
}
