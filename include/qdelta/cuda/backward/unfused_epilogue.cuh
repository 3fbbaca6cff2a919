// The unfused epilogue turns a chunk's stored products into its gradients for any decay, in f32 or
// f64 and without tensor cores. Keys are independent here, so a thread takes one key for a subchunk
// of 16 tokens. It first adds the other subchunks to the terms of S and G, which makes its own a
// chunk of 16.
#pragma once

#include "qdelta/cuda/backward/reduce_heads.cuh"
#include "qdelta/cuda/common/chunk_indices.cuh"
#include "qdelta/cuda/common/heads.cuh"

namespace qdelta::detail::gpu {

inline constexpr int kSubchunk = 16;
inline constexpr int kSubchunks = kChunk / kSubchunk;

/// The products of every chunk and output head, in device memory.
template <class Real>
struct StoredProducts {
  struct alignas(4 * sizeof(Real)) TwoPairs {
    Real out_u[2], v_u[2];
  };
  struct Pairs {
    TwoPairs at[kChunk][kChunk / 2];
  };

  Real *out_s, *v_s, *u_g;  ///< dO Sᵀ, dV Sᵀ and U Gᵀ: [B, T, H, K]
  Real* g_s;                ///< row sums of G ⊙ S: [chunks, H, K]
  Pairs* pairs;             ///< dO Uᵀ and dV Uᵀ: [chunks, H]

  static StoredProducts take(Arena& arena, const Shape& s, const ChunkIndices& chunks) {
    const Index size = s.batch * s.tokens * s.output_heads() * s.key_dim;
    const Index entries = chunks.count * s.output_heads();
    return {arena.take<Real>(size), arena.take<Real>(size), arena.take<Real>(size),
            arena.take<Real>(entries * s.key_dim), arena.take<Pairs>(entries)};
  }

  QDELTA_DEVICE static Index offset(const Shape& s, const Sequence& chunk, int token, int head) {
    return ((chunk.row * s.tokens + chunk.begin + token) * s.output_heads() + head) * s.key_dim;
  }
};

/// Where each output head's gradients go, [B, T, H, K]. Those that are absent are not wanted.
struct HeadGradients {
  MutableView q, k, x, per_key_decay;
  GatePartials gates;
};

/// A block's shared memory. It takes 32 keys at a time.
template <class Real>
struct UnfusedStorage {
  Real q_norm[kChunk], k_norm[kChunk], beta[kChunk], lambda[kChunk];
  Real alpha[kChunk][kWarp], q[kChunk][kWarp], k[kChunk][kWarp], x[kChunk][kWarp];
  Real whole[kSubchunks][kWarp];  ///< the product of α over a subchunk
  /// [b][c]: the terms that subchunk b has found to span all of subchunk c
  Real spanning[kSubchunks][kSubchunks][kWarp];
  Real gates[kChunk][3];

  /// In f64 they stay in device memory, so that the rest fits on every GPU.
  static constexpr bool kHasPairs = sizeof(Real) == 4;
  std::conditional_t<kHasPairs, typename StoredProducts<Real>::Pairs, std::byte> pairs;
};

template <class Real>
class UnfusedEpilogue {
 public:
  QDELTA_DEVICE UnfusedEpilogue(const Problem& p, const ChunkJob& job,
                                const StoredProducts<Real>& in, const HeadGradients& gradients,
                                UnfusedStorage<Real>& storage)
      : p_(p),
        chunk_(job.chunk),
        heads_(Heads::of_output(p, job.head)),
        in_(in),
        gradients_(gradients),
        s_(storage),
        subchunk_(warp_uniform(threadIdx.x / kWarp)) {}

