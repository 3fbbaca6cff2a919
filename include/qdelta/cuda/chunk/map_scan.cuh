// Finds each segment's affine map, S_out = M S_in + N, by going through its chunks from last to
// first. In the terms of `WyFactors`, from M = I and N = 0,
//
//     Z = M Kᵀ Diag(write_weight) T        N ← N + Z V
//     M ← M γ − Z (Diag(x_weight) X + Diag(q_weight) Q)
//
// N is only added to, so this takes half the products of a forward scan over the columns of both.
#pragma once

#include "qdelta/cuda/chunk/state_scan.cuh"

namespace qdelta::detail::gpu {

inline bool finds_maps_in_reverse(const Shape& s) {
  return max_of(s.key_dim, s.value_dim) <= kMapPanels * kPanel;
}

/// The warpgroups that find one map.
inline Index map_panels(const Shape& s, bool may_reverse) {
  return ceil_div(s.key_dim, kPanel) +
         (may_reverse && finds_maps_in_reverse(s) ? 0 : ceil_div(s.value_dim, kPanel));
}

/// Sixteen rows of M and N.
template <class T, int kPanels>
class MapFragment {
 public:
  QDELTA_DEVICE explicit MapFragment(int row) : row_(row) { m_.set_identity(row); }

  QDELTA_DEVICE void step(const Operands<T>& in, bool reads_q, const PingPong& ping_pong) {
    Block keys[4], z[4];
    m_.start_read(keys, in.vectors.k, in.wy, ping_pong, [](int) {});
    warpgroup::wait(keys);
#pragma unroll
    for (int b = 0; b < 4; ++b) keys[b] = keys[b] * Block::by_column(in.wy.write_weight + 16 * b);
    solve_from_right(in, keys, z, [] {});
    // With repeated keys the terms of Z, and of M's update, all but cancel. The error of rounding
    // them does not lie along the key, so no later write would undo it.
    const bool ill_conditioned = in.wy.has_t_low != 0;
    if (ill_conditioned) add_low_half(in.wy, keys, z);
#pragma unroll
    for (int b = 0; b < 4; ++b) n_.start_write(Fragment<T>(z[b]), in.values, b);
    subtract(in, reads_q, z, [](const Block& block) { return Fragment<T>(block); });
    n_.finish_write();
    if (!ill_conditioned) return;
    subtract(in, reads_q, z, [](const Block& block) { return Fragment<T>::low_half_of(block); });
  }

  QDELTA_DEVICE void store(const Plan& plan, Index map, int head) {
    const auto rows = [&](int first_column, int panels) {
      StateColumns part(plan.maps, 2, plan.maps.offset(map, head, row_, first_column),
                        kWarpColumns);
      part.transpose(panels * kPanel);
      return part;
    };
    n_.store(rows(0, plan.value_panels));
    m_.store(rows(plan.map_column(), kPanels));
  }

 private:
  template <int kWidth>
  struct Rows : StateFragment<T, kWidth> {
    using StateFragment<T, kWidth>::start_read;
    using StateFragment<T, kWidth>::start_write;
    using StateFragment<T, kWidth>::finish_write;
  };

  /// Z += (what rounding `keys` loses) T
  QDELTA_DEVICE static void add_low_half(const WyFactors& wy, const Block (&keys)[4],
                                         Block (&z)[4]) {
    Fragment<T> low[4];
#pragma unroll
    for (int b = 0; b < 4; ++b) low[b] = Fragment<T>::low_half_of(keys[b]);
    warpgroup::fence_operand(z);
    start_triangle_on_right(Triangle::t, wy, z, low, true);
    warpgroup::wait(z);
  }

  /// M −= Z (Diag(x_weight) X + Diag(q_weight) Q)
  template <class Round>
  QDELTA_DEVICE void subtract(const Operands<T>& in, bool reads_q, const Block (&z)[4],
                              Round round) {
    const auto start = [&](const float* weights, Tile<T> vectors) {
#pragma unroll
      for (int b = 0; b < 4; ++b) {
        m_.start_write(round(z[b] * Block::by_column(weights + 16 * b) * -1), vectors, b);
      }
    };
    start(in.wy.x_weight, in.vectors.x);
    if (reads_q) start(in.wy.q_weight, in.vectors.q);
    m_.finish_write();
  }

  int row_;
  Rows<kPanels> m_;
  Rows<kMapPanels> n_;
};

/// A job's columns are rows of M and N here.
template <class T, int kPanels>
__global__ void __launch_bounds__(kMaxScanThreads, 1)
    map_scan_kernel(const __grid_constant__ ScanCall call) {
  run_scan_block<T, kPanels, ScanKind::map>(call, blockIdx.x, [&](const auto& job, int warp) {
    const Problem& p = call.p;
    const PingPong ping_pong{job.warpgroups > 1, warp / 4};
    MapFragment<T, kPanels> map(job.first_column + kWarpColumns * warp);
    ScanStage<T, kPanels> stage{call.config};
    ping_pong.start();
    int chunk_head = job.first_chunk_head(p, call.plan);
    for (int c = 0; c < job.chunks; ++c, chunk_head += job.chunk_head_step(p)) {
      consume(stage, [&] {
        map.step({stage.vectors(), stage.values(), 0, stage.wy(), call.plan.t_low[chunk_head]},
                 static_cast<bool>(p.lambda), ping_pong);
      });
    }
    ping_pong.drain();
    map.store(call.plan, call.plan.map_of(p, job.whole, job.entry.index), job.head);
  });
}

template <class T>
void launch_map_scan(const Queue& queue, const Problem& p, const Plan& plan) {
  if (!finds_maps_in_reverse(p.shape)) return launch_state_scan<T, true>(queue, p, plan);
  ScanCall call{p, plan, configure_scan(queue, p, plan, true)};
  call.config.panels = plan.key_panels;
  call.config.pair_states(p, plan, scan_capacity(queue, p), false);
  call.config.pipeline = scan_pipeline(queue.gpu, p, kMapPanels);
  launch(queue, plan.key_panels == 1 ? map_scan_kernel<T, 1> : map_scan_kernel<T, 2>, call.grid(),
         call);
}

}  // namespace qdelta::detail::gpu
