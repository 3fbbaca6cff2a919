// With short sequences, moving the states takes as long as scanning the chunks. Each consumer warp
// of the fused kernel then has a buffer in shared memory, and TMA moves its columns of S between
// that and the pools while it computes. Frequent snapshots leave in the same way.
#pragma once

#include "qdelta/cuda/chunk/state_fragment.cuh"
#include "qdelta/cuda/tile/tensor_map.cuh"

namespace qdelta::detail::gpu {

inline constexpr int kStateBlockBytes = 16 * 16 * sizeof(float);

/// The buffers of one launch.
struct StateBuffers {
  /// What passes through them: the initial and final states, or the snapshots.
  enum class Use : std::uint8_t { none, ends, snapshots };

  CUtensorMap source, target;
  Use use;
  bool keys_are_contiguous;
  int blocks;          ///< of 16 keys in each buffer
  int sequence_slots;  ///< from one sequence's snapshots to those of the next

  [[nodiscard]] QDELTA_INLINE int bytes(int warps) const {
    return warps * blocks * kStateBlockBytes;
  }
};

/// Whether TMA can move a pool that is contiguous along `axis`.
inline bool suits_state_buffer(const View& pool, int axis) {
  bool suits = pool.dtype == DType::f32 && pool.strides[axis] == 1 && pool.shape[0] > 0 &&
               pool.shape[0] < Index{1} << 31 && pool.shape[2] % 16 == 0 &&
               reinterpret_cast<std::uintptr_t>(pool.data) % 16 == 0;
  for (const int other : {0, 1, 5 - axis}) {
    const Index stride = pool.strides[other];
    suits &= pool.shape[other] == 1 || (stride > 0 && stride % 4 == 0 && stride < Index{1} << 33);
  }
  return suits;
}

/// Its axes are the two of a 16 × 16 block, the blocks of keys, the heads and the slots.
inline CUtensorMap encode_state_map(const View& pool, int axis, int blocks) {
  if (!pool) return {};
  const auto size = [&](int a) { return static_cast<cuuint64_t>(a == 2 ? 16 : pool.shape[a]); };
  const auto step = [&](int a) {
    return static_cast<cuuint64_t>(size(a) > 1 ? 4 * pool.strides[a] : 16);
  };
  return encode_tensor_map(
      CU_TENSOR_MAP_DATA_TYPE_FLOAT32, CU_TENSOR_MAP_SWIZZLE_64B, pool.data,
      {size(axis), size(5 - axis), static_cast<cuuint64_t>(pool.shape[2] / 16), size(1), size(0)},
      {step(5 - axis), 16 * step(2), step(1), step(0)},
      {16, 16, static_cast<cuuint32_t>(blocks), 1, 1});
}

/// None unless the pools suit them.
inline StateBuffers describe_state_buffers(const Problem& p, const Plan& plan) {
  const int blocks = 4 * plan.key_panels;
  for (const int axis : {3, 2}) {
    const auto suits = [&](const View& pool) { return !pool || suits_state_buffer(pool, axis); };
    if (plan.maps || !(p.initial || p.final) || !suits(p.initial) || !suits(p.final)) continue;
    return {encode_state_map(p.initial, axis, blocks), encode_state_map(p.final, axis, blocks),
            StateBuffers::Use::ends, axis == 2, blocks};
  }
  return {};
}

/// None unless the snapshots of all sequences make up one pool that suits them.
inline StateBuffers describe_snapshot_buffers(const Problem& p, const Plan& plan) {
  const View& all = p.snapshots;
  const Index step = p.snapshot_slots ? 0 : all.shape[1];
  if (all.shape[0] > 1 && all.strides[0] != step * all.strides[1]) return {};
  View pool{all.data, all.dtype, all.shape.without(0), all.strides.without(0), all.device};
  pool.shape[0] += step * (all.shape[0] - 1);
  const int blocks = 4 * plan.key_panels;
  for (const int axis : {3, 2}) {
    if (!suits_state_buffer(pool, axis)) continue;
    return {{},
            encode_state_map(pool, axis, blocks),
            StateBuffers::Use::snapshots,
            axis == 2,
            blocks,
            static_cast<int>(step)};
  }
  return {};
}

/// Where sixteen columns of S lie in a pool. Nowhere if the slot is negative.
struct PoolColumns {
  Index slot;
  int head, column;
};

/// One warp's buffer.
class StateBuffer {
 public:
  QDELTA_DEVICE StateBuffer(const StateBuffers& all, std::byte* base, ptx::Mbarrier& loaded)
      : all_(all), base_(base), loaded_(loaded) {}

