// Checks on the entries of index tensors, which can be read only in host memory. They allocate
// only to throw.
#pragma once

#include <bitset>
#include <string>

#include "qdelta/core/problem.hpp"

namespace qdelta::detail {

inline std::string entry(const View& indices, Index at) {
  return std::to_string(index_at(indices, at)) + " at index " + std::to_string(at);
}

/// Bounds start at 0, never fall, and end at `tokens` or before.
inline void require_bounds(const View& cu_seqlens, Index tokens) {
  const Index last = cu_seqlens.shape[0] - 1;
  if (index_at(cu_seqlens, 0) != 0) throw Error("cu_seqlens", "0 first", entry(cu_seqlens, 0));
  for (Index n = 1; n <= last; ++n) {
    if (index_at(cu_seqlens, n) < index_at(cu_seqlens, n - 1)) {
      throw Error("cu_seqlens", "bounds that never decrease",
                  entry(cu_seqlens, n) + " after " + entry(cu_seqlens, n - 1));
    }
  }
  if (index_at(cu_seqlens, last) > tokens) {
    throw Error("cu_seqlens", "at most T = " + std::to_string(tokens) + " last",
                entry(cu_seqlens, last));
  }
}

/// Entry n of `slots` or `initial_slots`, or entry [n, m] of `snapshot_slots`.
struct SlotEntry {
  const char* name;
  Index slot;
  Index n;
  Index m = -1;

  [[nodiscard]] std::string text() const {
    return std::to_string(slot) + " at index " +
           (m < 0 ? std::to_string(n) : to_string(Dims{n, m}));
  }
};

/// Calls `visit(entry)` for the entries of `snapshot_slots` that a sequence is long enough for.
template <class Visit>
void for_each_snapshot_slot(const Problem& p, Index n, const Visit& visit) {
  if (!p.snapshot_slots) return;
  const Index count = p.sequence(n).length() / p.snapshot_every;
  for (Index m = 0; m < count; ++m) {
    visit(SlotEntry{"snapshot_slots", index_at(p.snapshot_slots, n, m), n, m});
  }
}

/// Slots lie in their pools, and `commit` in its sequence. Entries that no kernel will look at,
/// those of padding and of snapshots past the end of a sequence, may hold anything.
inline void require_in_range(const Problem& p) {
  const auto require_in_pool = [&](const SlotEntry& at, Index size) {
    if (at.slot < size || at.slot == p.padding_slot) return;
    throw Error(at.name, "entries below the pool's size, " + std::to_string(size), at.text());
  };
  for (Index n = 0; n < p.shape.sequences; ++n) {
    if (p.slots) require_in_pool({"slots", index_at(p.slots, n), n}, p.pool_size());
    if (!p.initial_slots && !p.snapshot_slots && !p.commit) continue;
    const Sequence sequence = p.sequence(n);
    if (sequence.slot < 0) continue;
    if (p.initial_slots) {
      require_in_pool({"initial_slots", index_at(p.initial_slots, n), n}, p.initial.shape[0]);
    }
    for_each_snapshot_slot(p, n, [&](const SlotEntry& at) { require_in_pool(at, p.pool_size()); });
    if (p.commit && index_at(p.commit, n) != p.committed(n)) {
      throw Error("commit", "0 to the sequence's length, " + std::to_string(sequence.length()),
                  entry(p.commit, n));
    }
  }
}

/// Calls `visit(entry)` for each row of the final pool that sequence n writes.
template <class Visit>
void for_each_written_slot(const Problem& p, Index n, const Visit& visit) {
  if (const Index slot = p.final_slot(n); slot >= 0) visit(SlotEntry{"slots", slot, n});
  for_each_snapshot_slot(p, n, [&](const SlotEntry& at) {
    if (p.snapshot_entry(n, at.m) >= 0) visit(at);
  });
}

inline bool writes_slot(const Problem& p, Index n, Index slot) {
  bool found = false;
  for_each_written_slot(p, n, [&](const SlotEntry& at) { found = found || at.slot == slot; });
  return found;
}

/// Sequences run in no fixed order. So no row is written twice and, where one pool is updated in
/// place, no sequence reads a row that another writes.
inline void require_no_conflict(const Problem& p, bool in_place) {
  // One window of the pool at a time, so that the marks fit on the stack.
  constexpr Index kWindow = 16384;
  const bool reads_elsewhere = in_place && (p.initial_slots || p.commit);
  for (Index low = 0, next = 0; low < p.pool_size(); low = next) {
    std::bitset<kWindow> written;
    const auto in_window = [&](Index slot) { return slot >= low && slot < low + kWindow; };
    const auto mark = [&](Index slot) { return written[static_cast<std::size_t>(slot - low)]; };
    next = p.pool_size();
    for (Index n = 0; n < p.shape.sequences; ++n) {
      for_each_written_slot(p, n, [&](const SlotEntry& at) {
        if (at.slot >= low + kWindow) next = min_of(next, at.slot);
        if (!in_window(at.slot)) return;
        if (mark(at.slot)) throw Error(at.name, "each slot at most once", "again " + at.text());
        mark(at.slot) = true;
      });
    }
    for (Index n = 0; reads_elsewhere && n < p.shape.sequences; ++n) {
      const SlotEntry read{p.initial_slots ? "initial_slots" : "slots", p.initial_slot(n), n};
      if (!in_window(read.slot) || !mark(read.slot) || writes_slot(p, n, read.slot)) continue;
      throw Error(read.name, "to read no slot that another sequence writes", read.text());
    }
  }
}

}  // namespace qdelta::detail
