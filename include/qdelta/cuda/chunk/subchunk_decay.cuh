// Per-key decay within a subchunk of 16 tokens, for 16 keys at a time.
#pragma once

#include "qdelta/cuda/chunk/gram.cuh"
#include "qdelta/cuda/chunk/key_gates.cuh"

namespace qdelta::detail::gpu {

/// Where no key decays by more than 2 to this power over eight tokens, the vectors stay well within
/// the type's range when they are divided by their decay.
template <class T>
inline constexpr float kMildDecay = ptx::kIsHalf<T> ? 5 : 96;

/// A subchunk's decay, anchored after its eighth token.
struct AnchoredDecay {
  /// `own` is log₂ (Γ_i / Γ_anchor), and `half` log₂ of the decay before and after the anchor.
  LogDecays::Sums sums;

  QDELTA_DEVICE explicit AnchoredDecay(const LogDecays& g)
      : sums(g.sums([](int i, int j) { return float(j <= i) - float(j < 8); })) {}

  /// For this lane's keys.
  template <class T>
  [[nodiscard]] QDELTA_DEVICE bool is_mild() const {
    bool mild = true;
#pragma unroll
    for (const float sum : sums.own.values) mild &= fabsf(sum) <= kMildDecay<T>;
    return mild;
  }
};

/// Products of α over a run of tokens. Runs start as single tokens and double. Nothing is divided
/// and no factor exceeds the decay itself, so any g is safe.
struct RunDecay {
  Block prefix;  ///< from the run's first token up to and including this one
  Block suffix;  ///< over the tokens after this one
  Block total;   ///< over the run

  QDELTA_DEVICE explicit RunDecay(const Block& alpha)
      : prefix(alpha), suffix(Block::filled(1)), total(alpha) {}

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

/// A subchunk's products with itself. Elements above the diagonal are left undefined.
struct OwnGram {
  Block xk, qk;
  RowProducts diagonal;  ///< of `qk`, without rounding
  RowProducts qq, kk;

  [[nodiscard]] QDELTA_DEVICE Block whole_qk() const {
    const Block exact = diagonal.totals();
    return Block::of([&](int e) { return Block::row(e) == Block::column(e) ? exact[e] : qk[e]; });
  }
};

/// A subchunk's vectors, decayed to an anchor. At the distances that make up most of an output, the
/// decayed q enters the products with twice the precision.
template <class T>
struct Subchunk {
  Block x, q, k;
  Block before;  ///< the decay from the subchunk's start to the anchor of x and q
  Block after;   ///< from the anchor of k to its end
  Block total;

  /// For a mild decay: D_ij = (Γ_i / Γ_anchor) · (Γ_anchor / Γ_j).
  QDELTA_DEVICE Subchunk(const Vectors<T>& in, int row, int key, const AnchoredDecay& decay,
                         OwnGram& gram) {
    load(in, row, key, gram);
    before = decay.sums.half[0].exp2();
    after = decay.sums.half[1].exp2();
    decay_readers(decay.sums.own.exp2());
    k = k * (decay.sums.own * -1.0F).exp2();
    multiply(Fragment<T>(k), true, gram.xk, gram.qk);
    total = before * after;
  }

  /// For any decay: each pair of tokens is anchored between the two runs in which they first meet.
  QDELTA_DEVICE Subchunk(const Vectors<T>& in, int row, int key, const LogDecays& g,
                         OwnGram& gram) {
    RunDecay run(g.alpha());
    load(in, row, key, gram);
#pragma unroll
    for (int size = 1; size < 16; size *= 2) {
      const Block factors = run.factors(size);
      const Fragment<T> keys(k * factors);
      add_level(gram.xk, Fragment<T>(x * factors), keys, size);
      add_level(gram.qk, Fragment<T>(q * factors), keys, size);
      if (size >= 4) add_level(gram.qk, Fragment<T>::low_half_of(q * factors), keys, size);
      run.join(size);
    }
    x = x * run.prefix;
    q = q * run.prefix;
    k = k * run.suffix;
    before = after = Block::filled(1);
    total = run.total;
  }

  /// Adds its products with `keys`, which are decayed to the anchor of x and q.
  QDELTA_DEVICE void multiply(const Fragment<T>& keys, bool adjacent, Block& xk, Block& qk) const {
    multiply_add(xk, Fragment<T>(x), keys);
    multiply_add(qk, Fragment<T>(q), keys);
    if (adjacent) multiply_add(qk, Fragment<T>::low_half_of(q), keys);
  }

  /// Moves the anchor of x and q back.
  QDELTA_DEVICE void decay_readers(const Block& decay) {
    x = x * decay;
    q = q * decay;
  }

  /// Γ x and Γ q, once their anchor is the chunk's start.
  QDELTA_DEVICE void store_readers(const Vectors<T>& out, int row, int key) const {
    out.x.store(row, key, Fragment<T>(x));
    out.q.store(row, key, Fragment<T>(q));
  }

 private:
  QDELTA_DEVICE void load(const Vectors<T>& in, int row, int key, OwnGram& gram) {
    x = in.x.load(row, key).widened();
    q = in.q.load(row, key).widened();
    k = in.k.load(row, key).widened();
    gram.diagonal.add(q, k);
    gram.qq.add(q, q);
    gram.kk.add(k, k);
    __syncwarp();  // the results may replace these vectors
  }

  /// Adds a bᵀ to the pairs of tokens that first meet when runs of `size` are joined.
  QDELTA_DEVICE static void add_level(Block& c, const Fragment<T>& a, const Fragment<T>& b,
                                      int size) {
    Block sum = c;
    multiply_add(sum, a, b);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      // Written so that the compiler knows the two quarters off the diagonal.
      const bool corner = e / 2 == 1 || e / 2 == 2;
      const int difference = corner ? 8 : Block::row(0) ^ Block::column(e % 2);
      if (difference >= size && difference < 2 * size && e / 2 != 2) c[e] = sum[e];
    }
  }
};

/// Writes a number for each of 16 keys, which every row of the block has.
QDELTA_DEVICE void put_keys(const Block& block, float* numbers) {
  if (Block::row(0) != 0) return;
  for (const int e : {0, 4}) {
    reinterpret_cast<float2&>(numbers[Block::column(e)]) = {block[e], block[e + 1]};
  }
}

}  // namespace qdelta::detail::gpu
