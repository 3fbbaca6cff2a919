/* The code of docs/reference/c-library.md, on one token that writes 3 into an empty state. */
#include <qdelta.h>
#include <stdio.h>

/* Gives the output of the page's first call, and of its last. */
void run_c_library_page(void* memory, float outputs[2]) {
  enum { B = 1, T = 1, H = 1, K = 1, V = 1 };
  float q[] = {1}, k[] = {1}, v[] = {3}, g[] = {0}, beta[] = {0.5F}, s[] = {0}, o[] = {0};
#include "blocks/c-library_1.inc"
  outputs[0] = o[0];

  qdelta_create_cpu(0, &cpu);
  const qdelta_options options = {.struct_size = sizeof options};
#include "blocks/c-library_2.inc"
  {
    const int i = 0, n = 1;
#include "blocks/c-library_3.inc"
  }
  outputs[1] = o[0];
  qdelta_destroy(cpu);
}