  QDELTA_DEVICE void run() {
    if constexpr (UnfusedStorage<Real>::kHasPairs) load_pairs();
    load_factors();
    for (Index first = 0; first < p_.shape.key_dim; first += kWarp) {
      key_ = first + lane_id();
      load_keys();
      ptx::cp_async_wait_all();
      __syncthreads();
      add_earlier_subchunks();
      add_later_subchunks();
      __syncthreads();
      finish_subchunk();
      __syncthreads();
    }
    const int t = token(lane_id());
    if (lane_id() >= kSubchunk || t >= chunk_.length()) return;
    gradients_.gates.put(gradients_.gates.offset(chunk_.row, chunk_.begin + t, heads_.out),
                         s_.gates[t]);
  }

 private:
  using TwoPairs = typename StoredProducts<Real>::TwoPairs;

  [[nodiscard]] QDELTA_DEVICE int token(int i) const { return kSubchunk * subchunk_ + i; }
  /// How many of the subchunk's tokens there are, if this thread's key is.
  [[nodiscard]] QDELTA_DEVICE int existing() const {
    return key_ < p_.shape.key_dim ? static_cast<int>(chunk_.length()) - token(0) : 0;
  }
  [[nodiscard]] QDELTA_DEVICE Real write(int t) const { return s_.beta[t] * s_.k[t][lane_id()]; }
  [[nodiscard]] QDELTA_DEVICE Real alpha(int t) const { return s_.alpha[t][lane_id()]; }
  /// With the signs and the scale that the products lack.
  [[nodiscard]] QDELTA_DEVICE Real scaled_query(int t) const {
    return static_cast<Real>(p_.scale) * s_.q[t][lane_id()];
  }
  [[nodiscard]] QDELTA_DEVICE Real negated_x(int t) const { return -s_.x[t][lane_id()]; }
  [[nodiscard]] QDELTA_DEVICE TwoPairs pairs(int i, int j) const {
    if constexpr (UnfusedStorage<Real>::kHasPairs)
      return s_.pairs.at[i][j / 2];
    else
      return in_.pairs[blockIdx.x].at[i][j / 2];
  }

  /// This subchunk's rows, up to the end of its own block.
  QDELTA_DEVICE void load_pairs() const {
    for (int t = token(0); t < token(kSubchunk) && 2 * lane_id() < token(kSubchunk); ++t) {
      ptx::cp_async(&s_.pairs.at[t][lane_id()], &in_.pairs[blockIdx.x].at[t][lane_id()]);
    }
  }

  /// For one token, by the two lanes that share it.
  __device__ __noinline__ static Real norm_factor(const View& tensor, Index row, Index t,
                                                  int head) {
    constexpr int kBatch = 32;
    Real squares = 0;
    for (Index key = lane_id() / kSubchunk * kBatch; key < tensor.shape[3]; key += 2 * kBatch) {
      Real values[kBatch];
      Strided{tensor.offset(row, t, head, key), tensor.strides[3],
              static_cast<int>(min_of(tensor.shape[3] - key, kBatch))}
          .load(tensor, values);
      for (const Real value : values) squares += value * value;
    }
    return 1 / sqrt(squares + __shfl_xor_sync(kAllLanes, squares, kSubchunk) + Real(kL2Epsilon));
  }

  /// Tokens past the end repeat the last one's factors, and have no vectors.
  QDELTA_DEVICE void load_factors() {
    const int t = token(lane_id() % kSubchunk);
    const Index at = min_of(chunk_.begin + t, chunk_.end - 1);
    const Real q_norm = p_.l2norm ? norm_factor(p_.q, chunk_.row, at, heads_.query) : 1;
    const Real k_norm = p_.l2norm ? norm_factor(p_.k, chunk_.row, at, heads_.key) : 1;
    if (lane_id() < kSubchunk) {
      s_.q_norm[t] = q_norm;
      s_.k_norm[t] = k_norm;
      s_.beta[t] = p_.beta ? p_.beta.values.get<Real>(chunk_.row, at, heads_.value) : 1;
      s_.lambda[t] = p_.lambda ? p_.lambda.values.get<Real>(chunk_.row, at, heads_.value) : 0;
      for (Real& sum : s_.gates[t]) sum = 0;
    }
    __syncwarp();
  }

