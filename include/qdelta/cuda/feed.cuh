// The ring of chunks in a sweep's shared memory, and the warpgroup that fills and empties it.
#pragma once

#include "qdelta/cuda/plan.cuh"
#include "qdelta/cuda/rows.cuh"

namespace qdelta::detail::gpu {

/// One launch of the sweep.
struct Pass {
  MappedVectors vectors;
  Mapped<const void> v;
  Mapped<void> out;
  bool x_is_k;
  bool maps;  ///< computes each segment's M and N, and no outputs
  int warpgroups;

  int blocks_per_state;
  int stages;
  int stage_bytes;
};

/// What one block of a sweep does: some columns of one head, over one segment.
struct Job {
  Piece piece;
  Sequence whole, segment;
  int head;
  int first_column;

  [[nodiscard]] QDELTA_DEVICE int chunks() const {
    return static_cast<int>(ceil_div(segment.length(), kChunk));
  }
  [[nodiscard]] QDELTA_DEVICE Sequence chunk(int c) const {
    const Index begin = segment.begin + Index{c} * kChunk;
    return {segment.row, begin, min_of(begin + kChunk, segment.end), segment.slot};
  }
  /// The number of the first chunk's record. The next is Hv further on.
  [[nodiscard]] QDELTA_DEVICE int first_record(const Problem& p) const {
    const Index chunk = piece.first_chunk + (segment.begin - whole.begin) / kChunk;
    return static_cast<int>(chunk * p.shape.value_heads + head);
  }
};

inline constexpr int kRecordRoom = static_cast<int>(round_up(sizeof(Record), 1024));

/// A place in the ring. It holds a record; X and Q, panel by panel, so that they are one
/// operand of 128 rows; K if that is not X; and a panel of V for each warpgroup. The barriers lie
/// behind the last.
template <class T, int kPanels>
struct Stage {
  static constexpr int kTileBytes = kPanels * kPanelBytes;
  const Pass& pass;
  int index = 0;
  int parity = 0;

  QDELTA_DEVICE void advance() {
    if (++index < pass.stages) return;
    index = 0;
    parity ^= 1;
  }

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
  /// The chunk has arrived.
  [[nodiscard]] QDELTA_DEVICE ptx::Barrier& full() const { return barriers()[2 * index]; }
  /// Its outputs have replaced V, and nothing else is needed any more.
  [[nodiscard]] QDELTA_DEVICE ptx::Barrier& done() const { return barriers()[2 * index + 1]; }

 private:
  [[nodiscard]] QDELTA_DEVICE std::byte* base() const {
    return shared_memory() + index * pass.stage_bytes;
  }
  [[nodiscard]] QDELTA_DEVICE ptx::Barrier* barriers() const {
    return reinterpret_cast<ptx::Barrier*>(shared_memory() + pass.stages * pass.stage_bytes);
  }
};

using Feeder = Mover<kWarpgroup>;

/// Whenever a stage is done, sends its outputs off and loads a later chunk in their place.
template <class T, int kPanels>
QDELTA_DEVICE void feed(const Problem& p, const Plan& plan, const Pass& pass, const Job& job) {
  if (threadIdx.x >= Feeder::kThreads) return;
  Heads heads(p, job.head, plan.reader);
  if (p.decay == Decay::per_key) heads.x = heads.query = heads.key = job.head;
  const int bytes = pass.stage_bytes - kRecordRoom + plan.record_bytes;
  Index record = job.first_record(p);
  Stage<T, kPanels> stage{pass};
  for (int c = 0; c < job.chunks() + pass.stages; ++c, stage.advance()) {
    const Feeder mover{p, stage.full()};
    if (c >= pass.stages) {
      stage.done().wait(stage.parity ^ 1);
      if (!pass.maps) {
        mover.store(stage.values(), pass.out,
                    {job.chunk(c - pass.stages), heads.out, job.first_column, pass.warpgroups});
      }
    }
    if (c >= job.chunks()) continue;
    const Sequence chunk = job.chunk(c);
    const Vectors<T> vectors = stage.vectors();
    mover.begin_loads(bytes);
    mover.load(&stage.record(), &plan.record(record), plan.record_bytes);
    mover.load(vectors.q, pass.vectors.q, {chunk, heads.query, 0, kPanels});
    mover.load(vectors.k, pass.vectors.k, {chunk, heads.key, 0, kPanels});
    if (!pass.x_is_k) mover.load(vectors.x, pass.vectors.x, {chunk, heads.x, 0, kPanels});
    Feeder::finish_stores();
    // The columns of M lie past the end of V, so they get the zeros that they need.
    mover.load(stage.values(), pass.v, {chunk, job.head, job.first_column, pass.warpgroups});
    mover.end_loads();
    record += p.shape.value_heads;
  }
  Feeder::finish_stores();
}

}  // namespace qdelta::detail::gpu
