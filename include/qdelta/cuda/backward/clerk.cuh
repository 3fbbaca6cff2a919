// What `Fold` keeps in shared memory, and the two warps that bring its inputs and take its results.
#pragma once

#include "qdelta/cuda/backward/ledger.cuh"
#include "qdelta/cuda/backward/products.cuh"

namespace qdelta::detail::gpu {

struct Folded {
  Mapped<const void> q, k;
  Mapped<void> d_q, d_k;
  GateShares gates;
  bool projects;  ///< whether one slab has all the keys, and L2 normalisation is undone at once
};

/// It lies behind the ring.
struct Bench {
  std::byte q[2 * kPanelBytes], k[2 * kPanelBytes];
  std::byte pairs[4][kPanelBytes];  ///< dq and dk replace them in the end
  float4 parked[8][kProductThreads];
  Factors factors[2];  ///< used in turn
  Ledger ledger;
  ptx::Barrier task_ready;  ///< q and k have arrived, and the last task's results have left
  ptx::Barrier head_ready;  ///< its factors have arrived, and the last head's ledger is closed
  ptx::Barrier ledger_written;

  QDELTA_DEVICE static Bench& behind(const Ring& ring) {
    return *reinterpret_cast<Bench*>(shared_memory() + ring.end());
  }

  /// For the warps that compute.
  QDELTA_DEVICE static void meet() { ptx::wait_at(1, kProductThreads); }
  /// dq and dk are there. Only the porter waits.
  QDELTA_DEVICE static void hand_over() { ptx::arrive_at(2, kProductThreads + kWarp); }
  QDELTA_DEVICE static void take_over() { ptx::wait_at(2, kProductThreads + kWarp); }
};

/// The porter brings q and k, and takes dq and dk.
template <class T>
QDELTA_DEVICE void carry_vectors(const Problem& p, const Tape& tape, const Folded& folded) {
  Bench& bench = Bench::behind(tape.ring);
  const Mover<kWarp> mover{p, bench.task_ready};
  const bool moves = lane_id() < Mover<kWarp>::kThreads;
  Task last;
  const auto place = [](const Task& task) {
    return Place{task.chunk, task.group, kSlabKeys * task.slab, 2};
  };
  const auto send_last = [&] {
    if (last.chunk.slot < 0 || !moves) return;
    mover.store(Tile<T>{bench.pairs[0]}, folded.d_q, place(last));
    mover.store(Tile<T>{bench.pairs[2]}, folded.d_k, place(last));
    mover.finish_stores();
  };
  for_each_task(p, tape, [&](const Task& task) {
    if (last.chunk.slot >= 0) Bench::take_over();
    if (moves) {
      mover.load(Tile<T>{bench.q}, folded.q, place(task));
      mover.load(Tile<T>{bench.k}, folded.k, place(task));
      send_last();
      mover.announce(2 * sizeof(bench.q));
    }
    __syncwarp();
    last = task;
  });
  if (last.chunk.slot >= 0) Bench::take_over();
  send_last();
}

/// The clerk brings each head's factors, and closes its ledger while the next one's are on the way.
QDELTA_DEVICE void keep_ledger(const Problem& p, const Tape& tape, const GateShares& gates) {
  Bench& bench = Bench::behind(tape.ring);
  const Mover<kWarp> mover{p, bench.head_ready};
  const bool moves = lane_id() < Mover<kWarp>::kThreads;
  int turn = 0;
  int open_tokens = 0;
  Index open_at = 0;
  const auto close = [&] {
    if (open_tokens > 0) bench.ledger.close(bench.factors[turn ^ 1], gates, open_at, open_tokens);
    __syncwarp();
  };
  for_each_task(p, tape, [&](const Task& task) {
    for (int member = 0; member < tape.members; ++member, turn ^= 1) {
      const int head = task.head(p, tape, member);
      if (moves) {
        mover.load(&bench.factors[turn], tape.replay.factors + task.record(p, head),
                   sizeof(Factors));
        mover.announce(sizeof(Factors));
      }
      close();
      bench.head_ready.arrive();
      open_at = gates.offset(task.chunk.row, task.chunk.begin, head, task.slab);
      open_tokens = static_cast<int>(task.chunk.length());
      bench.ledger_written.wait(turn);
    }
  });
  close();
}

}  // namespace qdelta::detail::gpu
