// The first pass of a chunked call in f32 or f64, for any types and strides. With tokens as rows,
// w = β k, D_ij the decay from token j to token i, and Γ_i that from the chunk's start,
//
//     A_ij = x_iᵀ D_ij w_j  (j < i)        P_ij = scale · q_iᵀ D_ij w_j  (j ≤ i)
//     U = T (V − X̄ S)                      T = (I + A)⁻¹,  X̄_i = Γ_i x_i
//     O = Q̄ S + P U                        Q̄_i = scale · Γ_i q_i
//     S ← Γ_C S + Ŵᵀ U                     Ŵ_j = D_Cj w_j
//
// Decays are only ever multiplied, so any g is safe.
#pragma once

#include "qdelta/cuda/common/chunk_indices.cuh"
#include "qdelta/cuda/common/heads.cuh"
#include "qdelta/cuda/common/strided.cuh"
#include "qdelta/cuda/tile/patch.cuh"
#include "qdelta/cuda/tile/pipeline.cuh"

namespace qdelta::detail::gpu {

/// One chunk and head's factors, in device memory or in a stage. Rows of K are padded with zeros.
template <class Real>
struct PreciseFactors {
  static constexpr int kSquare = kPreciseChunk * kPreciseChunk;
  Real* base;
  int keys;  ///< padded

  QDELTA_INLINE static int padded_keys(const Shape& s) {
    return static_cast<int>(round_up(s.key_dim, kPreciseKeys));
  }
  /// Of the rows of K, which keeps them out of each other's banks.
  QDELTA_INLINE static int stride(int keys) { return keys + 8; }
  QDELTA_INLINE static int size(int keys) {
    return 2 * kSquare + (3 * kPreciseChunk + 2) * stride(keys);
  }

  [[nodiscard]] QDELTA_DEVICE RowMajor<Real> t() const { return {base, kPreciseChunk}; }
  [[nodiscard]] QDELTA_DEVICE RowMajor<Real> p() const { return {base + kSquare, kPreciseChunk}; }
  /// −X̄, Q̄ and Ŵ.
  [[nodiscard]] QDELTA_DEVICE RowMajor<Real> negated_x() const { return rows(0); }
  [[nodiscard]] QDELTA_DEVICE RowMajor<Real> q() const { return rows(kPreciseChunk); }
  [[nodiscard]] QDELTA_DEVICE RowMajor<Real> w() const { return rows(2 * kPreciseChunk); }
  /// Γ_C = keep + change. Near 1 that is 1 + expm1(Σg): Γ_C itself would round the same way in
  /// every chunk.
  [[nodiscard]] QDELTA_DEVICE Real* keep() const { return rows(3 * kPreciseChunk)[0]; }
  [[nodiscard]] QDELTA_DEVICE Real* change() const { return rows(3 * kPreciseChunk)[1]; }

 private:
  [[nodiscard]] QDELTA_DEVICE RowMajor<Real> rows(int first) const {
    return {base + 2 * kSquare + first * stride(keys), stride(keys)};
  }
};

/// A backward pass numbers its chunks of 64 tokens, and those here are their parts. It also has a
/// state for each output head, where a forward pass takes the members of a group in turn.
template <class Real>
struct PrecisePlan {
  ChunkIndices chunks, sequences;
  Pipeline pipeline;
  int keys;  ///< padded
  int heads;
  int groups;  ///< of 16 columns, in a block of the scan
  int slices;  ///< of S, one for each block
  bool backward;
  int member;     ///< of the group of query heads that read a state (GQA)
  Real* factors;  ///< [chunks, parts, heads]

  static int groups_for(int keys) { return 2 * keys <= kPreciseWarps * kPreciseKeys ? 2 : 1; }
  /// The consumer warps of a block of the scan.
  [[nodiscard]] QDELTA_INLINE int warps() const { return groups * keys / kPreciseKeys; }
  [[nodiscard]] QDELTA_INLINE int parts() const { return backward ? kChunk / kPreciseChunk : 1; }
  [[nodiscard]] QDELTA_DEVICE Heads heads_of(const Problem& p, int head) const {
    return backward ? Heads::of_output(p, head) : Heads(p, head, member);
  }