  [[nodiscard]] QDELTA_DEVICE const StateBuffers& all() const { return all_; }

  /// Starts to load the state that the next `exchange` hands out.
  QDELTA_DEVICE void fetch(const PoolColumns& from) {
    filled_ = in_all_lanes(from.slot >= 0);  // so the assembler knows that the lanes agree
    if (!filled_ || !ptx::elect_one()) return;
    ptx::tma_store_wait();
    at(from, [&](const auto& corner) { ptx::tma_load(base_, all_.source, corner, loaded_); });
    loaded_.arrive_expect_tx(all_.bytes(1));
  }

  /// Starts to store `state`.
  template <class State>
  QDELTA_DEVICE void store(State& state, const PoolColumns& to) const {
    const Places places(all_.keys_are_contiguous, base_);
    wait_for_store();
    state.for_each_block([&](int b, Block& block) { places.store(b, places.ordered(block)); });
    send(to);
  }

  /// The same, and replaces it by the one that was fetched. Returns whether one was.
  template <class State>
  QDELTA_DEVICE bool exchange(State& state, const PoolColumns& to) {
    if (!filled_) return store(state, to), false;
    const Places places(all_.keys_are_contiguous, base_);
    loaded_.wait(phase_);
    phase_ ^= 1;
    filled_ = false;
    state.for_each_block([&](int b, Block& block) {
      const Block leaving = places.ordered(block);
      block = places.ordered(Block::of([&](int e) { return places.at(b, e); }));
      places.store(b, leaving);
    });
    send(to);
    return true;
  }

  QDELTA_DEVICE static void wait_for_store() {
    ptx::tma_store_wait();
    __syncwarp();
  }

 private:
  QDELTA_DEVICE void send(const PoolColumns& to) const {
    ptx::fence_async_proxy();
    __syncwarp();
    if (to.slot >= 0 && ptx::elect_one()) {
      at(to, [&](const auto& corner) { ptx::tma_store(base_, all_.target, corner); });
    }
  }

  template <class Move>
  QDELTA_DEVICE void at(const PoolColumns& where, Move move) const {
    const bool keys = all_.keys_are_contiguous;
    const int corner[] = {keys ? 0 : where.column, keys ? where.column : 0, 0, where.head,
                          static_cast<int>(where.slot)};
    move(corner);
  }

  /// Where a lane's elements of each block lie, under TMA's 64-byte swizzle. Half of the lanes take
  /// theirs in swapped pairs, which avoids bank conflicts.
  class Places {
   public:
    QDELTA_DEVICE Places(bool keys_are_contiguous, std::byte* base)
        : swapped_((lane_id() & (keys_are_contiguous ? 8 : 1)) != 0) {
      const auto offset = [&](int column, int key) {
        const int outer = keys_are_contiguous ? column : key;
        return 16 * outer + ((keys_are_contiguous ? key : column) ^ (outer & 6) * 2);
      };
      const int first = offset(Block::row(0), Block::column(0) + int{swapped_});
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        first_[e] =
            reinterpret_cast<float*>(base) + (first ^ offset((e & 2) * 4, (e & 1) + (e & 4) * 2));
      }
    }

    /// From the order of a block to that of the places, or back.
    [[nodiscard]] QDELTA_DEVICE Block ordered(const Block& block) const {
      return Block::of([&](int e) { return swapped_ ? block[e ^ 1] : block[e]; });
    }
    [[nodiscard]] QDELTA_DEVICE float& at(int b, int e) const { return first_[e][16 * 16 * b]; }
    QDELTA_DEVICE void store(int b, const Block& block) const {
#pragma unroll
      for (int e = 0; e < 8; ++e) at(b, e) = block[e];
    }

   private:
    bool swapped_;
    float* first_[8];
  };

  const StateBuffers& all_;
  std::byte* base_;
  ptx::Mbarrier& loaded_;
  int phase_ = 0;
  bool filled_ = false;
};

}  // namespace qdelta::detail::gpu
