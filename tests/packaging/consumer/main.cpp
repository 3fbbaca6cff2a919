#include <qdelta/cpu.hpp>

#if defined(EXPECT_OPENMP) != defined(_OPENMP)
#error "qdelta::qdelta brings OpenMP along exactly when the compiler has it"
#endif

void worked_example(qdelta::Cpu& cpu, qdelta::State& state, const qdelta::MutableView& out);

int main() {
  qdelta::Cpu cpu;
  qdelta::State state({.value_heads = 1, .key_dim = 2, .value_dim = 1, .sequences = 1});
  state.view().set(1.0, 0, 0, 0);
  state.view().set(2.0, 0, 0, 1);
  qdelta::Tensor out({1, 1, 1, 1});
  worked_example(cpu, state, out);
  return out.view().get() == 2.0 && state.view().get() == 1.5 ? 0 : 1;
}
