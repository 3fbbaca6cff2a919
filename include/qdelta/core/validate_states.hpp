// From a caller's states, and the indices into them, to those of a Problem.
#pragma once

#include <string>

#include "qdelta/core/indices.hpp"
#include "qdelta/core/require.hpp"
#include "qdelta/core/state.hpp"

namespace qdelta::detail {

/// A state, or a stack of them, with K before V.
template <class Void>
BasicView<Void> key_first(const BasicView<Void>& state, StateLayout layout) {
  return layout == StateLayout::kv ? state : state.transposed(state.rank() - 2, state.rank() - 1);
}

inline void require_state(const Named& state, const Shape& s, StateLayout layout) {
  if (!state.tensor) return;
  require_shape(state, layout == StateLayout::kv ? "[N, Hv, K, V]" : "[N, Hv, V, K]",
                state_shape(s, layout));
}

inline void set_pools(Problem& problem, const States& states) {
  const Shape& s = problem.shape;
  for (const Named& indices : {Named{"slots", states.slots}, Named{"commit", states.commit},
                               Named{"initial_slots", states.initial_slots}}) {
    if (indices.tensor) require_shape(indices, "[N]", {s.sequences});
  }
  if (states.slots && !states.initial && !states.final) {
    QDELTA_FAIL("slots", "a pool of states to index", "none");
  }
  require_beside({"initial_slots", states.initial_slots}, "initial_state", states.initial);
  require_beside({"commit", states.commit}, "final_state", states.final);
  if (states.padding_slot && !states.slots) {
    QDELTA_FAIL("padding_slot", Phrase{"none, because ", "slots", " is not given"},
                Phrase{std::to_string(*states.padding_slot)});
  }
  Shape pool = s;
  if (states.slots || states.initial_slots) pool.sequences = states.initial.shape[0];
  require_state({"initial_state", states.initial}, pool, states.layout);
  // Two pools that `slots` alone indexes have one size.
  if (states.initial_slots || !states.initial) {
    pool.sequences = states.slots ? states.final.shape[0] : s.sequences;
  }
  require_state({"final_state", states.final}, pool, states.layout);
  problem.initial = key_first(states.initial, states.layout);
  problem.final = key_first(states.final, states.layout);
  problem.padding_slot = states.padding_slot.value_or(-1);
}

/// The length of the longest sequence that is not padding, or 0 if the bounds cannot be read.
inline Index longest_known(const Problem& problem, Device device) {
  if (!problem.cu_seqlens) return problem.shape.tokens;
  Index longest = 0;
  for (Index n = 0; device == Device::cpu && n < problem.shape.sequences; ++n) {
    const Sequence sequence = problem.sequence(n);
    if (sequence.slot >= 0) longest = max_of(longest, sequence.length());
  }
  return longest;
}

inline void set_snapshots(Problem& problem, const States& states, Device device) {
  if (!states.snapshots && !states.snapshot_slots) return;
  if (states.snapshot_every < 1) {
    QDELTA_FAIL("snapshot_every", "1 or more", std::to_string(states.snapshot_every));
  }
  problem.snapshot_every = states.snapshot_every;
  const Index needed = longest_known(problem, device) / states.snapshot_every;
  const Index sequences = problem.shape.sequences;
  const Named slots{"snapshot_slots", states.snapshot_slots};
  if (states.snapshots) {
    require_absent(slots, "snapshots is given");
    const Index count = max_of(states.snapshots.shape[1], needed);
    require_shape({"snapshots", states.snapshots},
                  states.layout == StateLayout::kv ? "[N, M, Hv, K, V]" : "[N, M, Hv, V, K]",
                  state_shape(problem.shape, states.layout).with(1, count));
    problem.snapshots = key_first(states.snapshots, states.layout);
    return;
  }
  require_beside(slots, "slots", states.slots);
  require_beside(slots, "final_state", states.final);
  require_shape(slots, "[N, M]", {sequences, max_of(slots.tensor.shape[1], needed)});
  problem.snapshots = problem.final;
  problem.snapshots.shape = problem.final.shape.with(0, sequences);
  problem.snapshots.strides = problem.final.strides.with(0, 0);
}

inline void set_states(Problem& problem, const States& states, Device device) {
  set_pools(problem, states);
  set_snapshots(problem, states, device);
  if (device != Device::cpu || !(states.slots || states.initial_slots || states.commit)) return;
  require_in_range(problem);
  require_no_conflict(problem, states.initial && same_elements(states.initial, states.final));
}

}  // namespace qdelta::detail
