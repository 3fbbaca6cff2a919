// Per-key decay lies inside the inner products, so a kernel of its own forms the Gram matrices.
// Each of a block's four warps has a subchunk of 16 tokens.
#pragma once

#include "qdelta/cuda/chunk/plan.cuh"
#include "qdelta/cuda/common/gates.cuh"
#include "qdelta/cuda/common/heads.cuh"
#include "qdelta/cuda/tile/tile_loader.cuh"

namespace qdelta::detail::gpu {

/// A subchunk against itself and all before it. Block d is d blocks left of the diagonal.
struct SubchunkGram {
  Block xk[4], qk[4];
  Block kk, qq;  ///< their diagonals are the squared norms

  QDELTA_DEVICE void store(StoredGram& to, int subchunk) const {
#pragma unroll
    for (int d = 0; d < 4; ++d) {
      if (d > subchunk) break;
      to.xk[lower(subchunk, subchunk - d)][lane_id()] = {xk[d]};
      to.qk[lower(subchunk, subchunk - d)][lane_id()] = {qk[d]};
    }
    qq.put_diagonal(to.q_squares + 16 * subchunk);
    kk.put_diagonal(to.k_squares + 16 * subchunk);
  }
};

/// Products of α over a run of tokens, for 16 tokens by 16 keys. Runs start as single tokens and
/// double. Nothing is divided and no factor exceeds the decay itself, so any g is safe.
struct RunDecay {
  Block prefix;  ///< from the run's first token up to and including this one
  Block suffix;  ///< over the tokens after this one
  Block total;   ///< over the run

  QDELTA_DEVICE explicit RunDecay(const Block& alpha)
      : prefix(alpha), suffix(Block::of([](int) { return 1.0F; })), total(alpha) {}

  /// With runs of `size`, D_ij = prefix_i · suffix_j for j in an even run and i in the next.
  [[nodiscard]] QDELTA_DEVICE Block factors(int size) const {
    return Block::of([&](int e) { return (Block::row(e) & size) != 0 ? prefix[e] : suffix[e]; });
  }

  QDELTA_DEVICE void join(int size) {
    const Block other = Block::of([&](int e) {
      return size == 8 ? total[e ^ 2] : __shfl_xor_sync(kAllLanes, total[e], 4 * size);
    });
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const bool later = (Block::row(e) & size) != 0;
      prefix[e] *= later ? other[e] : 1.0F;
      suffix[e] *= later ? 1.0F : other[e];
    }
    total = total * other;
  }
};

/// Adds a bᵀ to the elements of a diagonal block whose row and column first differ in the bit
/// `size`; for 0, to the diagonal itself.
template <class T>
QDELTA_DEVICE void add_level(Block& c, const Fragment<T>& a, const Fragment<T>& b, int size) {
  Block sum = c;
  multiply_add(sum, a, b);
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    const int difference = Block::row(e) ^ Block::column(e);
    const bool level = size == 0 ? difference == 0 : difference / size == 1;
    if (level && e / 2 != 2) c[e] = sum[e];  // elements 4 and 5 are above the diagonal
  }
}

/// What the four warps share about 16 keys, through shared memory.
template <class T>
struct Exchange {
  alignas(16) Fragment<T> decayed_keys[4][kWarp];
  alignas(16) float total[4][16];
};

/// The Gram matrices with per-key decay. It also leaves Γ x, Γ q and K̂ in the tiles of `out`.
/// At the distances that make up most of an output, the decayed q enters with twice the precision.
template <class T>
struct DecayedGram {
  const Problem& p;
  int tokens;
  Index first_gate;  ///< the offset of g for this lane's first element
  int head;
  int subchunk;
  Vectors<T> in, out;
  Exchange<T>* exchanges;  ///< double-buffered
  float* gamma;
  SubchunkGram gram{};

  QDELTA_DEVICE SubchunkGram run(int panels) {
    Bits gates[8];
    fetch_gates(gates, 0);
    for (int key = 0; key < panels * kPanel; key += 16) {
      const Block alpha = Block::of([&](int e) {
        if (!exists(e, key)) return 1.0F;
        return __expf(log_decay_of(p.log_decay, gates[e], head, key + Block::column(e)));
      });
      fetch_gates(gates, key + 16);
      add_keys(key, RunDecay(alpha), exchanges[key / 16 % 2]);
    }
    return gram;
  }

 private:
  [[nodiscard]] QDELTA_DEVICE bool exists(int e, int key) const {
    return 16 * subchunk + Block::row(e) < tokens &&
           key + (e & 4) * 2 < static_cast<int>(p.shape.key_dim);
  }

