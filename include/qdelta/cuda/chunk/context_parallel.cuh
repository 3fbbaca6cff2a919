// The context-parallel scan. Each segment of a long sequence is an affine map, S_out = M S_in + N.
// This kernel applies the maps in order, to find the state at which each segment starts.
#pragma once

#include "qdelta/cuda/arch/launch.cuh"
#include "qdelta/cuda/chunk/plan.cuh"

namespace qdelta::detail::gpu {

/// One scan's maps, and the state that it starts from.
struct SegmentMaps {
  View initial;
  MutableView maps;
};
struct MapsOfScans {
  SegmentMaps of_scan[2];
};

/// A block has eight columns of S. A thread sums a quarter of the terms for one key, in all eight,
/// and then finishes two.
struct SegmentScan {
  static constexpr int kColumns = 8;
  static constexpr int kParts = 4;

  alignas(16) float state[kMaxKeys][kColumns];
  float sums[kParts][kColumns][kMaxKeys];

  QDELTA_DEVICE void run(const Problem& p, const Plan& plan, const SegmentMaps& scan, Index n,
                         int head, int first_column) {
    const Sequence whole = p.sequence(n);
    const Index slot = p.initial_slot(n);
    const auto keys = static_cast<int>(p.shape.key_dim);
    const int padded = plan.key_panels * kPanel;
    const auto key = static_cast<int>(threadIdx.x % padded);
    const auto part = static_cast<int>(threadIdx.x / padded);
    const int column = first_column + 2 * part;
    float* map =
        static_cast<float*>(scan.maps.data) + scan.maps.offset(plan.map_of(p, whole, 0), head, key);
    for (int i = 0; i < 2; ++i) {
      const bool given = scan.initial && slot >= 0 && key < keys;
      const float value =
          given ? read(scan.initial, scan.initial.offset(slot, head, key, column + i)) : 0;
      state[key][2 * part + i] = map[(plan.entry_column() + column + i) * padded] = value;
    }
    Rows m{map + (plan.map_column() + part * padded / kParts) * padded, padded, key < keys};
    m.load(0);
    for (Index left = whole.length(); left > plan.segments.tokens; left -= plan.segments.tokens) {
      float next[2] = {};
      for (int i = 0; i < 2 && key < keys; ++i) next[i] = map[(column + i) * padded];
      multiply(m, key, part, left > Index{2} * plan.segments.tokens ? scan.maps.strides[0] : 0);
      for (int i = 0; i < 2; ++i) {
        for (const auto& sum : sums) next[i] += sum[2 * part + i][key];
        state[key][2 * part + i] = map[(column + i) * padded] = next[i];
      }
      map += scan.maps.strides[0];
    }
    __syncthreads();
  }

 private:
  static constexpr int kBatch = kPanel / kParts;

  /// This thread's part of its key's row of M, with `padded` between the elements.
  struct Rows {
    const float* first;
    int padded;
    bool exists;
    float ahead[kBatch];

    QDELTA_DEVICE void load(int from) {
#pragma unroll
      for (int j = 0; j < kBatch; ++j) ahead[j] = exists ? first[(from + j) * padded] : 0;
    }
  };

  /// Ends by starting to load the M that lies `step` further on.
  QDELTA_DEVICE void multiply(Rows& rows, int key, int part, Index step) {
    const int count = rows.padded / kParts;
    float sum[kColumns] = {};
    __syncthreads();
    for (int from = 0; from < count; from += kBatch) {
      float m[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) m[j] = rows.ahead[j];
      const bool last = from + kBatch == count;
      if (last) rows.first += step;
      rows.load(last ? 0 : from + kBatch);
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
#pragma unroll
        for (int c = 0; c < kColumns; ++c) sum[c] += m[j] * state[part * count + from + j][c];
      }
    }
#pragma unroll
    for (int c = 0; c < kColumns; ++c) sums[part][c][key] = sum[c];
    __syncthreads();
  }
};

template <class SegmentScan>
__global__ void __launch_bounds__(SegmentScan::kParts* kMaxKeys)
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
          .threads = SegmentScan::kParts * plan.key_panels * kPanel,
          .rows = plan.scans},
         p, plan, maps);
}

}  // namespace qdelta::detail::gpu
