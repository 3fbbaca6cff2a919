// The first pass of a chunked call in f32 or f64, without tensor cores and for any types and
// strides. With tokens as rows, D_ij the decay from token j to token i, and Γ_i that from the
// chunk's start,
//
//     A_ij = β_i x_iᵀ D_ij k_j  (j < i)        P_ij = scale · q_iᵀ D_ij k_j  (j ≤ i)
//     Z = T (V − X̄ S)                          T = (I + A)⁻¹ Diag(β),  X̄_i = Γ_i x_i
//     O = Q̄ S + P Z                            Q̄_i = scale · Γ_i q_i
//     S ← Γ_C S + K̂ᵀ Z                         K̂_j = D_Cj k_j
//
// Decays are only ever multiplied, so any g is safe.
#pragma once

#include "qdelta/cuda/common/chunk_indices.cuh"
#include "qdelta/cuda/common/heads.cuh"
#include "qdelta/cuda/common/strided.cuh"

namespace qdelta::detail::gpu {

/// One chunk and head's factors, in device memory or in a stage. Rows of K are padded with zeros.
template <class Real>
struct FmaFactors {
  static constexpr int kSquare = kFmaChunk * kFmaChunk;
  Real* base;
  int keys;  ///< padded

  QDELTA_INLINE static int padded_keys(const Shape& s) {
    return static_cast<int>(round_up(s.key_dim, 8));
  }
  QDELTA_INLINE static int size(int keys) { return 2 * kSquare + (3 * kFmaChunk + 2) * keys; }

  /// Column j of T, and of P.
  [[nodiscard]] QDELTA_DEVICE Real* t(int j) const { return base + j * kFmaChunk; }
  [[nodiscard]] QDELTA_DEVICE Real* p(int j) const { return t(j) + kSquare; }
  /// Rows of X̄, Q̄ and K̂. Those of Q̄ follow those of X̄.
  [[nodiscard]] QDELTA_DEVICE Real* x(int i) const { return base + 2 * kSquare + i * keys; }
  [[nodiscard]] QDELTA_DEVICE Real* q(int i) const { return x(kFmaChunk + i); }
  [[nodiscard]] QDELTA_DEVICE Real* k(int i) const { return x(2 * kFmaChunk + i); }
  /// Γ_C = keep + change. Near 1 that is 1 + expm1(Σg): Γ_C itself would round the same way in
  /// every chunk.
  [[nodiscard]] QDELTA_DEVICE Real* keep() const { return x(3 * kFmaChunk); }
  [[nodiscard]] QDELTA_DEVICE Real* change() const { return x(3 * kFmaChunk + 1); }
};

template <class Real>
struct FmaPlan {
  Routing routing;
  ChunkIndices chunks, sequences;
  int keys;       ///< padded
  int member;     ///< of the group of query heads that read a state (GQA)
  Real* factors;  ///< [chunks, Hv]

  [[nodiscard]] QDELTA_DEVICE FmaFactors<Real> of(Index chunk_head) const {
    return {factors + chunk_head * FmaFactors<Real>::size(keys), keys};
  }
};

/// A block takes one chunk and head, with sixteen threads to a token.
template <class Real>
class FmaFactorBuilder {
 public:
  static constexpr int kThreads = kFmaChunk * kFmaChunk;
  static int shared_bytes(int keys) {
    return (4 * kFmaChunk * keys + kThreads + kFmaChunk) * static_cast<int>(sizeof(Real));
  }

  QDELTA_DEVICE FmaFactorBuilder(const Problem& p, const ChunkJob& job, int member,
                                 FmaFactors<Real> to)
      : p_(p),
        chunk_(job.chunk),
        heads_(p, job.head, member),
        to_(to),
        token_(static_cast<int>(threadIdx.x / kFmaChunk)),
        lane_(static_cast<int>(threadIdx.x % kFmaChunk)) {}

  QDELTA_DEVICE void run() const {
    load_token();
    __syncthreads();
    for (auto key = static_cast<int>(threadIdx.x); key < to_.keys; key += kThreads)
      store_decayed(key);
    __syncthreads();
    multiply_grams();
    __syncthreads();
    if (token_ == 0) invert();
  }

 private:
  static constexpr int kRun = 8;  ///< keys that a thread loads together

  // Shared memory. `decay` holds g at first, and then α.
  [[nodiscard]] QDELTA_DEVICE Real* q(int i) const {
    return reinterpret_cast<Real*>(shared_memory()) + i * to_.keys;
  }
  [[nodiscard]] QDELTA_DEVICE Real* k(int i) const { return q(kFmaChunk + i); }
  [[nodiscard]] QDELTA_DEVICE Real* x(int i) const { return q(2 * kFmaChunk + i); }
  [[nodiscard]] QDELTA_DEVICE Real* decay(int i) const { return q(3 * kFmaChunk + i); }
  [[nodiscard]] QDELTA_DEVICE Real* a(int i) const { return q(4 * kFmaChunk) + i * kFmaChunk; }
  [[nodiscard]] QDELTA_DEVICE Real& beta(int i) const { return a(kFmaChunk)[i]; }

  /// Tokens past the end have zeros for everything, so they neither decay nor write.
  [[nodiscard]] QDELTA_DEVICE bool exists() const { return token_ < chunk_.length(); }