  /// How many parts that many tokens make.
  [[nodiscard]] QDELTA_DEVICE int count_in(Index length) const {
    return backward ? static_cast<int>(ceil_div(length, kPreciseChunk)) : chunks.count_in(length);
  }
  [[nodiscard]] QDELTA_DEVICE Sequence cut(const Sequence& sequence, int part) const {
    return backward ? evenly_cut(sequence, part) : chunks.cut(sequence, part);
  }
  QDELTA_DEVICE static Sequence evenly_cut(Sequence tokens, int part) {
    tokens.begin += part * kPreciseChunk;
    tokens.end = min_of(tokens.end, tokens.begin + kPreciseChunk);
    return tokens;
  }

  /// Parts are counted from the start of `chunk`.
  [[nodiscard]] QDELTA_DEVICE PreciseFactors<Real> of(Index chunk, int part, int head) const {
    const Index entry = (chunk * parts() + part) * heads + head;
    return {factors + entry * PreciseFactors<Real>::size(keys), keys};
  }
};

/// A block takes one chunk and head, with sixteen threads to a token.
template <class Real>
class PreciseFactorBuilder {
 public:
  static constexpr int kThreads = kPreciseChunk * kPreciseChunk;
  static int shared_bytes(int keys) {
    return (4 * kPreciseChunk * keys + kThreads) * static_cast<int>(sizeof(Real));
  }

  QDELTA_DEVICE PreciseFactorBuilder(const Problem& p, const Sequence& chunk, const Heads& heads,
                                     PreciseFactors<Real> to)
      : p_(p),
        chunk_(chunk),
        heads_(heads),
        to_(to),
        token_(static_cast<int>(threadIdx.x / kPreciseChunk)),
        lane_(static_cast<int>(threadIdx.x % kPreciseChunk)) {}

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

  // Shared memory. `w` holds k at first, and `decay` holds g and then α.
  [[nodiscard]] QDELTA_DEVICE Real* q(int i) const {
    return reinterpret_cast<Real*>(shared_memory()) + i * to_.keys;
  }
  [[nodiscard]] QDELTA_DEVICE Real* w(int i) const { return q(kPreciseChunk + i); }
  [[nodiscard]] QDELTA_DEVICE Real* x(int i) const { return q(2 * kPreciseChunk + i); }
  [[nodiscard]] QDELTA_DEVICE Real* decay(int i) const { return q(3 * kPreciseChunk + i); }
  [[nodiscard]] QDELTA_DEVICE Real* a(int i) const {
    return q(4 * kPreciseChunk) + i * kPreciseChunk;
  }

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
    for (int key = kRun * lane_; key < to_.keys; key += kRun * kPreciseChunk) {
      Real values[kRun];
      const auto count = static_cast<int>(exists() ? p_.shape.key_dim - key : 0);
      Strided{from.offset(chunk_.row, chunk_.begin + token_, head, key), from.strides[3], count}
          .load(from, values);
#pragma unroll
      for (int i = 0; i < kRun; ++i) to[key + i] = values[i], squares += values[i] * values[i];
    }
    squares = warp_sum<kPreciseChunk>(squares);
    return p_.l2norm ? 1 / sqrt(squares + Real(kL2Epsilon)) : 1;
  }

  /// Loads through function calls wait for each other, but then only for L2.
  QDELTA_DEVICE void prefetch(const View& from, int head) const {
    const int key = kRun * lane_;
    if (!from || !exists() || key >= p_.shape.key_dim) return;
    ptx::prefetch_l2(static_cast<const std::byte*>(from.data) +
                     from.offset(chunk_.row, chunk_.begin + token_, head, key) *
                         size_of(from.dtype));
  }

  QDELTA_DEVICE void load_token() const {
    prefetch(p_.k, heads_.key);
    prefetch(p_.x, heads_.x);
    if (p_.decay == Decay::per_key) prefetch(p_.log_decay.values, heads_.value);
    const Real q_norm = load_vector(p_.q, heads_.query, q(token_));
    const Real k_norm = load_vector(p_.k, heads_.key, w(token_));
    if (p_.x) load_vector(p_.x, heads_.x, x(token_));
    const bool plain_per_key = p_.decay == Decay::per_key && p_.log_decay.form == GateForm::plain;
    if (plain_per_key) load_vector(p_.log_decay.values, heads_.value, decay(token_));
    const Real lambda = gate(p_.lambda, 0);
    const Real head_decay = gate(p_.log_decay, 0);
    const Real beta = gate(p_.beta, 1);
    __syncwarp();
    for (int key = lane_; key < to_.keys; key += kPreciseChunk) {
      const Real query = q(token_)[key] * q_norm;
      const Real own_key = w(token_)[key] * k_norm;
      w(token_)[key] = beta * own_key;
      q(token_)[key] = static_cast<Real>(p_.scale) * query;
      if (!p_.x)
        x(token_)[key] =
            p_.x_kind == XKind::none ? 0 : (p_.lambda ? own_key + lambda * query : own_key);
      if (plain_per_key) continue;
      decay(token_)[key] = p_.decay == Decay::per_key ? gate(p_.log_decay, 0, key) : head_decay;
    }
  }

