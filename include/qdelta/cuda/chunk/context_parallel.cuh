// The context-parallel scan. Each segment of a long sequence is an affine map, S_out = M S_in + N.
// This kernel applies the maps in order, to find the state at which each segment starts.
#pragma once

#include "qdelta/cuda/arch/launch.cuh"
#include "qdelta/cuda/chunk/plan.cuh"
#include "qdelta/cuda/tile/patch.cuh"

namespace qdelta::detail::gpu {

/// One scan's maps, and the state that it starts from.
struct SegmentMaps {
  View initial;
  MutableView maps;
};
struct MapsOfScans {
  SegmentMaps of_scan[2];
};

/// A block has eight columns of S, and a warp sixteen keys of them. A lane's two rows of a patch
/// are neighbouring keys, since those lie together in memory.
class SegmentScan {
 public:
  static constexpr int kColumns = kSegmentScanColumns;
  static constexpr int kThreadsPerKey = 2;

  QDELTA_DEVICE void run(const Problem& p, const Plan& plan, const SegmentMaps& scan, Index n,
                         int head, int column) {
    const Sequence whole = p.sequence(n);
    const Index slot = p.initial_slot(n);
    const int padded = plan.key_panels * kPanel;
    const int key = static_cast<int>(threadIdx.x / kWarp) * 16 + 2 * Block::row(0);
    const bool exists = key < p.shape.key_dim;
    Rows map{
        static_cast<float*>(scan.maps.data) + scan.maps.offset(plan.map_of(p, whole, 0), head, key),
        padded, exists};
    Panel ahead = map.panel(plan.map_column());
    Patch<float> state{};
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      if (!scan.initial || slot < 0 || !exists) continue;
      state[e] = read(scan.initial,
                      scan.initial.offset(slot, head, key + e / 2, column + Block::column(e)));
    }
    map.store(plan.entry_column() + column, state);
    for (Index left = whole.length(); left > plan.segments.tokens; left -= plan.segments.tokens) {
      __syncthreads();
      Rows{transposed_ + key, kStride}.store(0, state);
      __syncthreads();
      const Patch<float> added = map.patch(column);
      Rows next = map;
      if (left > Index{2} * plan.segments.tokens) next.first += scan.maps.strides[0];
      state = {};
      for (int from = 0; from < padded; from += kPanel) {
        const Panel m = ahead;
        const bool last = from + kPanel == padded;
        ahead = Rows{last ? next.first : map.first, padded, exists}.panel(
            plan.map_column() + (last ? 0 : from + kPanel));
        multiply(state, m, from);
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) state[e] += added[e];
      map.store(column, state);
      map = next;
    }
  }

 private:
  static constexpr int kStride = kMaxKeys + 8;  ///< which avoids bank conflicts

  struct Panel {
    Patch<float> patches[kPanel / 8];
  };

  /// This lane's two rows of a column-major matrix.
  struct Rows {
    float* first;
    int stride;
    bool exist = true;

    [[nodiscard]] QDELTA_DEVICE float2& at(int column, int e) const {
      return *reinterpret_cast<float2*>(first + (column + Block::column(e)) * stride);
    }
    [[nodiscard]] QDELTA_DEVICE Patch<float> patch(int column) const {
      const float2 even = exist ? at(column, 0) : float2{}, odd = exist ? at(column, 1) : float2{};
      return {{even.x, odd.x, even.y, odd.y}};
    }
    [[nodiscard]] QDELTA_DEVICE Panel panel(int column) const {
      Panel panel;
#pragma unroll
      for (int i = 0; i < kPanel / 8; ++i) panel.patches[i] = patch(column + 8 * i);
      return panel;
    }
    QDELTA_DEVICE void store(int column, const Patch<float>& patch) const {
      for (int e = 0; e < 2; ++e) at(column, e) = {patch[e], patch[e + 2]};
    }
  };

  /// sum += m · (64 keys of S)
  QDELTA_DEVICE void multiply(Patch<float>& sum, const Panel& m, int first_key) {
    const RowMajor<float> state{transposed_, kStride};
#pragma unroll
    for (int i = 0; i < kPanel / 8; ++i) {
      multiply_add(sum, PreciseLeft<float>(m.patches[i]),
                   PreciseRight<float>(state.over_columns(0, first_key + 8 * i)));
    }
  }

  alignas(8) float transposed_[kColumns * kStride];
};

template <class SegmentScan>
__global__ void __launch_bounds__(SegmentScan::kThreadsPerKey* kMaxKeys)
    segment_scan_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan plan,
                        const __grid_constant__ MapsOfScans maps) {
  __shared__ SegmentScan segment_scan;
  ptx::wait_for_previous_grid();
  const auto groups = static_cast<unsigned>(p.shape.value_dim / SegmentScan::kColumns);
  const auto heads = static_cast<unsigned>(p.shape.value_heads);
  for (Index n = blockIdx.x / groups / heads; n < p.shape.sequences;
       n += gridDim.x / groups / heads) {
    if (!plan.routing.chunked(p, n) || p.sequence(n).length() <= plan.segments.tokens) continue;
    segment_scan.run(p, plan, maps.of_scan[blockIdx.y], n,
                     static_cast<int>(blockIdx.x / groups % heads),
                     static_cast<int>(blockIdx.x % groups) * SegmentScan::kColumns);
  }
}

inline void launch_segment_scan(const Queue& queue, const Problem& p, const Plan& plan,
                                const MapsOfScans& maps) {
  const Index sequences = min_of(p.shape.sequences, plan.maps.shape[0]);
  const Index blocks =
      sequences * p.shape.value_heads * (p.shape.value_dim / SegmentScan::kColumns);
  launch(queue, segment_scan_kernel<SegmentScan>,
         {.blocks = blocks,
          .threads = SegmentScan::kThreadsPerKey * plan.key_panels * kPanel,
          .rows = plan.scans},
         p, plan, maps);
}

}  // namespace qdelta::detail::gpu
