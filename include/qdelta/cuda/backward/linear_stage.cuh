// What the kernel for the gradients of linear attention keeps in shared memory.
#pragma once

#include "qdelta/cuda/backward/gate_gradients.cuh"
#include "qdelta/cuda/chunk/gram_weights.cuh"
#include "qdelta/cuda/tile/pipeline.cuh"

namespace qdelta::detail::gpu {

struct LinearGates {
  GramWeights<kChunk> scalars;
  float read[kChunk];   ///< scale · γ_i
  float write[kChunk];  ///< D_Cj
  float gamma;          ///< γ_C
  DecayTerms<8> terms;  ///< which the consumers leave

  /// By one warp.
  QDELTA_DEVICE void set(const Problem& p, const FetchedGates<kChunk>& fetched, int length,
                         int head) {
    scalars.set_gates(p, fetched, length, head);
    __syncwarp();
    if (lane_id() == 0) gamma = scalars.gamma(kChunk - 1);
    for (const int t : {lane_id(), lane_id() + kWarp}) {
      read[t] = static_cast<float>(p.scale) * scalars.gamma(t);
      write[t] = scalars.decay(kChunk - 1, t);
    }
  }
};

inline constexpr int kLinearGateBytes = static_cast<int>(round_up(sizeof(LinearGates), 1024));
/// Each stage has a warp for its gates.
inline constexpr int kMaxLinearStages = 3;

/// A stage holds the gates, two panels each of q and k, and `kPanels` each of v and dO. The
/// gradients replace q, k and v. All stages share the tiles that follow them.
template <class T, int kPanels>
struct LinearStage : PipelineStage {
  [[nodiscard]] QDELTA_DEVICE LinearGates& gates() const {
    return *reinterpret_cast<LinearGates*>(base());
  }
  [[nodiscard]] QDELTA_DEVICE Tile<T> q(int panel = 0) const { return own(panel); }
  [[nodiscard]] QDELTA_DEVICE Tile<T> k(int panel = 0) const { return own(2 + panel); }
  [[nodiscard]] QDELTA_DEVICE Tile<T> v() const { return own(4); }
  [[nodiscard]] QDELTA_DEVICE Tile<T> d_out() const { return own(4 + kPanels); }

  [[nodiscard]] QDELTA_DEVICE Tile<T> pairs() const { return shared(0); }    ///< P
  [[nodiscard]] QDELTA_DEVICE Tile<T> d_pairs() const { return shared(1); }  ///< dP
  /// The rows of G for one panel of keys.
  [[nodiscard]] QDELTA_DEVICE Tile<T> g(int panel) const { return shared(2 + kPanels * panel); }

 private:
  [[nodiscard]] QDELTA_DEVICE Tile<T> own(int panel) const {
    return {base() + kLinearGateBytes + panel * kPanelBytes};
  }
  [[nodiscard]] QDELTA_DEVICE Tile<T> shared(int panel) const {
    return {shared_memory() + pipeline.end() + panel * kPanelBytes};
  }
};

/// Of P, dP and G.
inline int linear_shared_bytes(const Shape& s) {
  return static_cast<int>(2 + 2 * ceil_div(s.value_dim, kPanel)) * kPanelBytes;
}

inline Pipeline linear_pipeline(const Gpu& gpu, const Shape& s) {
  const auto panels = static_cast<int>(4 + 2 * ceil_div(s.value_dim, kPanel));
  return Pipeline::within(gpu.shared_bytes - 1024 - linear_shared_bytes(s),
                          kLinearGateBytes + panels * kPanelBytes, kMaxLinearStages);
}

}  // namespace qdelta::detail::gpu
