// One warp turns a chunk's vectors and gates into its WY factors.
#pragma once

#include "qdelta/cuda/chunk/gram.cuh"
#include "qdelta/cuda/chunk/triangular_inverse.cuh"

namespace qdelta::detail::gpu {

/// With `kPerKey`, the decay is already in the Gram matrices and the vectors.
template <class T, class Wy, bool kPerKey>
class WyBuilder {
 public:
  static constexpr int kTokens = Wy::kTokens;
  static constexpr int kSide = Wy::kSide;

  /// T and P go to `triangles`.
  QDELTA_DEVICE WyBuilder(const Problem& p, GramWeights<kTokens>& weights, void* triangles)
      : p_(p), weights_(weights), triangles_{static_cast<std::byte*>(triangles)} {
    weights.clear_norms();
  }

  /// For per-key decay, which lies inside the inner products.
  QDELTA_DEVICE Gram<kSide>& gram() { return gram_; }

  /// Adds to the Gram matrices without the decay D, which is one number for each pair of tokens
  /// here, and is applied afterwards.
  template <int kKeys>
  QDELTA_DEVICE void add_keys(const Vectors<T>& in, bool last) {
    if (p_.l2norm) add_squares<kKeys>(in.q, weights_.q_norm);
    if (p_.l2norm && p_.x) add_squares<kKeys>(in.k, weights_.k_norm);
    if (kTokens == kFusedChunk && p_.x_kind == XKind::none && !p_.l2norm) {
      gram_.template add_query_products<kKeys>(in);
      return;
    }
    gram_.template add_products<kKeys>(in);
    if (!last || !p_.l2norm || p_.x) return;
#pragma unroll
    for (int b = 0; b < kSide; ++b) gram_.xk[lower(b, b)].put_diagonal(weights_.k_norm + 16 * b);
  }

  /// Once the weights have their gates. `diagonal` and `t_low` may take their place.
  QDELTA_DEVICE void finish(int length, Diagonal<kSide>& diagonal, Wy& wy,
                            typename Wy::LowHalfOfT& t_low) {
    __syncwarp();
    weights_.template finish<kPerKey>(p_, wy);
    __syncwarp();
    for_each_lower<kSide>([&](int i, int j) { apply_weights(i, j); });
    __syncwarp();
    if (p_.x_kind == XKind::none) {  // A = 0
      set_identity<kSide>(gram_.xk);
    } else {
      substitute<kSide>(gram_.xk, diagonal);
    }
    const bool has_t_low = store_t(length);
    if (has_t_low) store_t_low(t_low);
    if (lane_id() == 0) wy.has_t_low = has_t_low;
    __syncwarp();
  }

 private:
  QDELTA_DEVICE void store(Triangle which, int i, int j, const Fragment<T>& block) const {
    triangles_.store(triangle_row(which, i), triangle_column(which, i, j), block);
  }

  /// One block of P = scale · β_j q_iᵀ D_ij k_j, and of −A in place of X Kᵀ. The
  /// substitution reads nothing on or above the diagonal, so only P needs a mask.
  QDELTA_DEVICE void apply_weights(int i, int j) {
    const GramWeights<kTokens>& s = weights_;
    const auto rows = [&](const float* numbers) { return Block::by_row(numbers + 16 * i); };
    Block weight = Block::by_column(s.to_write + 16 * j);
    if (!kPerKey) weight = weight * s.decays(16 * i, 16 * j);
    Block& xk = gram_.xk[lower(i, j)];
    const Block& qk = gram_.qk[lower(i, j)];
    xk = weight *
         Block::of([&](int e) { return rows(s.from_x)[e] * xk[e] + rows(s.from_q)[e] * qk[e]; });
    const Block p = weight * rows(s.to_out) * qk;
    store(Triangle::p, i, j, Fragment<T>(Block::of([&](int e) {
            return j < i || Block::column(e) <= Block::row(e) ? p[e] : 0.0F;
          })));
  }

  /// Returns whether T is so large that the error of rounding it would be amplified, as it is with
  /// repeated keys.
  QDELTA_DEVICE bool store_t(int length) {
    float squares[2] = {};
    for_each_lower<kSide>([&](int i, int j) {
      const Block& t = gram_.xk[lower(i, j)];
      triangles_.store_transposed(triangle_row(Triangle::t, i), triangle_column(Triangle::t, i, j),
                                  Fragment<T>(t));
#pragma unroll
      for (int e = 0; e < 8; ++e) squares[e % 2] += t[e] * t[e];
    });
#pragma unroll
    for (int i = 0; i < kSide; i += 2) {
      store(Triangle::t, i, i + 1, Fragment<T>{});
      store(Triangle::p, i, i + 1, Fragment<T>{});
    }
    // Integers are summed over a warp in one instruction.
    constexpr float kUnit = 0x1p16F;
    const auto own = static_cast<unsigned>(kUnit * fminf(squares[0] + squares[1], 2 * kTokens));
    return __reduce_add_sync(kAllLanes, own) >
           static_cast<unsigned>(kUnit * (kTokens + kIllConditioned * static_cast<float>(length)));
  }

  QDELTA_DEVICE void store_t_low(typename Wy::LowHalfOfT& t_low) const {
#pragma unroll
    for (int b = 0; b < lower(kSide, 0); ++b) {
      t_low.blocks[b][lane_id()] =
          bits_as<uint4>(Fragment<T>::low_half_of(gram_.xk[b]).transposed());
    }
  }

  const Problem& p_;
  GramWeights<kTokens>& weights_;
  Tile<T> triangles_;
  Gram<kSide> gram_{};
};

}  // namespace qdelta::detail::gpu
