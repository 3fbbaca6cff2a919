// A call on the CPU from a .cu file that also has device code. It needs no GPU.
// qdelta/cuda/executor.cuh is left out, because its kernels take minutes to compile.
#include <qdelta/cpu.hpp>

namespace qd = qdelta;

__global__ void set_first(qd::MutableView view) { view.set(1.0F); }

int main() {
  const float q[] = {0, 1};
  const float k[] = {1, 0};
  const float v = 3;
  const float half = 0.5;
  const qd::Inputs in{.q = qd::view(q, {1, 1, 1, 2}),
                      .k = qd::view(k, {1, 1, 1, 2}),
                      .v = qd::view(&v, {1, 1, 1, 1}),
                      .beta = qd::view(&half, {1, 1, 1}),
                      .lambda = qd::view(&half, {1, 1, 1}),
                      .scale = 1.0};
  qd::Cpu cpu;
  for (const qd::Method method : {qd::Method::recurrent, qd::Method::chunked}) {
    float state[] = {1, 2};
    float out = 0;
    const qd::MutableView in_place = qd::view(state, {1, 1, 2, 1});
    qd::forward(cpu, in, {.initial = in_place, .final = in_place}, qd::view(&out, {1, 1, 1, 1}),
                {.method = method});
    if (out != 2 || state[0] != 1.5 || state[1] != 2) return 1;
  }
}