  [[nodiscard]] __device__ __noinline__ Real gate(const Gate& which, Real if_absent,
                                                  int key = 0) const {
    if (!exists() || key >= p_.shape.key_dim) return 0;
    return which ? which.at<Real>(chunk_.row, chunk_.begin + token_, heads_.value, key) : if_absent;
  }

  /// Returns what normalises the vector.
  __device__ __noinline__ Real load_vector(const View& from, int head, Real* to) const {
    Real squares = 0;
    for (int key = kRun * lane_; key < to_.keys; key += kRun * kFmaChunk) {
      Real values[kRun];
      const auto count = static_cast<int>(exists() ? p_.shape.key_dim - key : 0);
      Strided{from.offset(chunk_.row, chunk_.begin + token_, head, key), from.strides[3], count}
          .load(from, values);
#pragma unroll
      for (int i = 0; i < kRun; ++i) to[key + i] = values[i], squares += values[i] * values[i];
    }
    squares = warp_sum<kFmaChunk>(squares);
    return p_.l2norm ? 1 / sqrt(squares + Real(kL2Epsilon)) : 1;
  }

  QDELTA_DEVICE void load_token() const {
    const Real q_norm = load_vector(p_.q, heads_.query, q(token_));
    const Real k_norm = load_vector(p_.k, heads_.key, k(token_));
    if (p_.x) load_vector(p_.x, heads_.x, x(token_));
    const Real lambda = gate(p_.lambda, 0);
    const Real head_decay = gate(p_.log_decay, 0);
    if (lane_ == 0) beta(token_) = gate(p_.beta, 1);
    __syncwarp();
    for (int key = lane_; key < to_.keys; key += kFmaChunk) {
      const Real query = q(token_)[key] * q_norm;
      const Real own_key = k(token_)[key] *= k_norm;
      q(token_)[key] = static_cast<Real>(p_.scale) * query;
      if (!p_.x)
        x(token_)[key] =
            p_.x_kind == XKind::none ? 0 : (p_.lambda ? own_key + lambda * query : own_key);
      decay(token_)[key] = p_.decay == Decay::per_key ? gate(p_.log_decay, 0, key) : head_decay;
    }
  }

  /// One key of X̄, Q̄, K̂ and Γ_C.
  QDELTA_DEVICE void store_decayed(int key) const {
    Real prefix = 1, suffix = 1, sum = 0;
    for (int i = 0; i < kFmaChunk; ++i) {
      sum += decay(i)[key];
      prefix *= decay(i)[key] = exp(decay(i)[key]);
      to_.x(i)[key] = prefix * x(i)[key];
      to_.q(i)[key] = prefix * q(i)[key];
    }
    for (int j = kFmaChunk - 1; j >= 0; --j) {
      to_.k(j)[key] = suffix * k(j)[key];
      suffix *= decay(j)[key];
    }
    const bool close_to_one = fabs(sum) < Real(0.5);
    to_.keep()[key] = close_to_one ? 1 : prefix;
    to_.change()[key] = close_to_one ? expm1(sum) : 0;
  }

  /// This token's rows of A and P. Each of its threads sums over some keys, and finishes one
  /// column.
  QDELTA_DEVICE void multiply_grams() const {
    Real xk[kFmaChunk] = {}, qk[kFmaChunk] = {};
    for (int key = lane_; key < to_.keys; key += kFmaChunk) {
      const Real own_x = x(token_)[key];
      const Real own_q = q(token_)[key];
      Real since = 1;  // D_ij
#pragma unroll
      for (int j = kFmaChunk - 1; j >= 0; --j) {
        if (j > token_) continue;
        const Real decayed = since * k(j)[key];
        xk[j] += own_x * decayed;
        qk[j] += own_q * decayed;
        since *= decay(j)[key];
      }
    }
    a(token_)[lane_] = beta(token_) * warp_reduce_scatter(xk);
    to_.p(lane_)[token_] = warp_reduce_scatter(qk);
  }

  /// One column of T, by forward substitution.
  QDELTA_DEVICE void invert() const {
    Real column[kFmaChunk];
#pragma unroll
    for (int i = 0; i < kFmaChunk; ++i) {
      column[i] = i == lane_ ? beta(i) : 0;
#pragma unroll
      for (int j = 0; j < i; ++j) column[i] -= a(i)[j] * column[j];
      to_.t(lane_)[i] = column[i];
    }
  }

  const Problem& p_;
  Sequence chunk_;
  Heads heads_;
  FmaFactors<Real> to_;
  int token_, lane_;
};

template <class Real>
__global__ void __launch_bounds__(FmaFactorBuilder<Real>::kThreads, sizeof(Real) == 4 ? 3 : 2)
    fma_factors_kernel(const __grid_constant__ Problem p,
                       const __grid_constant__ FmaPlan<Real> plan) {
  ptx::wait_for_previous_grid();
  const ChunkJob job(p, plan.chunks, p.shape.value_heads, blockIdx.x);
  if (job.chunk.slot >= 0) FmaFactorBuilder<Real>(p, job, plan.member, plan.of(blockIdx.x)).run();
}

}  // namespace qdelta::detail::gpu