  /// This thread's column of a [B, T, H, K] tensor, over its subchunk.
  [[nodiscard]] QDELTA_DEVICE Strided subchunk(const View& tensor, int head) const {
    return {tensor.offset(chunk_.row, chunk_.begin + token(0), head, key_), tensor.strides[1],
            existing()};
  }

  QDELTA_DEVICE void load_keys() {
    Real q[kSubchunk], k[kSubchunk], x[kSubchunk], g[kSubchunk];
    subchunk(p_.q, heads_.query).load(p_.q, q);
    subchunk(p_.k, heads_.key).load(p_.k, k);
    subchunk(p_.x, heads_.x).load(p_.x, x);
    subchunk(p_.log_decay.values, heads_.value).load(p_.log_decay.values, g);
    Real whole = 1;
#pragma unroll
    for (int i = 0; i < kSubchunk; ++i) {
      const int t = token(i);
      const Real query = s_.q[t][lane_id()] = q[i] * s_.q_norm[t];
      const Real key = s_.k[t][lane_id()] = k[i] * s_.k_norm[t];
      s_.x[t][lane_id()] = erases_along_key() ? key + s_.lambda[t] * query : x[i];
      whole *= s_.alpha[t][lane_id()] = exp(g[i]);
    }
    s_.whole[subchunk_][lane_id()] = whole;
    const Index first = in_.offset(p_.shape, chunk_, token(0), heads_.out) + key_;
#pragma unroll
    for (int i = 0; i < kSubchunk; ++i) {
      const Index at = first + i * p_.shape.output_heads() * p_.shape.key_dim;
      d_q_[i] = i < existing() ? in_.out_s[at] : 0;
      d_x_[i] = i < existing() ? in_.v_s[at] : 0;
      d_w_[i] = i < existing() ? in_.u_g[at] : 0;
    }
  }

  [[nodiscard]] QDELTA_DEVICE bool erases_along_key() const {
    return p_.x_kind == XKind::key || p_.x_kind == XKind::key_and_query;
  }

  /// The product of α over subchunks [first, last).
  [[nodiscard]] QDELTA_DEVICE Real decay_over(int first, int last) const {
    Real product = 1;
    for (int b = first; b < last; ++b) product *= s_.whole[b][lane_id()];
    return product;
  }

  /// Makes dq and dx those of the state before this subchunk, from the farthest subchunk to the
  /// nearest.
  QDELTA_DEVICE void add_earlier_subchunks() {
    for (int b = 0; b < subchunk_; ++b) {
      Real so_far = 0;
#pragma unroll
      for (int i = kSubchunk - 1; i >= 0; --i) {
        const int t = token(i);
        d_q_[i] *= s_.whole[b][lane_id()];
        d_x_[i] *= s_.whole[b][lane_id()];
        so_far = alpha(t) * (so_far + scaled_query(t) * d_q_[i] + negated_x(t) * d_x_[i]);
      }
      s_.spanning[subchunk_][b][lane_id()] = so_far * decay_over(b + 1, subchunk_);
      Real suffix = 1;
#pragma unroll 2
      for (int j = kSubchunk * b + kSubchunk - 2; j >= kSubchunk * b; j -= 2) {
        const Real writes[] = {suffix * alpha(j + 1) * write(j), suffix * write(j + 1)};
        suffix *= alpha(j + 1) * alpha(j);
#pragma unroll
        for (int i = 0; i < kSubchunk; ++i) {
          const TwoPairs two = pairs(token(i), j);
          d_q_[i] = d_q_[i] + two.out_u[0] * writes[0] + two.out_u[1] * writes[1];
          d_x_[i] = d_x_[i] + two.v_u[0] * writes[0] + two.v_u[1] * writes[1];
        }
      }
    }
  }

