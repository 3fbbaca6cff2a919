// Per-key decay lies inside the inner products, so in two passes it has a first pass of its own.
// Each of a block's four warps has a subchunk of 16 tokens.
#pragma once

#include "qdelta/cuda/chunk/subchunk_decay.cuh"
#include "qdelta/cuda/chunk/warpgroup_builder.cuh"
#include "qdelta/cuda/common/heads.cuh"
#include "qdelta/cuda/common/repack.cuh"
#include "qdelta/cuda/tile/tile_loader.cuh"

namespace qdelta::detail::gpu {

/// A subchunk against itself and all before it. Block d is d + 1 blocks left of the diagonal.
struct SubchunkGram {
  OwnGram own;
  Block xk[3], qk[3];

  template <class Builder>
  QDELTA_DEVICE void add_to(const Builder& builder, int subchunk) const {
    builder.add_block(subchunk, own.xk, own.whole_qk());
    __syncthreads();
#pragma unroll
    for (int d = 0; d < 3; ++d) {
      if (d < subchunk) builder.add_block(subchunk - 1 - d, xk[d], qk[d]);
    }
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
  Tile<T> g;  ///< null unless g is loaded with the vectors
  int subchunk;
  Vectors<T> in, out;
  Exchange<T>* exchanges;  ///< double-buffered
  float* gamma;
  SubchunkGram gram{};

  /// The vectors are in `in` once they are `loaded`.
  QDELTA_DEVICE SubchunkGram run(int panels, ptx::Mbarrier& loaded) {
    loaded.wait(0);
    for (int key = 0; key < panels * kPanel; key += 16) {
      const KeyGates::Fetched fetched = g.base != nullptr ? gates.fetch_from(g, subchunk, key)
                                                          : gates.fetch_singly(subchunk, key);
      add_keys(key, gates.convert(fetched, subchunk, key), exchanges[key / 16 % 2]);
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
  TmaTensor<const void> g;  ///< absent unless the tile loader can move it
  /// In shared memory, the tiles of k, q and x come first. Unless x is given, g starts in its
  /// place, and is read before the decayed x replaces it.
  int g_offset, g_panels, storage_offset;
};

/// What follows the tiles in shared memory.
template <class T>
struct DecayStorage {
  Exchange<T> exchanges[2];
  GramWeights<kChunk> weights;
  ptx::Mbarrier loaded;
};

template <class T>
__global__ void __launch_bounds__(kWarpgroup, 3)
    decay_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan plan,
                 const __grid_constant__ DecayTensors tensors) {
  using Loader = TileLoader<kWarpgroup>;
  const int panels = plan.key_panels;
  const auto tile = [&](int i) { return Tile<T>{shared_memory() + i * panels * kPanelBytes}; };
  auto& shared = *reinterpret_cast<DecayStorage<T>*>(shared_memory() + tensors.storage_offset);
  if (threadIdx.x == 0) shared.loaded.init(Loader::kThreads);
  ptx::fence_async_proxy();
  __syncthreads();
  ptx::wait_for_previous_grid();
  const auto [chunk, head] = ChunkJob(p, plan.chunks, p.shape.value_heads, blockIdx.x);
  if (chunk.slot < 0) return;
  const Vectors<T> out{tile(2), tile(1), tile(0)};
  const Tile<T> g{tensors.g.view ? shared_memory() + tensors.g_offset : nullptr};
  const Vectors<T> in{p.x ? out.x : out.k, out.q, out.k};
  const int warp = warp_uniform(threadIdx.x / kWarp), subchunk = own_block_row();
  if (runs_tile_loader<kWarpgroup>()) {
    const Heads heads(p, head, plan.member);
    Loader loader(shared.loaded);
    loader.load(in.k, tensors.raw.k, {chunk, heads.key, 0, panels});
    loader.load(in.q, tensors.raw.q, {chunk, heads.query, 0, panels});
    if (p.x) loader.load(in.x, tensors.raw.x, {chunk, heads.x, 0, panels});
    if (tensors.g.view) loader.load(g, tensors.g, {chunk, head, 0, tensors.g_panels});
    loader.commit();
  }
  const auto length = static_cast<int>(chunk.length());
  if (warp == 2)
    shared.weights.template set_gates<true>(p, FetchedGates<kChunk>(p, chunk, head), length, head);
  DecayedGram<T> decayed{{p, chunk, head},         g, subchunk, in, out, shared.exchanges,
                         plan.wy(blockIdx.x).gamma};
  const SubchunkGram gram = decayed.run(panels, shared.loaded);
  gram.own.qq.put(shared.weights.q_norm + 16 * subchunk);
  gram.own.kk.put(shared.weights.k_norm + 16 * subchunk);
  __syncthreads();
  if (runs_tile_loader<kWarpgroup>()) {
    const TileCoordinates where{chunk, head, 0, panels};
    Loader::store(out.x, tensors.x, where);
    Loader::store(out.q, tensors.q, where);
    Loader::store(out.k, tensors.k, where);
    Loader::wait_for_stores();
  }
  if (warp == 2) shared.weights.template finish<true>(p, plan.wy(blockIdx.x));
  __syncthreads();
  const WarpgroupBuilder<T> builder(p, shared.weights, subchunk);
  gram.add_to(builder, subchunk);
  builder.finish(plan, blockIdx.x, length);
}

template <class T>
void launch_decay(const Queue& queue, const Problem& p, const Plan& plan) {
  const auto mapped = [&](const auto& tensor) { return with_tensor_map(queue, p, tensor); };
  DecayTensors tensors{{mapped(p.x), mapped(p.q), mapped(p.k)},
                       mapped(plan.decayed_x),
                       mapped(plan.decayed_q),
                       mapped(plan.decayed_k)};
  constexpr int kStorage = sizeof(DecayStorage<T>);
  const View& g = p.log_decay.values;
  const int tile_bytes = plan.key_panels * kPanelBytes;
  tensors.g_offset = (p.x ? 3 : 2) * tile_bytes;
  tensors.g_panels = plan.key_panels * static_cast<int>(size_of(g.dtype)) / 2;
  tensors.storage_offset = tensors.g_offset + tensors.g_panels * kPanelBytes;
  if (needs_repack(p, as_16_bit_columns(g)) ||
      tensors.storage_offset + kStorage > queue.gpu.shared_bytes) {
    tensors.storage_offset = 3 * tile_bytes;
  } else {
    tensors.g = mapped(as_16_bit_columns(g));
  }
  const int bytes = tensors.storage_offset + kStorage;
  launch(queue, decay_kernel<T>, {plan.chunks.count * p.shape.value_heads, kWarpgroup, bytes}, p,
         plan, tensors);
}

}  // namespace qdelta::detail::gpu
