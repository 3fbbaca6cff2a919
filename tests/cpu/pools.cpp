// An engine's arguments on heads of whole vectors, whose token loop works in the pool itself.
#include <set>
#include <utility>

#include "cpu/executors.hpp"
#include "properties/cases.hpp"
#include "reference/compiled.hpp"
#include "runtime/runtime.hpp"

namespace qdelta::test {
namespace {

constexpr Index kLongest = 21;
constexpr Index kSnapshots = 3;
/// Row 0 is padding and row 1 a shared prefix. Each sequence then has a slot and its snapshots.
constexpr Index kRowsEach = 1 + kSnapshots;

struct PoolIndices {
  std::vector<Index> slots, initial_slots, commit, snapshot_slots;

  PoolIndices(const std::vector<Index>& lengths, Random& random) {
    for (const Index length : lengths) {
      const Index own = 2 + std::ssize(slots) * kRowsEach;
      slots.push_back(random.chance(0.15) ? 0 : own);
      initial_slots.push_back(random.pick<Index>({-1, 1, own, own + 1, own + 2}));
      commit.push_back(random.integer(0, length));
      for (Index m = 1; m <= kLongest; ++m) {
        snapshot_slots.push_back(m > kSnapshots || random.chance(0.3) ? -1 : own + m);
      }
    }
  }
};

TEST_CASE("every kernel reads and writes the rows of a pool that the reference does") {
  std::set<std::string> kernels;
  for_each_trial([&](Trial& trial) {
    if (trial.backend.rounds_operands) return;  // the matrix unit has the same chunk loop
    Random& random = trial.random;
    Recipe& recipe = trial.recipe;
    recipe.kind = InputKind::ordinary;
    recipe.key_dim = 32;
    recipe.value_dim = random.pick({32, 64, 64, 33});
    recipe.lengths = {1, random.integer(0, 5), random.integer(0, 5),
                      random.pick<Index>({1, 2, kLongest})};
    const PoolIndices at(recipe.lengths, random);
    recipe.lengths.push_back(3);  // these become padding
    Case c = generate(recipe);
    c.cu_seqlens = Tensor(c.cu_seqlens.view().slice(0, 0, 5));
    Inputs in = c.inputs();
    if (c.log_decay && random.chance(0.3)) {
      in.raw = {.a = std::exchange(in.log_decay, {}), .lower_bound = -5.0};
    }

    Dims pool_shape = state_shape(c.shape(), c.state_layout);
    pool_shape[0] = 2 + 4 * kRowsEach;
    const DType type = random.pick({trial.result_type(), DType::bf16});
    Results got{poisoned(c.shape().output(), trial.result_type()), random.normal(pool_shape, type)};
    Results want = got;
    States states{.layout = c.state_layout, .slots = view(at.slots), .padding_slot = 0};
    if (random.chance(0.7)) states.initial_slots = view(at.initial_slots);
    if (random.chance(0.7)) states.commit = view(at.commit);
    if (random.chance(0.5)) states.snapshot_slots = view(at.snapshot_slots, {4, kLongest});
    states.snapshot_every = random.pick({1, 1, 2, 7});

    states.initial = states.final = want.final_state;
    forward(runtime::Reference{}, in, states, want.out);
    states.initial = states.final = got.final_state;
    runtime::Cpu cpu = executor_named(trial.backend.name, 2);
    const std::string kernel = explain(cpu, in, states, got.out).kernel;
    kernels.insert(kernel);
    forward(cpu, in, states, got.out);
    INFO(trial.describe() << ", " << kernel << " on a pool of " << name_of(type));
    trial.check_close(got.out, want.out);
    for (Index row = 0; row < pool_shape[0]; ++row) {
      CHECK(relative_error(got.final_state.view().select(0, row),
                           want.final_state.view().select(0, row)) <
            (type == DType::bf16 ? 1e-3 : 2e-6));
    }
  });
  CHECK(kernels.size() == 4);
}

}  // namespace
}  // namespace qdelta::test