  /// Makes dw that of the state after this subchunk.
  QDELTA_DEVICE void add_later_subchunks() {
    const Real to_end = decay_over(subchunk_ + 1, kSubchunks);
    Real through_end = 0;
#pragma unroll
    for (int j = 0; j < kSubchunk; ++j) {
      d_w_[j] *= to_end;
      through_end = alpha(token(j)) * through_end + write(token(j)) * d_w_[j];
    }
    const Real g_s = key_ < p_.shape.key_dim ? in_.g_s[blockIdx.x * p_.shape.key_dim + key_] : 0;
    s_.spanning[subchunk_][subchunk_][lane_id()] = g_s * decay_over(0, kSubchunks);
    for (int b = subchunk_ + 1; b < kSubchunks; ++b)
      s_.spanning[subchunk_][b][lane_id()] = through_end;
    Real prefix = 1;
#pragma unroll 2
    for (int i = token(kSubchunk); i < kChunk; ++i) {
      prefix *= alpha(i);
      const Real q = prefix * scaled_query(i);
      const Real x = prefix * negated_x(i);
#pragma unroll
      for (int j = 0; j < kSubchunk; ++j) {
        const TwoPairs two = pairs(i, token(j & ~1));
        d_w_[j] = d_w_[j] + two.out_u[j % 2] * q + two.v_u[j % 2] * x;
      }
    }
  }

  /// From the subchunk's last token to its first. `d_w_[j]` is kept as seen from token t, which is
  /// b_jt of docs/design/gradients.md without D_tj.
  QDELTA_DEVICE void finish_subchunk() {
    Real alphas[kSubchunk], writes[kSubchunk];
#pragma unroll
    for (int j = 0; j < kSubchunk; ++j) alphas[j] = alpha(token(j)), writes[j] = write(token(j));
    Real spanning = 0;  // the terms that begin before the subchunk and end at or after t
    for (const auto& found : s_.spanning) spanning += found[subchunk_][lane_id()];
#pragma unroll
    for (int i = kSubchunk - 1; i >= 0; --i) {
      const int t = token(i);
      const Real q = scaled_query(t);
      const Real x = negated_x(t);
      Real d_q = 0, d_x = 0, d_g = 0, decay = 1;
#pragma unroll
      for (int j = i; j >= 0; --j) {
        const TwoPairs two = pairs(t, token(j & ~1));
        const Real out_u = two.out_u[j % 2];
        const Real v_u = j < i ? two.v_u[j % 2] : 0;
        const Real decayed = decay * writes[j];
        d_w_[j] =
            (i + 1 < kSubchunk ? alphas[(i + 1) % kSubchunk] : 1) * d_w_[j] + out_u * q + v_u * x;
        d_q += out_u * decayed;
        d_x += v_u * decayed;
        if (j < i) d_g += decayed * d_w_[j];
        decay *= alphas[j];
      }
      spanning += decay * (q * d_q_[i] + x * d_x_[i]);
      d_q_[i] = static_cast<Real>(p_.scale) * (d_q + decay * d_q_[i]);
      d_x_[i] = -(d_x + decay * d_x_[i]);
      d_g_[i] = d_g + spanning;
    }
    store_subchunk();
  }

  QDELTA_DEVICE void store_subchunk(const MutableView& to, const Real (&values)[kSubchunk]) const {
    subchunk(to, heads_.out).store(to, values);
  }

  QDELTA_DEVICE void store_subchunk() {
    store_subchunk(gradients_.x, d_x_);
    store_subchunk(gradients_.per_key_decay, d_g_);
#pragma unroll
    for (int i = 0; i < kSubchunk; ++i) {
      const int t = token(i);
      const auto add_to_gate = [&](int gate, bool wanted, Real term) {
        if (!wanted) return;
        const Real sum = warp_sum(term);
        if (lane_id() == 0) s_.gates[t][gate] += sum;
      };
      add_to_gate(0, p_.decay == Decay::per_head, d_g_[i]);
      add_to_gate(1, bool(p_.beta), s_.k[t][lane_id()] * d_w_[i]);
      add_to_gate(2, bool(p_.lambda), s_.q[t][lane_id()] * d_x_[i]);
      d_q_[i] = s_.q_norm[t] * (d_q_[i] + s_.lambda[t] * d_x_[i]);
      d_w_[i] = s_.k_norm[t] * (s_.beta[t] * d_w_[i] + (erases_along_key() ? d_x_[i] : 0));
    }
    store_subchunk(gradients_.q, d_q_);
    store_subchunk(gradients_.k, d_w_);
  }

