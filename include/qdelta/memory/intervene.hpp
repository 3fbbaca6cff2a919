// A forward pass in which some heads are changed.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <utility>

#include "qdelta/core/forward.hpp"
#include "qdelta/memory/head.hpp"

namespace qdelta {
namespace memory {

/// Such as `{{.head = 3}, [](Head& h) { h.block({5, 9}, Write::value); }}`.
struct Intervention {
  Place place;
  std::function<void(Head&)> change;
};

}  // namespace memory

namespace detail {

/// Overwrites those results of `problem` that the head's interventions reach.
inline void store_changes(const memory::Head& head, const Problem& problem,
                          const memory::Place& place) {
  const Sequence sequence = problem.sequence(place.sequence);
  for (Index reader = 0; reader < head.readers(); ++reader) {
    const memory::Matrix outputs = head.outputs(reader);
    const auto rows = head_rows(problem.out, sequence, problem.output_head(place.head, reader));
    for (Index t = 0; t < head.length(); ++t) {
      if (head.changes_output(t, reader)) scatter<double>(outputs.row(t), rows.slice(0, t, t + 1));
    }
  }
  if (head.changes_state() && problem.final) {
    scatter(head.state(head.length()),
            problem.final.select(0, sequence.slot).select(0, place.head));
  }
}

}  // namespace detail

namespace memory {

/// `forward` on a host executor, with interventions, in their order. What they cannot reach is the
/// executor's result, bit for bit. Throws `Error` before it writes.
template <Executor Where>
void intervene(Where&& executor, const Inputs& in, const States& states, const MutableView& out,
               std::span<const Intervention> interventions, const Options& options = {}) {
  static_assert(std::remove_cvref_t<Where>::device == Device::cpu, "interventions run on the host");
  const detail::Problem problem = detail::validate(in, states, out, options);
  constexpr const char* kReason = "Head::state reads a changed run";
  detail::require_absent({"snapshots", states.snapshots}, kReason);
  detail::require_absent({"snapshot_slots", states.snapshot_slots}, kReason);
  detail::require_absent({"commit", states.commit}, kReason);
  std::map<std::pair<Index, Index>, Head> heads;
  for (const auto& [place, change] : interventions) {
    change(heads.try_emplace({place.sequence, place.head}, problem, place).first->second);
  }
  executor.run(problem);
  for (const auto& [key, head] : heads)
    detail::store_changes(head, problem, {key.first, key.second});
}

}  // namespace memory
}  // namespace qdelta
