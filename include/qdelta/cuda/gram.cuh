// The inner products within a chunk: x_iᵀ D_ij k_j and q_iᵀ D_ij k_j, for j ≤ i.
#pragma once

#include "qdelta/cuda/plan.cuh"

namespace qdelta::detail::gpu {

/// A chunk's raw vectors. Unless the caller gave an x, `x` is the tile of k.
template <class T>
struct Vectors {
  Tile<T> x, q, k;
};

/// One warp's 16 tokens against themselves and all before them. Block d is d left of the diagonal.
struct Gram {
  Block xk[4];
  Block qk[4];
  Block kk, qq;  ///< their diagonals are the squared norms

  template <class T>
  QDELTA_DEVICE void add_norms(const Fragment<T>& q, const Fragment<T>& k) {
    multiply_add(kk, k, k);
    multiply_add(qq, q, q);
  }
};

/// Without D, which is one number for each pair and is applied afterwards.
template <class T>
QDELTA_DEVICE Gram plain_gram(const Problem& p, const Vectors<T>& in, int panels, int band) {
  Gram gram{};
  for (int panel = 0; panel < panels; ++panel) {
#pragma unroll
    for (int step = 0; step < kPanel; step += 16) {
      const auto part = [&](Tile<T> tile, int of_band) {
        return Tile<T>{tile.base + panel * kPanelBytes}.load(16 * of_band, step);
      };
      const Fragment<T> q = part(in.q, band);
      const Fragment<T> x = part(in.x, band);
#pragma unroll
      for (int d = 0; d < 4; ++d) {
        if (d > band) break;
        const Fragment<T> k = part(in.k, band - d);
        if (d == 0 && p.l2norm) gram.add_norms(q, k);
        multiply_add(gram.xk[d], x, k);
        multiply_add(gram.qk[d], q, k);
      }
    }
  }
  return gram;
}

/// Products of α over a run of tokens, for 16 tokens by 16 keys. Runs start as single tokens and
/// double. Nothing is divided and no factor exceeds the decay itself, so any g is safe.
struct Run {
  Block head;   ///< from the run's first token up to and including this one
  Block tail;   ///< over the tokens after this one
  Block whole;  ///< over the run

  QDELTA_DEVICE explicit Run(const Block& alpha)
      : head(alpha), tail(Block::of([](int) { return 1.0F; })), whole(alpha) {}

  /// With runs of `size`, D_ij = head_i · tail_j for j in an even run and i in the next.
  [[nodiscard]] QDELTA_DEVICE Block factors(int size) const {
    return Block::of([&](int e) { return (Block::row(e) & size) != 0 ? head[e] : tail[e]; });
  }

  QDELTA_DEVICE void join(int size) {
    const Block other = Block::of([&](int e) {
      return size == 8 ? whole[e ^ 2] : __shfl_xor_sync(kAllLanes, whole[e], 4 * size);
    });
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const bool later = (Block::row(e) & size) != 0;
      head[e] *= later ? other[e] : 1.0F;
      tail[e] *= later ? 1.0F : other[e];
    }
    whole = whole * other;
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

/// What the four warps tell each other about 16 keys.
template <class T>
struct Exchange {
  alignas(16) Fragment<T> tail_keys[4][kWarp];
  alignas(16) float whole[4][16];
};

/// The Gram matrices with per-key decay. It also leaves Γ x, Γ q and K̂ in the tiles of `out`.
template <class T>
struct DecayedGram {
  const Problem& p;
  Sequence chunk;
  int head;
  int band;
  Vectors<T> in, out;
  Exchange<T>* exchanges;  ///< two, used in turn
  float* gamma;
  Gram gram{};

  QDELTA_DEVICE Gram run(int panels) {
    Bits gates[8];
    fetch_gates(gates, 0);
    for (int key = 0; key < panels * kPanel; key += 16) {
      const Block alpha = Block::of([&](int e) {
        if (!exists(e, key)) return 1.0F;
        return __expf(log_decay_of(p.log_decay, gates[e], head, key + Block::column(e)));
      });
      fetch_gates(gates, key + 16);
      add_keys(key, Run(alpha), exchanges[key / 16 % 2]);
    }
    return gram;
  }

 private:
  [[nodiscard]] QDELTA_DEVICE bool exists(int e, int key) const {
    return 16 * band + Block::row(e) < static_cast<int>(chunk.length()) &&
           key + (e & 4) * 2 < static_cast<int>(p.shape.key_dim);
  }

  QDELTA_DEVICE void fetch_gates(Bits (&gates)[8], int key) const {
    const View& g = p.log_decay.values;
    const Index first =
        g.offset(chunk.row, chunk.begin + 16 * band + Block::row(0), head, key + Block::column(0));
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const Index step = g.offset(0, (e & 2) * 4, 0, (e & 1) + (e & 4) * 2);
      gates[e] = exists(e, key) ? fetch(g, first + step) : 0;
    }
  }

  QDELTA_DEVICE void add_keys(int key, Run run, Exchange<T>& exchange) {
    const Fragment<T> raw_q = in.q.load(16 * band, key);
    const Fragment<T> raw_k = in.k.load(16 * band, key);
    const Block x = in.x.load(16 * band, key).widened();
    const Block q = raw_q.widened();
    const Block k = raw_k.widened();
    if (p.l2norm) gram.add_norms(raw_q, raw_k);
    add_level(gram.qk[0], raw_q, raw_k, 0);
#pragma unroll
    for (int size = 1; size < 16; size *= 2) {
      const Block factors = run.factors(size);
      const Fragment<T> keys(k * factors);
      add_level(gram.xk[0], Fragment<T>(x * factors), keys, size);
      add_level(gram.qk[0], Fragment<T>(q * factors), keys, size);
      run.join(size);
    }
    exchange.tail_keys[band][lane_id()] = Fragment<T>(k * run.tail);
    if (Block::row(0) == 0) {
      for (const int e : {0, 1, 4, 5}) exchange.whole[band][Block::column(e)] = run.whole[e];
    }
    __syncthreads();
#pragma unroll
    for (int d = 1; d < 4; ++d) {
      if (d > band) {
        run.tail = run.tail * Block::by_column(exchange.whole[d]);
        continue;
      }
      const Fragment<T> keys = exchange.tail_keys[band - d][lane_id()];
      multiply_add(gram.xk[d], Fragment<T>(x * run.head), keys);
      multiply_add(gram.qk[d], Fragment<T>(q * run.head), keys);
      run.head = run.head * Block::by_column(exchange.whole[band - d]);
    }
    out.x.store(16 * band, key, Fragment<T>(x * run.head));
    out.q.store(16 * band, key, Fragment<T>(q * run.head));
    out.k.store(16 * band, key, Fragment<T>(k * run.tail));
    if (band == 3 && Block::row(2) == 15) {
      for (const int e : {2, 3, 6, 7}) gamma[key + Block::column(e)] = run.head[e];
    }
  }
};

}  // namespace qdelta::detail::gpu