  const Problem& p_;
  const Sequence& chunk_;
  Heads heads_;
  const StoredProducts<Real>& in_;
  const HeadGradients& gradients_;
  UnfusedStorage<Real>& s_;
  int subchunk_;
  Index key_ = 0;
  Real d_q_[kSubchunk], d_x_[kSubchunk], d_w_[kSubchunk], d_g_[kSubchunk];
};

template <class Real>
__global__ void __launch_bounds__(kSubchunks* kWarp, sizeof(Real) == 4 ? 3 : 1)
    unfused_epilogue_kernel(const __grid_constant__ Problem p, ChunkIndices chunks,
                            const __grid_constant__ StoredProducts<Real> products,
                            const __grid_constant__ HeadGradients gradients) {
  ptx::wait_for_previous_grid();
  const ChunkJob job(p, chunks, p.shape.output_heads(), blockIdx.x);
  if (job.chunk.slot < 0) return;
  UnfusedEpilogue<Real>(p, job, products, gradients,
                        *reinterpret_cast<UnfusedStorage<Real>*>(shared_memory()))
      .run();
}

/// The workspace from the stored products on.
template <class Real>
struct UnfusedPlan {
  ChunkIndices chunks;
  StoredProducts<Real> products;
  HeadGradients gradients;

  UnfusedPlan(const BackwardProblem& b, const ChunkIndices& chunks, Arena& arena)
      : chunks(chunks), products(StoredProducts<Real>::take(arena, b.forward.shape, chunks)) {
    const Problem& p = b.forward;
    const Dims shape{p.shape.batch, p.shape.tokens, p.shape.output_heads(), p.shape.key_dim};
    // A gradient that needs no sum is written at once. The others replace their products.
    const auto destination = [&](const MutableView& wanted, Real* space,
                                 bool normalised) -> MutableView {
      if (!wanted || (wanted.shape == shape && !normalised)) return wanted;
      return {space, dtype_of<Real>, shape, row_major_strides(shape), Device::cuda};
    };
    const MutableView d_g = p.decay == Decay::per_key ? b.wanted.log_decay : MutableView{};
    gradients = {destination(b.wanted.q, products.out_s, p.l2norm),
                 destination(b.wanted.k, products.u_g, p.l2norm),
                 destination(b.wanted.x, products.v_s, false),
                 d_g && d_g.shape != shape ? take_tensor(arena, shape, dtype_of<Real>) : d_g,
                 GatePartials::take(arena, p.shape, 1, dtype_of<Real>)};
  }
};

template <class Real>
void launch_unfused_epilogue(const Queue& queue, const BackwardProblem& b,
                             const UnfusedPlan<Real>& plan) {
  const Problem& p = b.forward;
  const HeadGradients& gradients = plan.gradients;
  const Grid grid{plan.chunks.count * p.shape.output_heads(), kSubchunks * kWarp,
                  sizeof(UnfusedStorage<Real>)};
  launch(queue, unfused_epilogue_kernel<Real>, grid, p, plan.chunks, plan.products, gradients);
  launch_reduce_heads<Real>(queue, p, gradients.q, b.wanted.q, p.q);
  launch_reduce_heads<Real>(queue, p, gradients.k, b.wanted.k, p.k);
  launch_reduce_heads<Real>(queue, p, gradients.x, b.wanted.x);
  if (gradients.per_key_decay)
    launch_reduce_heads<Real>(queue, p, gradients.per_key_decay, b.wanted.log_decay);
  launch_reduce_gates<Real>(queue, b, gradients.gates);
}

}  // namespace qdelta::detail::gpu
