// The chunks in a sweep's shared memory, and the warpgroup that brings them and takes the results.
#pragma once

#include "qdelta/cuda/plan.cuh"
#include "qdelta/cuda/ring.cuh"
#include "qdelta/cuda/rows.cuh"

namespace qdelta::detail::gpu {

/// One launch of the sweep.
struct Pass {
  MappedVectors vectors;
  Mapped<const void> v;
  Mapped<void> out;
  bool x_is_k;
  bool maps;               ///< computes each segment's M and N, and no outputs
  int panels;              ///< of each state
  unsigned paired_states;  ///< the first, whose blocks have two warpgroups and not one
  Ring ring;

  [[nodiscard]] QDELTA_INLINE unsigned pairs() const { return (panels + 1) / 2; }
  [[nodiscard]] QDELTA_INLINE unsigned paired_blocks() const { return paired_states * pairs(); }
  [[nodiscard]] QDELTA_DEVICE int warpgroups(unsigned block) const {
    return block < paired_blocks() ? 2 : 1;
  }
};

/// What one block of a sweep does: some columns of one head, over one segment.
template <Role kRole>
struct Job {
  static constexpr bool kReversed = kRole == Role::reverse;
  Piece piece;  ///< its index counts segments in the order of the sweep
  Sequence whole, segment;
  int head;
  int first_column;
  int warpgroups;

  /// Returns whether the block has anything to do.
  QDELTA_DEVICE bool find(const Problem& p, const Plan& plan, const Pass& pass, unsigned block) {
    const auto value_heads = static_cast<unsigned>(p.shape.value_heads);
    warpgroups = pass.warpgroups(block);
    const bool paired = warpgroups == 2;
    const unsigned number = paired ? block : block - pass.paired_blocks();
    const unsigned each = paired ? pass.pairs() : pass.panels;
    const unsigned state = number / each + (paired ? 0 : pass.paired_states);
    piece = plan.segments.at(p, state / value_heads);
    if (piece.sequence < 0) return false;
    whole = guarded_sequence(p, piece.sequence);
    const Index index = kReversed ? plan.segments.in(whole)-1 - piece.index : piece.index;
    segment = plan.segments.cut(whole, static_cast<int>(index));
    head = static_cast<int>(state % value_heads);
    first_column = static_cast<int>(number % each) * warpgroups * kPanel;
    return whole.slot >= 0 && !(pass.maps && is_last());
  }

  [[nodiscard]] QDELTA_DEVICE bool is_last() const {
    return kReversed ? segment.begin == whole.begin : segment.end == whole.end;
  }
  [[nodiscard]] QDELTA_DEVICE int chunks() const {
    return static_cast<int>(ceil_div(segment.length(), kChunk));
  }
  /// The c-th in the order of the sweep.
  [[nodiscard]] QDELTA_DEVICE Sequence chunk(int c) const {
    const Index begin = segment.begin + Index{kReversed ? chunks() - 1 - c : c} * kChunk;
    return {segment.row, begin, min_of(begin + kChunk, segment.end), segment.slot};
  }
  /// The number of the first one's record, and the step to the next.
  [[nodiscard]] QDELTA_DEVICE int first_record(const Problem& p) const {
    const Index number = piece.first_chunk + (chunk(0).begin - whole.begin) / kChunk;
    return static_cast<int>(number * p.shape.value_heads + head);
  }
  QDELTA_DEVICE static int record_step(const Problem& p) {
    return static_cast<int>(kReversed ? -p.shape.value_heads : p.shape.value_heads);
  }
};

inline constexpr int kRecordRoom = static_cast<int>(round_up(sizeof(Record), 1024));

/// A place in the ring. It holds a record; X and Q, panel by panel, so that they are one
/// operand of 128 rows; K if that is not X; and a panel of V for each warpgroup.
template <class T, int kPanels>
struct Stage : Slot {
  static constexpr int kTileBytes = kPanels * kPanelBytes;
  const Pass& pass;

  QDELTA_DEVICE explicit Stage(const Pass& pass) : Slot{pass.ring}, pass(pass) {}

  [[nodiscard]] QDELTA_DEVICE Record& record() const { return *reinterpret_cast<Record*>(base()); }
  [[nodiscard]] QDELTA_DEVICE Vectors<T> vectors() const {
    std::byte* const x = base() + kRecordRoom;
    const Tile<T> own_k{x + 2 * kTileBytes, kPanelBytes};
    const Tile<T> first{x, 2 * kPanelBytes};
    return {first, {x + kPanelBytes, 2 * kPanelBytes}, pass.x_is_k ? first : own_k};
  }
  [[nodiscard]] QDELTA_DEVICE Tile<T> values(int warpgroup = 0) const {
    return {base() + kRecordRoom + (pass.x_is_k ? 2 : 3) * kTileBytes + warpgroup * kPanelBytes};
  }
};

using Feeder = Mover<kWarpgroup>;

/// Whenever a stage is done, sends its outputs off and loads a later chunk in their place.
template <class T, int kPanels, Role kRole>
QDELTA_DEVICE void feed(const Problem& p, const Plan& plan, const Pass& pass,
                        const Job<kRole>& job) {
  if (threadIdx.x >= Feeder::kThreads) return;
  Heads heads(p, job.head, plan.reader);
  if (p.decay == Decay::per_key) heads.x = heads.query = heads.key = job.head;
  const int bytes =
      plan.record_bytes + ((pass.x_is_k ? 2 : 3) * kPanels + job.warpgroups) * kPanelBytes;
  int record = job.first_record(p);
  Stage<T, kPanels> stage{pass};
  for (int c = 0; c < job.chunks() + pass.ring.stages; ++c, stage.advance()) {
    const Feeder mover{p, stage.full()};
    if (c >= pass.ring.stages) {
      stage.done().wait(stage.parity ^ 1);
      if (!pass.maps) {
        mover.store(stage.values(), pass.out,
                    {job.chunk(c - pass.ring.stages), heads.out, job.first_column, job.warpgroups});
      }
    }
    if (c >= job.chunks()) continue;
    const Sequence chunk = job.chunk(c);
    const Vectors<T> vectors = stage.vectors();
    mover.load(&stage.record(), &plan.record(record), plan.record_bytes);
    mover.load(vectors.q, pass.vectors.q, {chunk, heads.query, 0, kPanels});
    mover.load(vectors.k, pass.vectors.k, {chunk, heads.key, 0, kPanels});
    if (!pass.x_is_k) mover.load(vectors.x, pass.vectors.x, {chunk, heads.x, 0, kPanels});
    Feeder::finish_stores();
    // The columns of M lie past the end of V, so they get the zeros that they need.
    mover.load(stage.values(), pass.v, {chunk, job.head, job.first_column, job.warpgroups});
    mover.announce(bytes);
    record += job.record_step(p);
  }
  Feeder::finish_stores();
}

}  // namespace qdelta::detail::gpu
