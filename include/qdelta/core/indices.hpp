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
  if (index_at(cu_seqlens, 0) != 0) QDELTA_FAIL("cu_seqlens", "0 first", entry(cu_seqlens, 0));
  for (Index n = 1; n <= last; ++n) {
    if (index_at(cu_seqlens, n) < index_at(cu_seqlens, n - 1)) {
      QDELTA_FAIL("cu_seqlens", "bounds that never decrease",
                  entry(cu_seqlens, n) + " after " + entry(cu_seqlens, n - 1));
    }
  }
  if (index_at(cu_seqlens, last) > tokens) {
    QDELTA_FAIL("cu_seqlens", "at most T = " + std::to_string(tokens) + " last",
                entry(cu_seqlens, last));
  }
}

/// Refuses entry n of `slots` or `initial_slots`, or entry [n, m] of `snapshot_slots`.
[[noreturn]] inline void refuse_slot(const char* name, const std::string& expected, Index slot,
                                     Index n, Index m = -1) {
  const std::string at = m < 0 ? std::to_string(n) : to_string(Dims{n, m});
  QDELTA_FAIL(name, expected, std::to_string(slot) + " at index " + at);
}

[[noreturn]] inline void refuse_past_pool(const char* name, Index size, Index slot, Index n,
                                          Index m = -1) {
  refuse_slot(name, "entries below the pool's size, " + std::to_string(size), slot, n, m);
}

/// How many entries of `snapshot_slots` sequence n is long enough for.
inline Index snapshot_slot_count(const Problem& p, Index n) {
  return p.snapshot_slots ? p.sequence(n).length() / p.snapshot_every : 0;
}

/// Slots lie in their pools, and `commit` in its sequence. Entries that no kernel will look at,
/// those of padding and of snapshots past the end of a sequence, may hold anything.
inline void require_in_range(const Problem& p) {
  const Index pool = p.pool_size();
  const auto past = [&](Index slot, Index size) { return slot >= size && slot != p.padding_slot; };
  for (Index n = 0; p.slots && n < p.shape.sequences; ++n) {
    const Index slot = index_at(p.slots, n);
    if (past(slot, pool)) refuse_past_pool("slots", pool, slot, n);
  }
  if (!p.initial_slots && !p.snapshot_slots && !p.commit) return;
  for (Index n = 0; n < p.shape.sequences; ++n) {
    if (p.slot(n) < 0) continue;
    if (p.initial_slots && past(index_at(p.initial_slots, n), p.initial.shape[0])) {
      refuse_past_pool("initial_slots", p.initial.shape[0], index_at(p.initial_slots, n), n);
    }
    for (Index m = 0, count = snapshot_slot_count(p, n); m < count; ++m) {
      const Index slot = index_at(p.snapshot_slots, n, m);
      if (past(slot, pool)) refuse_past_pool("snapshot_slots", pool, slot, n, m);
    }
    if (p.commit && index_at(p.commit, n) != p.committed(n)) {
      const Index length = p.sequence(n).length();
      QDELTA_FAIL("commit", "0 to the sequence's length, " + std::to_string(length),
                  entry(p.commit, n));
    }
  }
}

inline bool writes_slot(const Problem& p, Index n, Index slot) {
  for (Index m = 0, count = snapshot_slot_count(p, n); m < count; ++m) {
    if (p.snapshot_entry(n, m) == slot) return true;
  }
  return p.final_slot(n) == slot;
}

/// The rows that are written, within a window of the pool that is small enough for the stack.
class WrittenRows {
 public:
  WrittenRows(Index first, Index pool_size) : first_(first), next_(pool_size) {}

  [[nodiscard]] bool has(Index row) const { return inside(row) && marks_[offset(row)]; }

  /// Returns false if the row is written already.
  bool add(Index row) {
    if (!inside(row)) {
      if (row >= first_) next_ = min_of(next_, row);
      return true;
    }
    if (marks_[offset(row)]) return false;
    marks_[offset(row)] = true;
    return true;
  }

  /// The lowest row past the window that was added, or the pool's size.
  [[nodiscard]] Index next() const { return next_; }

 private:
  static constexpr std::size_t kWindow = 16384;

  [[nodiscard]] std::size_t offset(Index row) const {
    return static_cast<std::size_t>(row - first_);
  }
  [[nodiscard]] bool inside(Index row) const { return offset(row) < kWindow; }

  Index first_;
  Index next_;
  std::bitset<kWindow> marks_;
};

/// Sequences run in no fixed order. So no row is written twice and, where one pool is updated in
/// place, no sequence reads a row that another writes.
inline void require_no_conflict(const Problem& p, bool in_place) {
  constexpr const char* kOnce = "each slot at most once";
  const Index sequences = p.shape.sequences;
  const bool reads_elsewhere = in_place && (p.initial_slots || p.commit);
  for (Index first = 0; first < p.pool_size();) {
    WrittenRows written(first, p.pool_size());
    for (Index n = 0; n < sequences; ++n) {
      if (!written.add(p.final_slot(n))) QDELTA_FAIL("slots", kOnce, "again " + entry(p.slots, n));
    }
    for (Index n = 0; p.snapshot_slots && n < sequences; ++n) {
      for (Index m = 0, count = snapshot_slot_count(p, n); m < count; ++m) {
        const Index slot = p.snapshot_entry(n, m);
        if (!written.add(slot))
          refuse_slot("snapshot_slots", "a slot that nothing else writes", slot, n, m);
      }
    }
    for (Index n = 0; reads_elsewhere && n < sequences; ++n) {
      const Index slot = p.initial_slot(n);
      if (!written.has(slot) || writes_slot(p, n, slot)) continue;
      refuse_slot(p.initial_slots ? "initial_slots" : "slots",
                  "to read no slot that another sequence writes", slot, n);
    }
    first = written.next();
  }
}

}  // namespace qdelta::detail
