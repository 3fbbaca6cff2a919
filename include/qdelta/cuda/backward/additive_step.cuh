// The replay of a rule that does not erase. U is V there, so nothing is read from the state or
// solved. In the terms of `WyFactors`, S ← γ S + Kᵀ Diag(write_weight) V.
#pragma once

#include "qdelta/cuda/chunk/state_fragment.cuh"

namespace qdelta::detail::gpu {

template <class T, int kPanels>
class AdditiveStep : public StateFragment<T, kPanels> {
 public:
  static constexpr ScanKind kKind = ScanKind::additive;
  using StateFragment<T, kPanels>::StateFragment;

  QDELTA_DEVICE void step(const Operands<T>& in, const PingPong& ping_pong) {
    ping_pong.wait();
    ping_pong.signal();
#pragma unroll
    for (int b = 0; b < this->kBlocks; ++b) {
      this->state_[b] = this->state_[b] * Block::by_column(in.wy.gamma + 16 * b);
    }
    warpgroup::fence_operand(this->state_);
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      const Block v = in.values.load_transposed(16 * b, in.column).widened();
      this->start_write(Fragment<T>(v * Block::by_column(in.wy.write_weight + 16 * b)),
                        in.vectors.k, b);
    }
    warpgroup::wait(this->state_);
  }
};

}  // namespace qdelta::detail::gpu
