#include <qdelta/qdelta.hpp>

namespace qd = qdelta;

void worked_example(qd::Cpu& cpu, qd::State& state, const qd::MutableView& out) {
  const float q[] = {0, 1};
  const float k[] = {1, 0};
  const float v = 3;
  const float half = 0.5;
  qd::q_delta(cpu,
              {.q = qd::view(q, {1, 1, 1, 2}),
               .k = qd::view(k, {1, 1, 1, 2}),
               .v = qd::view(&v, {1, 1, 1, 1}),
               .beta = qd::view(&half, {1, 1, 1}),
               .lambda = qd::view(&half, {1, 1, 1}),
               .scale = 1.0},
              state, out);
}
