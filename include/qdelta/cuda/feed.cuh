// The ring of chunks in a sweep's shared memory, and the warpgroup that fills and empties it.
#pragma once

#include "qdelta/cuda/gram.cuh"
#include "qdelta/cuda/rows.cuh"

namespace qdelta::detail::gpu {

/// A tensor, for threads and for the copy engine.
template <class Void>
struct Mapped {
  CUtensorMap map;
  BasicView<Void> view;
};

/// One launch of the sweep.
struct Pass {
  Mapped<const void> x, q, k, v;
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

/// A place in the ring. It holds a record, Q, K, X if that differs, and a panel of V for each
/// warpgroup. The barriers lie behind the last.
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
    std::byte* const q = base() + kRecordRoom;
    return {{q + (pass.x_is_k ? 1 : 2) * kTileBytes}, {q}, {q + kTileBytes}};
  }
  [[nodiscard]] QDELTA_DEVICE Tile<T> values(int warpgroup = 0) const {
    return {vectors().x.base + kTileBytes + warpgroup * kPanelBytes};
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

#if QDELTA_HOPPER

/// One thread tells the copy engine what to move.
struct Mover {
  static constexpr int kThreads = 1;
  ptx::Barrier& full;

  template <class T>
  QDELTA_DEVICE void load(Tile<T> tile, const Mapped<const void>& from, const Sequence& chunk,
                          int head, int column, int panels) const {
    for (int i = 0; i < panels; ++i) {
      const Box box(chunk, head, column + i * kPanel);
      ptx::load_box(tile.base + i * kPanelBytes, from.map, box.at, full);
    }
  }
  QDELTA_DEVICE void load(void* to, const void* from, int bytes) const {
    ptx::load_bytes(to, from, bytes, full);
  }
  template <class T>
  QDELTA_DEVICE void store(Tile<T> tile, const Mapped<void>& to, const Sequence& chunk, int head,
                           int column, int panels) const {
    for (int i = 0; i < panels; ++i) {
      ptx::store_box(tile.base + i * kPanelBytes, to.map, Box(chunk, head, column + i * kPanel).at);
    }
  }
  QDELTA_DEVICE void begin_loads(int bytes) const { full.arrive_expecting(bytes); }
  QDELTA_DEVICE void end_loads() const {}
  QDELTA_DEVICE static void finish_stores() { ptx::wait_for_stores(); }
};

#else

/// Each thread moves the same 16-byte pieces in and out.
struct Mover {
  static constexpr int kThreads = kWarpgroup;
  ptx::Barrier& full;

  template <class T>
  QDELTA_DEVICE void load(Tile<T> tile, const Mapped<const void>& from, const Sequence& chunk,
                          int head, int column, int panels) const {
    copy_rows_in(tile, from.view, chunk, head, column, panels);
  }
  QDELTA_DEVICE void load(void* to, const void* from, int bytes) const {
    for (auto i = static_cast<int>(threadIdx.x); i < bytes / 16; i += kThreads) {
      ptx::copy_async(static_cast<uint4*>(to) + i, static_cast<const uint4*>(from) + i);
    }
  }
  template <class T>
  QDELTA_DEVICE void store(Tile<T> tile, const Mapped<void>& to, const Sequence& chunk, int head,
                           int column, int panels) const {
    copy_rows_out(tile, to.view, chunk, head, column, panels);
  }
  QDELTA_DEVICE void begin_loads(int) const {}
  QDELTA_DEVICE void end_loads() const { full.arrive_after_copies(); }
  QDELTA_DEVICE static void finish_stores() {}
};

#endif

/// Whenever a stage is done, sends its outputs off and loads a later chunk in their place.
template <class T, int kPanels>
QDELTA_DEVICE void feed(const Problem& p, const Plan& plan, const Pass& pass, const Job& job) {
  if (threadIdx.x >= Mover::kThreads) return;
  Heads heads(p, job.head, plan.reader);
  if (p.decay == Decay::per_key) heads.x = heads.query = heads.key = job.head;
  const int bytes = pass.stage_bytes - kRecordRoom + plan.record_bytes;
  Index record = job.first_record(p);
  Stage<T, kPanels> stage{pass};
  for (int c = 0; c < job.chunks() + pass.stages; ++c, stage.advance()) {
    const Mover mover{stage.full()};
    if (c >= pass.stages) {
      stage.done().wait(stage.parity ^ 1);
      if (!pass.maps) {
        mover.store(stage.values(), pass.out, job.chunk(c - pass.stages), heads.out,
                    job.first_column, pass.warpgroups);
      }
    }
    if (c >= job.chunks()) continue;
    const Sequence chunk = job.chunk(c);
    const Vectors<T> vectors = stage.vectors();
    mover.begin_loads(bytes);
    mover.load(&stage.record(), &plan.record(record), plan.record_bytes);
    mover.load(vectors.q, pass.q, chunk, heads.query, 0, kPanels);
    mover.load(vectors.k, pass.k, chunk, heads.key, 0, kPanels);
    if (!pass.x_is_k) mover.load(vectors.x, pass.x, chunk, heads.x, 0, kPanels);
    Mover::finish_stores();
    // The columns of M lie past the end of V, so they get the zeros that they need.
    mover.load(stage.values(), pass.v, chunk, job.head, job.first_column, pass.warpgroups);
    mover.end_loads();
    record += p.shape.value_heads;
  }
  Mover::finish_stores();
}

}  // namespace qdelta::detail::gpu
