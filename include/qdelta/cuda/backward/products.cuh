// The five products of a chunk that sum over the columns of S, on tensor cores. Once the sweeps
// have run, no chunk depends on another, so each block works through a list of them.
#pragma once

#include "qdelta/cuda/plan.cuh"
#include "qdelta/cuda/ring.cuh"
#include "qdelta/cuda/rows.cuh"

namespace qdelta::detail::gpu {

/// Two warpgroups compute, each for one panel of keys. Of a third, one warp feeds them, and the
/// others may serve them.
inline constexpr int kProductThreads = 2 * kWarpgroup;
inline constexpr int kSlabKeys = 2 * kPanel;

/// What the sweeps have left, and how it is dealt out.
struct Tape {
  Mapped<const void> d_out, d_v, u;
  Plan replay, reverse;
  Ring ring;
  unsigned groups;   ///< of value heads that a block takes together
  unsigned members;  ///< in each
  unsigned slabs;    ///< of `kSlabKeys` keys

  [[nodiscard]] QDELTA_INLINE Index tasks() const { return replay.chunks.count * groups * slabs; }
};

/// One chunk, one group of heads and one slab of keys. A negative slot means that there is none.
struct Task {
  Sequence chunk{0, 0, 0, -1};
  int group = 0, slab = 0, number = 0;

  Task() = default;
  QDELTA_DEVICE Task(const Problem& p, const Tape& tape, unsigned task) {
    const ChunkJob job(p, tape.replay.chunks, tape.groups, task / tape.slabs);
    chunk = job.chunk;
    group = job.head;
    slab = static_cast<int>(task % tape.slabs);
    number = static_cast<int>(task / tape.slabs / tape.groups);
  }

  [[nodiscard]] QDELTA_DEVICE int head(const Problem& p, const Tape& tape, int member) const {
    return p.head_map == HeadMap::tiled ? member * tape.groups + group
                                        : group * tape.members + member;
  }
  [[nodiscard]] QDELTA_DEVICE int record(const Problem& p, int head) const {
    return number * static_cast<int>(p.shape.value_heads) + head;
  }
  /// 2, or 1 if the keys end before the second.
  [[nodiscard]] QDELTA_DEVICE int panels(const Tape& tape) const {
    return min(tape.replay.key_panels - 2 * slab, 2);
  }
};

/// Those of this block.
template <class Visit>
QDELTA_DEVICE void for_each_task(const Problem& p, const Tape& tape, Visit visit) {
  for (unsigned number = blockIdx.x; number < tape.tasks(); number += gridDim.x) {
    const Task task(p, tape, number);
    if (task.chunk.slot >= 0) visit(task);
  }
}

inline constexpr int kColumnsBytes = 7 * kPanelBytes;

/// A place in the ring: 64 columns of dO, dV and U, and of a slab of S and G.
template <class T>
struct Columns : Slot {
  [[nodiscard]] QDELTA_DEVICE Tile<T> d_out() const { return {base()}; }
  [[nodiscard]] QDELTA_DEVICE Tile<T> d_v() const { return {base() + kPanelBytes}; }
  [[nodiscard]] QDELTA_DEVICE Tile<T> u() const { return {base() + 2 * kPanelBytes}; }
  [[nodiscard]] QDELTA_DEVICE Sheet<T> s(int panel) const {
    return {base() + (3 + panel) * kPanelBytes};
  }
  [[nodiscard]] QDELTA_DEVICE Sheet<T> g(int panel) const { return s(2 + panel); }
};

/// A warp's place: its 16 tokens, and its warpgroup's panel of keys and half of the chunk's tokens.
struct Seat {
  int row, side;

  QDELTA_DEVICE static Seat own() {
    const int warp = warp_uniform(threadIdx.x / kWarp);
    return {16 * (warp % 4), warp / 4};
  }
};

/// One warp's part.
struct Products {
  Block out_s[4], v_s[4], u_g[4];  ///< dO Sᵀ, dV Sᵀ and U Gᵀ, for its panel of keys
  Block out_u[2], v_u[2];          ///< dO Uᵀ and dV Uᵀ, for its half of the tokens
  float g_s[2];                    ///< row sums of G ⊙ S, in the lanes that are on the diagonal

