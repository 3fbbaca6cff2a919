// Where a consumer warp's columns of S come from, and where they go.
#pragma once

#include "qdelta/cuda/chunk/scan_producer.cuh"
#include "qdelta/cuda/chunk/state_buffer.cuh"

namespace qdelta::detail::gpu {

/// `State` is a `StateFragment` with its step.
template <class State>
class JobStates {
 public:
  QDELTA_DEVICE JobStates(const Problem& p, const Plan& plan, const ScanConfig& config,
                          const ScanJob<State::kKind>& job, int warp)
      : p_(p),
        plan_(plan),
        config_(config),
        job_(job),
        column_(job.first_column + kWarpColumns * warp) {}

  [[nodiscard]] QDELTA_DEVICE int column() const { return column_; }

  /// Of the whole sequence.
  [[nodiscard]] QDELTA_DEVICE PoolColumns initial_columns() const {
    // A backward pass has no initial slots, and no registers to spare for them.
    const Index slot =
        !p_.initial ? -1 : (kForward ? p_.initial_slot(sequence()) : job_.whole.slot);
    return {slot, job_.head, column_};
  }

  [[nodiscard]] QDELTA_DEVICE State initial() const {
    State state;
    if (config_.maps) state.set_identity(column_ - plan_.map_column());
    const int index = job_.entry.index;
    const bool segmented = job_.segment.length() < job_.whole.length();
    const Index slot = initial_columns().slot;
    if (config_.maps || (!segmented && slot < 0)) return state;
    // Not from `initial` if segmented: the last segment may be updating that in place.
    state.load(segmented ? in_map(index > 0 ? index - 1 : 0, index > 0 ? 0 : plan_.entry_column(),
                                  p_.shape.value_dim)
                         : in_pool(p_.initial, slot));
    return state;
  }

  /// Has `scan_chunks(count)` take the state through all the job's chunks, and stores snapshots in
  /// between, through `buffer` if that is for them.
  template <class ScanChunks>
  QDELTA_DEVICE void scan(State& state, ScanChunks scan_chunks,
                          const StateBuffer* buffer = nullptr) const {
    if constexpr (kForward) {
      // Tokens are counted from the start of the sequence.
      const auto every = static_cast<unsigned>(p_.snapshots && plan_.keeps_states && !config_.maps
                                                   ? min_of(p_.snapshot_every, kNever)
                                                   : kNever);
      const auto end = static_cast<unsigned>(job_.segment.end - job_.whole.begin);
      const auto begin = static_cast<unsigned>(job_.segment.begin - job_.whole.begin);
      unsigned snapshot = every == kNever ? 0 : begin / every;
      int count = every == kNever ? job_.chunks
                                  : plan_.chunks.count_in(min((snapshot + 1) * every, end) - begin);
      for (int left = job_.chunks; left > 0;
           left -= count, count = min(left, plan_.chunks_per_snapshot)) {
        scan_chunks(count);
        if ((snapshot + 1) * every <= end) store_snapshot(state, snapshot, buffer);
        ++snapshot;
      }
    } else {
      scan_chunks(job_.chunks);
    }
  }

  /// Ends the job. Returns where the state has to go: nowhere if it is left to the token loop.
  [[nodiscard]] QDELTA_DEVICE PoolColumns finish(const State& state) const {
    const bool kept = job_.is_last() && column_ < p_.shape.value_dim &&
                      !(kForward && leave_to_token_loop(state)) && plan_.keeps_states && p_.final;
    return {kept ? job_.whole.slot : -1, job_.head, column_};
  }

  QDELTA_DEVICE void store_final(State& state) const {
    if (!config_.maps && finish(state).slot < 0) return;
    state.store(config_.maps ? in_map(job_.entry.index, 0, plan_.entry_column())
                             : in_pool(p_.final, job_.whole.slot));
  }

 private:
  static constexpr bool kForward = State::kKind == ScanKind::forward;
  static constexpr unsigned kNever = 1U << 31;  ///< more tokens than a call may have

  [[nodiscard]] QDELTA_DEVICE Index sequence() const { return job_.entry.sequence; }

  QDELTA_DEVICE void store_snapshot(State& state, Index number, const StateBuffer* buffer) const {
    const Index entry = chunked_snapshot_entry(p_, sequence(), number);
    if (entry < 0) return;
    if (buffer != nullptr && buffer->all().use == StateBuffers::Use::snapshots) {
      return buffer->store(state,
                           {sequence() * buffer->all().sequence_slots + entry, job_.head, column_});
    }
    state.store({p_.snapshots, 3, p_.snapshots.offset(sequence(), entry, job_.head, 0, column_),
                 p_.shape.value_dim - column_});
  }

  template <class Void>
  [[nodiscard]] QDELTA_DEVICE StateColumns in_pool(const BasicView<Void>& pool, Index slot) const {
    return {pool, 2, pool.offset(slot, job_.head, 0, column_), p_.shape.value_dim - column_};
  }
  [[nodiscard]] QDELTA_DEVICE StateColumns in_map(int segment, int shift, Index columns) const {
    const Index map = plan_.map_of(p_, job_.whole, segment);
    return {plan_.maps, 2, plan_.maps.offset(map, job_.head, 0, shift + column_),
            columns - column_};
  }

  QDELTA_DEVICE bool leave_to_token_loop(const State& fragment) const {
    const Index state = sequence() * p_.shape.value_heads + job_.head;
    std::uint8_t& needs_token_loop =
        plan_.routing.needs_token_loop[state * column_groups(p_.shape) + column_ / kWarpColumns];
    const bool needed = !fragment.finite() || leaves_a_snapshot(p_, sequence()) ||
                        (plan_.member > 0 && needs_token_loop != 0);
    __syncwarp();
    if (lane_id() == 0) needs_token_loop = needed;
    return needed;
  }

  const Problem& p_;
  const Plan& plan_;
  const ScanConfig& config_;
  const ScanJob<State::kKind>& job_;
  int column_;
};

}  // namespace qdelta::detail::gpu