  QDELTA_DEVICE void fetch_gates(Bits (&gates)[8], int key) const {
    const View& g = p.log_decay.values;
    const Index first = first_gate + key * g.strides[3];
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const Index step = g.offset(0, (e & 2) * 4, 0, (e & 1) + (e & 4) * 2);
      gates[e] = exists(e, key) ? fetch(g, first + step) : 0;
    }
  }

  QDELTA_DEVICE void add_keys(int key, RunDecay run, Exchange<T>& exchange) {
    const Fragment<T> raw_q = in.q.load(16 * subchunk, key);
    const Fragment<T> raw_k = in.k.load(16 * subchunk, key);
    const Block x = in.x.load(16 * subchunk, key).widened();
    const Block q = raw_q.widened();
    const Block k = raw_k.widened();
    multiply_add(gram.qq, raw_q, raw_q);
    multiply_add(gram.kk, raw_k, raw_k);
    add_level(gram.qk[0], raw_q, raw_k, 0);
#pragma unroll
    for (int size = 1; size < 16; size *= 2) {
      const Block factors = run.factors(size);
      const Fragment<T> keys(k * factors);
      add_level(gram.xk[0], Fragment<T>(x * factors), keys, size);
      add_level(gram.qk[0], Fragment<T>(q * factors), keys, size);
      if (size >= 4) add_level(gram.qk[0], Fragment<T>::low_half_of(q * factors), keys, size);
      run.join(size);
    }
    exchange.decayed_keys[subchunk][lane_id()] = Fragment<T>(k * run.suffix);
    if (Block::row(0) == 0) {
      for (const int e : {0, 1, 4, 5}) exchange.total[subchunk][Block::column(e)] = run.total[e];
    }
    __syncthreads();
#pragma unroll
    for (int d = 1; d < 4; ++d) {
      if (d > subchunk) {
        run.suffix = run.suffix * Block::by_column(exchange.total[d]);
        continue;
      }
      const Fragment<T> keys = exchange.decayed_keys[subchunk - d][lane_id()];
      multiply_add(gram.xk[d], Fragment<T>(x * run.prefix), keys);
      multiply_add(gram.qk[d], Fragment<T>(q * run.prefix), keys);
      if (d == 1) multiply_add(gram.qk[d], Fragment<T>::low_half_of(q * run.prefix), keys);
      run.prefix = run.prefix * Block::by_column(exchange.total[subchunk - d]);
    }
    out.x.store(16 * subchunk, key, Fragment<T>(x * run.prefix));
    out.q.store(16 * subchunk, key, Fragment<T>(q * run.prefix));
    out.k.store(16 * subchunk, key, Fragment<T>(k * run.suffix));
    if (subchunk == 3 && Block::row(2) == 15) {
      for (const int e : {2, 3, 6, 7}) gamma[key + Block::column(e)] = run.prefix[e];
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kWarpgroup, 3)
    decay_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan plan) {
  ptx::wait_for_previous_grid();
  const auto [chunk, head] = ChunkJob(p, plan.chunks, p.shape.value_heads, blockIdx.x);
  if (chunk.slot < 0) return;
  const Heads heads(p, head, plan.member);
  const int panels = plan.key_panels;
  const auto tile = [&](int i) { return Tile<T>{shared_memory() + i * panels * kPanelBytes}; };
  const Vectors<T> out{tile(0), tile(1), tile(2)};
  const Vectors<T> in{p.x ? out.x : out.k, out.q, out.k};
  copy_rows_in<kWarpgroup>(in.k, p.k, {chunk, heads.key, 0, panels});
  copy_rows_in<kWarpgroup>(in.q, p.q, {chunk, heads.query, 0, panels});
  if (p.x) copy_rows_in<kWarpgroup>(in.x, p.x, {chunk, heads.x, 0, panels});
  ptx::cp_async_wait_all();
  __syncthreads();

  const int subchunk = warp_uniform(threadIdx.x / kWarp);
  auto* exchanges = reinterpret_cast<Exchange<T>*>(tile(3).base);
  const Index first_gate = p.log_decay.values.offset(
      chunk.row, chunk.begin + 16 * subchunk + Block::row(0), head, Block::column(0));
  DecayedGram<T>{p,         static_cast<int>(chunk.length()), first_gate, head, subchunk, in, out,
                 exchanges, plan.wy(blockIdx.x).gamma}
      .run(panels)
      .store(plan.grams[blockIdx.x], subchunk);
  __syncthreads();
  const TileCoordinates where{chunk, head, 0, panels};
  copy_rows_out<kWarpgroup>(out.x, plan.decayed_x, where);
  copy_rows_out<kWarpgroup>(out.q, plan.decayed_q, where);
  copy_rows_out<kWarpgroup>(out.k, plan.decayed_k, where);
}

template <class T>
void launch_decay(const Queue& queue, const Problem& p, const Plan& plan) {
  const int bytes = 3 * plan.key_panels * kPanelBytes + 2 * static_cast<int>(sizeof(Exchange<T>));
  launch(queue, decay_kernel<T>, {plan.chunks.count * p.shape.value_heads, kWarpgroup, bytes}, p,
         plan);
}

}  // namespace qdelta::detail::gpu
