// Per-key decay lies inside the inner products, so in two passes a kernel of its own forms the Gram
// matrices. Each of a block's four warps has a subchunk of 16 tokens.
#pragma once

#include "qdelta/cuda/chunk/plan.cuh"
#include "qdelta/cuda/chunk/subchunk_decay.cuh"
#include "qdelta/cuda/common/heads.cuh"
#include "qdelta/cuda/tile/tile_loader.cuh"

namespace qdelta::detail::gpu {

/// A subchunk against itself and all before it. Block d is d + 1 blocks left of the diagonal.
struct SubchunkGram {
  OwnGram own;
  Block xk[3], qk[3];

  QDELTA_DEVICE void store(StoredGram& to, int subchunk) const {
    to.xk[lower(subchunk, subchunk)][lane_id()] = {own.xk};
    to.qk[lower(subchunk, subchunk)][lane_id()] = {own.whole_qk()};
#pragma unroll
    for (int d = 0; d < 3; ++d) {
      if (d >= subchunk) break;
      to.xk[lower(subchunk, subchunk - 1 - d)][lane_id()] = {xk[d]};
      to.qk[lower(subchunk, subchunk - 1 - d)][lane_id()] = {qk[d]};
    }
    own.qq.put(to.q_squares + 16 * subchunk);
    own.kk.put(to.k_squares + 16 * subchunk);
  }
};

/// What the four warps share about 16 keys, through shared memory.
template <class T>
struct Exchange {
  alignas(16) Fragment<T> decayed_keys[4][kWarp];
  alignas(16) float total[4][16];
};

/// The Gram matrices with per-key decay. It also leaves Γ x, Γ q and K̂ in the tiles of `out`.
template <class T>
struct DecayedGram {
  KeyGates gates;
  bool in_words;
  int subchunk;
  Vectors<T> in, out;
  Exchange<T>* exchanges;  ///< double-buffered
  float* gamma;
  SubchunkGram gram{};

  /// The vectors are in `in` once they are `loaded`.
  QDELTA_DEVICE SubchunkGram run(int panels, ptx::Mbarrier& loaded) {
    const auto fetch = [&](int key) {
      return in_words ? gates.fetch_words(subchunk, key) : gates.fetch_singly(subchunk, key);
    };
    KeyGates::Fetched fetched = fetch(0);
    loaded.wait(0);
    for (int key = 0; key < panels * kPanel; key += 16) {
      const LogDecays g = gates.convert(fetched, subchunk, key);
      fetched = fetch(key + 16);
      add_keys(key, g, exchanges[key / 16 % 2]);
    }
    return gram;
  }

 private:
  QDELTA_DEVICE void add_keys(int key, const LogDecays& g, Exchange<T>& exchange) {
    const int row = 16 * subchunk;
    const AnchoredDecay anchored(g);
    Subchunk<T> own = in_all_lanes(anchored.is_mild<T>())
                          ? Subchunk<T>(in, row, key, anchored, gram.own)
                          : Subchunk<T>(in, row, key, g, gram.own);
    own.k = own.k * own.after;
    own.decay_readers(own.before);
    exchange.decayed_keys[subchunk][lane_id()] = Fragment<T>(own.k);
    put_keys(own.total, exchange.total[subchunk]);
    __syncthreads();
#pragma unroll
    for (int d = 0; d < 3; ++d) {
      if (d >= subchunk) {
        own.k = own.k * Block::by_column(exchange.total[d + 1]);
        continue;
      }
      const int earlier = subchunk - 1 - d;
      own.multiply(exchange.decayed_keys[earlier][lane_id()], d == 0, gram.xk[d], gram.qk[d]);
      own.decay_readers(Block::by_column(exchange.total[earlier]));
    }
    own.store_readers(out, row, key);
    out.k.store(row, key, Fragment<T>(own.k));
    if (threadIdx.x < 16) {
      const auto total = [&](int b) { return exchange.total[b][threadIdx.x]; };
      gamma[key + threadIdx.x] = total(0) * total(1) * (total(2) * total(3));
    }
  }
};

struct DecayTensors {
  TmaVectors raw;
  TmaTensor<void> x, q, k;  ///< decayed
};

/// What follows the tiles in shared memory.
template <class T>
struct DecayStorage {
  Exchange<T> exchanges[2];
  ptx::Mbarrier loaded;
};

template <class T>
__global__ void __launch_bounds__(kWarpgroup, 3)
    decay_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan plan,
                 const __grid_constant__ DecayTensors tensors) {
  using Loader = TileLoader<kWarpgroup>;
  const int panels = plan.key_panels;
  const auto tile = [&](int i) { return Tile<T>{shared_memory() + i * panels * kPanelBytes}; };
  auto& shared = *reinterpret_cast<DecayStorage<T>*>(tile(3).base);
  if (threadIdx.x == 0) shared.loaded.init(Loader::kThreads);
  ptx::fence_async_proxy();
  __syncthreads();
  ptx::wait_for_previous_grid();
  const auto [chunk, head] = ChunkJob(p, plan.chunks, p.shape.value_heads, blockIdx.x);
  if (chunk.slot < 0) return;
  const Vectors<T> out{tile(0), tile(1), tile(2)};
  const Vectors<T> in{p.x ? out.x : out.k, out.q, out.k};
  const int subchunk = warp_uniform(threadIdx.x / kWarp);
  if (runs_tile_loader<kWarpgroup>()) {
    const Heads heads(p, head, plan.member);
    Loader loader(shared.loaded);
    loader.load(in.k, tensors.raw.k, {chunk, heads.key, 0, panels});
    loader.load(in.q, tensors.raw.q, {chunk, heads.query, 0, panels});
    if (p.x) loader.load(in.x, tensors.raw.x, {chunk, heads.x, 0, panels});
    loader.commit();
  }
  const bool in_words = has_aligned_words(p.log_decay.values);
  if (in_words && subchunk == 1) prefetch_key_gates(p, chunk, head);
  DecayedGram<T> gram{{p, chunk, head},         in_words, subchunk, in, out, shared.exchanges,
                      plan.wy(blockIdx.x).gamma};
  gram.run(panels, shared.loaded).store(plan.grams[blockIdx.x], subchunk);
  __syncthreads();
  if (!runs_tile_loader<kWarpgroup>()) return;
  const TileCoordinates where{chunk, head, 0, panels};
  Loader::store(out.x, tensors.x, where);
  Loader::store(out.q, tensors.q, where);
  Loader::store(out.k, tensors.k, where);
  Loader::wait_for_stores();
}

template <class T>
void launch_decay(const Queue& queue, const Problem& p, const Plan& plan) {
  const auto mapped = [&](const auto& tensor) { return with_tensor_map(queue, p, tensor); };
  const DecayTensors tensors{{mapped(p.x), mapped(p.q), mapped(p.k)},
                             mapped(plan.decayed_x),
                             mapped(plan.decayed_q),
                             mapped(plan.decayed_k)};
  const int bytes = 3 * plan.key_panels * kPanelBytes + static_cast<int>(sizeof(DecayStorage<T>));
  launch(queue, decay_kernel<T>, {plan.chunks.count * p.shape.value_heads, kWarpgroup, bytes}, p,
         plan, tensors);
}

}  // namespace qdelta::detail::gpu