  /// One key of −X̄, Q̄, Ŵ and Γ_C.
  QDELTA_DEVICE void store_decayed(int key) const {
    Real prefix = 1, suffix = 1, sum = 0;
    for (int i = 0; i < kPreciseChunk; ++i) {
      sum += decay(i)[key];
      prefix *= decay(i)[key] = exp(decay(i)[key]);
      to_.negated_x()[i][key] = -prefix * x(i)[key];
      to_.q()[i][key] = prefix * q(i)[key];
    }
    for (int j = kPreciseChunk - 1; j >= 0; --j) {
      to_.w()[j][key] = suffix * w(j)[key];
      suffix *= decay(j)[key];
    }
    const bool close_to_one = fabs(sum) < Real(0.5);
    to_.keep()[key] = close_to_one ? 1 : prefix;
    to_.change()[key] = close_to_one ? expm1(sum) : 0;
  }

  /// This token's rows of A and P. Each of its threads sums over some keys, and finishes one
  /// column.
  QDELTA_DEVICE void multiply_grams() const {
    Real xk[kPreciseChunk] = {}, qk[kPreciseChunk] = {};
    for (int key = 4 * lane_; key < to_.keys; key += 4 * kPreciseChunk) {
      const auto four = [&](const Real* row) {
        return *reinterpret_cast<const Patch<Real>*>(row + key);
      };
      Patch<Real> own_x = four(x(token_)), own_q = four(q(token_));  // times D_ij
#pragma unroll
      for (int j = kPreciseChunk - 1; j >= 0; --j) {
        if (j > token_) continue;
        const Patch<Real> write = four(w(j)), alpha = four(decay(j));
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          xk[j] += own_x[e] * write[e], own_x[e] *= alpha[e];
          qk[j] += own_q[e] * write[e], own_q[e] *= alpha[e];
        }
      }
    }
    a(token_)[lane_] = warp_reduce_scatter(xk);
    to_.p()[token_][lane_] = warp_reduce_scatter(qk);
  }

  /// One column of T, by forward substitution.
  QDELTA_DEVICE void invert() const {
    Real column[kPreciseChunk];
#pragma unroll
    for (int i = 0; i < kPreciseChunk; ++i) {
      column[i] = i == lane_ ? 1 : 0;
#pragma unroll
      for (int j = 0; j < i; ++j) column[i] -= a(i)[j] * column[j];
      to_.t()[i][lane_] = column[i];
    }
  }

  const Problem& p_;
  Sequence chunk_;
  Heads heads_;
  PreciseFactors<Real> to_;
  int token_, lane_;
};

template <class Real>
__global__ void __launch_bounds__(PreciseFactorBuilder<Real>::kThreads, sizeof(Real) == 4 ? 4 : 2)
    precise_factors_kernel(const __grid_constant__ Problem p,
                           const __grid_constant__ PrecisePlan<Real> plan) {
  ptx::wait_for_previous_grid();
  const ChunkJob job(p, plan.chunks, plan.heads, blockIdx.x);
  const auto part = static_cast<int>(blockIdx.y);
  const Sequence chunk = plan.evenly_cut(job.chunk, part);
  if (chunk.slot < 0 || chunk.length() <= 0) return;
  PreciseFactorBuilder<Real>(p, chunk, plan.heads_of(p, job.head),
                             plan.of(blockIdx.x / plan.heads, part, job.head))
      .run();
}

template <class Real>
void launch_precise_factors(const Queue& queue, const Problem& p, const PrecisePlan<Real>& plan) {
  using Builder = PreciseFactorBuilder<Real>;
  const Grid grid{plan.chunks.count * plan.heads, Builder::kThreads,
                  Builder::shared_bytes(plan.keys), plan.parts()};
  launch(queue, precise_factors_kernel<Real>, grid, p, plan);
}

}  // namespace qdelta::detail::gpu