  template <class T>
  QDELTA_DEVICE void add(const Columns<T>& in, const Seat& seat, int panel) {
    using warpgroup::Over;
    Block states{};
    warpgroup::begin(out_s, v_s, u_g, out_u, v_u);
#pragma unroll
    for (int column = 0; column < kPanel; column += 16) {
      Fragment<T> d_out = in.d_out().load(seat.row, column);
      Fragment<T> d_v = in.d_v().load(seat.row, column);
      Fragment<T> u = in.u().load(seat.row, column);
      warpgroup::begin(d_out, d_v, u);
      warpgroup::multiply(out_s, d_out, in.s(panel), column);
      warpgroup::multiply(v_s, d_v, in.s(panel), column);
      warpgroup::multiply(u_g, u, in.g(panel), column);
      warpgroup::multiply<2, Over::columns>(out_u, d_out, in.u(), 32 * seat.side, column);
      warpgroup::multiply<2, Over::columns>(v_u, d_v, in.u(), 32 * seat.side, column);
      warpgroup::end();
      warpgroup::finish<1>();
    }
#pragma unroll
    for (int column = 0; column < kPanel; column += 16) {
      multiply_add(states, in.g(panel).load_transposed(column, seat.row),
                   in.s(panel).load_transposed(column, seat.row));
    }
    warpgroup::finish(out_s, v_s, u_g, out_u, v_u);
    const bool odd = Block::row(0) % 2 != 0;
    if (!holds_diagonal()) return;
    g_s[0] += odd ? states[1] : states[0];
    g_s[1] += odd ? states[7] : states[6];
  }

  QDELTA_DEVICE static bool holds_diagonal() { return Block::row(0) / 2 == Block::column(0) / 2; }
};

template <class T>
QDELTA_DEVICE void feed_columns(const Problem& p, const Tape& tape) {
  if (lane_id() >= Mover<kWarp>::kThreads) return;
  Columns<T> stage{{tape.ring}};
  for_each_task(p, tape, [&](const Task& task) {
    const int skipped = 2 * task.slab * kPanelBytes;
    const int bytes = task.panels(tape) * kPanelBytes;
    for (int member = 0; member < tape.members; ++member) {
      const int head = task.head(p, tape, member);
      const int record = task.record(p, head);
      for (int panel = 0; panel < tape.replay.value_panels; ++panel, stage.advance()) {
        const Mover<kWarp> mover{p, stage.full()};
        const Place place{task.chunk, head, kPanel * panel, 1};
        stage.done().wait(stage.parity ^ 1);  // passes at once on the first lap
        mover.load(stage.d_out(), tape.d_out, place);
        mover.load(stage.d_v(), tape.d_v, place);
        mover.load(stage.u(), tape.u, place);
        mover.load(stage.s(0).base, tape.replay.checkpoint(record, panel) + skipped, bytes);
        mover.load(stage.g(0).base, tape.reverse.checkpoint(record, panel) + skipped, bytes);
        mover.announce(3 * kPanelBytes + 2 * bytes);
      }
    }
  });
  ptx::wait_for_copies();
}

/// A `Use` is handed the products of each head of a task, and then finishes it.
template <class T, class Use>
QDELTA_DEVICE void use_products(const Problem& p, const Tape& tape,
                                const typename Use::Results& results) {
  const Seat seat = Seat::own();
  Columns<T> stage{{tape.ring}};
  Use use{p, tape, results, seat};
  for_each_task(p, tape, [&](const Task& task) {
    // A warpgroup without keys repeats the other's, so that its numbers are finite.
    const int panel = min(seat.side, task.panels(tape) - 1);
    use.begin();
    for (int member = 0; member < tape.members; ++member) {
      Products products{};
#pragma unroll 1
      for (int left = tape.replay.value_panels; left > 0; --left, stage.advance()) {
        stage.full().wait(stage.parity);
        products.add(stage, seat, panel);
        stage.done().arrive();
      }
      use.take(task, products);
    }
    use.finish();
  });
}

template <class T, class Use>
__global__ void __launch_bounds__(kProductThreads + kWarpgroup, 1)
    products_kernel(const __grid_constant__ Problem p, const __grid_constant__ Tape tape,
                    const __grid_constant__ typename Use::Results results) {
  Use::open(tape);
  open_ring(tape.ring, Mover<kWarp>::kThreads, kProductThreads);
  ptx::follow_previous_kernel();
  const int helper = warp_uniform(threadIdx.x / kWarp) - kProductThreads / kWarp;
  if (helper < 0) {
    ptx::resize_registers<232>();
    use_products<T, Use>(p, tape, results);
  } else {
    ptx::resize_registers<40>();
    if (helper == 0) feed_columns<T>(p, tape);
    Use::serve(p, tape, results, helper);
  }
}

/// The ring that fits beside what a `Use` keeps in shared memory.
inline Ring products_ring(const Gpu& gpu, int other_bytes) {
  return Ring::within(gpu.shared_bytes - 1024 - other_bytes, kColumnsBytes);
}

template <class T, class Use>
void launch_products(const Queue& queue, const Problem& p, Tape tape,
                     const typename Use::Results& results) {
  tape.ring = products_ring(queue.gpu, Use::kSharedBytes);
  const Grid grid{min_of(tape.tasks(), queue.gpu.multiprocessors), kProductThreads + kWarpgroup,
                  tape.ring.end() + Use::kSharedBytes};
  launch(queue, products_kernel<T, Use>, grid, p, tape, results);
}

}  // namespace qdelta::detail::gpu
