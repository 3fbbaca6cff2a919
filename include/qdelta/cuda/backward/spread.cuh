// From a chunk's products to its gradients for any decay, in f32 or f64 and without tensor cores.
// Keys are independent here, so a thread takes one key for a band of 16 tokens. It first folds the
// other bands into the terms of S and G, which makes its own a chunk of 16.
#pragma once

#include "qdelta/cuda/backward/gather.cuh"
#include "qdelta/cuda/pieces.cuh"

namespace qdelta::detail::gpu {

inline constexpr int kBand = 16;
inline constexpr int kBands = kChunk / kBand;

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

  static StoredProducts take(Arena& arena, const Shape& s, const Pieces& chunks) {
    const Index size = s.batch * s.tokens * s.output_heads() * s.key_dim;
    const Index entries = chunks.count * s.output_heads();
    return {arena.take<Real>(size), arena.take<Real>(size), arena.take<Real>(size),
            arena.take<Real>(entries * s.key_dim), arena.take<Pairs>(entries)};
  }

  QDELTA_DEVICE static Index offset(const Shape& s, const Sequence& chunk, int token, int head) {
    return ((chunk.row * s.tokens + chunk.begin + token) * s.output_heads() + head) * s.key_dim;
  }
};

/// Where each output head's shares go, [B, T, H, K]. Those that are absent are not wanted.
struct Shares {
  MutableView q, k, x, per_key_decay;
  GateShares gates;
};

/// A block's shared memory. It takes 32 keys at a time.
template <class Real>
struct Slate {
  Real q_norm[kChunk], k_norm[kChunk], beta[kChunk], lambda[kChunk];
  Real alpha[kChunk][kWarp], q[kChunk][kWarp], k[kChunk][kWarp], x[kChunk][kWarp];
  Real whole[kBands][kWarp];  ///< the product of α over a band
  /// [b][c]: the terms that band b has found to span all of band c
  Real spanning[kBands][kBands][kWarp];
  Real gates[kChunk][3];

  /// In f64 they stay in device memory, so that the rest fits on every GPU.
  static constexpr bool kHasPairs = sizeof(Real) == 4;
  std::conditional_t<kHasPairs, typename StoredProducts<Real>::Pairs, std::byte> pairs;
};

template <class Real>
class Spreader {
 public:
  QDELTA_DEVICE Spreader(const Problem& p, const ChunkJob& job, const StoredProducts<Real>& in,
                         const Shares& shares, Slate<Real>& slate)
      : p_(p),
        chunk_(job.chunk),
        heads_(Heads::of_output(p, job.head)),
        in_(in),
        shares_(shares),
        s_(slate),
        band_(warp_uniform(threadIdx.x / kWarp)) {}

  QDELTA_DEVICE void run() {
    if constexpr (Slate<Real>::kHasPairs) request_pairs();
    load_factors();
    for (Index first = 0; first < p_.shape.key_dim; first += kWarp) {
      key_ = first + lane_id();
      load_keys();
      ptx::wait_for_copies();
      __syncthreads();
      add_earlier_bands();
      add_later_bands();
      __syncthreads();
      finish_band();
      __syncthreads();
    }
    const int t = token(lane_id());
    if (lane_id() >= kBand || t >= chunk_.length()) return;
    shares_.gates.put(shares_.gates.offset(chunk_.row, chunk_.begin + t, heads_.out), s_.gates[t]);
  }

 private:
  using TwoPairs = typename StoredProducts<Real>::TwoPairs;

  [[nodiscard]] QDELTA_DEVICE int token(int i) const { return kBand * band_ + i; }
  /// How many of the band's tokens there are, if this thread's key is.
  [[nodiscard]] QDELTA_DEVICE int existing() const {
    return key_ < p_.shape.key_dim ? static_cast<int>(chunk_.length()) - token(0) : 0;
  }
  [[nodiscard]] QDELTA_DEVICE Real write(int t) const { return s_.beta[t] * s_.k[t][lane_id()]; }
  [[nodiscard]] QDELTA_DEVICE Real alpha(int t) const { return s_.alpha[t][lane_id()]; }
  /// With the signs and the scale that the products lack.
  [[nodiscard]] QDELTA_DEVICE Real reader(int t) const {
    return static_cast<Real>(p_.scale) * s_.q[t][lane_id()];
  }
  [[nodiscard]] QDELTA_DEVICE Real eraser(int t) const { return -s_.x[t][lane_id()]; }
  [[nodiscard]] QDELTA_DEVICE TwoPairs pairs(int i, int j) const {
    if constexpr (Slate<Real>::kHasPairs)
      return s_.pairs.at[i][j / 2];
    else
      return in_.pairs[blockIdx.x].at[i][j / 2];
  }

  /// This band's rows, up to the end of its own block.
  QDELTA_DEVICE void request_pairs() const {
    for (int t = token(0); t < token(kBand) && 2 * lane_id() < token(kBand); ++t) {
      ptx::copy_async(&s_.pairs.at[t][lane_id()], &in_.pairs[blockIdx.x].at[t][lane_id()]);
    }
  }

  /// For one token, by the two lanes that share it.
  __device__ __noinline__ static Real norm_factor(const View& tensor, Index row, Index t,
                                                  int head) {
    constexpr int kBatch = 32;
    Real squares = 0;
    for (Index key = lane_id() / kBand * kBatch; key < tensor.shape[3]; key += 2 * kBatch) {
      Real values[kBatch];
      Strided{tensor.offset(row, t, head, key), tensor.strides[3],
              static_cast<int>(min_of(tensor.shape[3] - key, kBatch))}
          .load(tensor, values);
      for (const Real value : values) squares += value * value;
    }
    return 1 / sqrt(squares + __shfl_xor_sync(kAllLanes, squares, kBand) + Real(kL2Epsilon));
  }

  /// Tokens past the end repeat the last one's factors, and have no vectors.
  QDELTA_DEVICE void load_factors() {
    const int t = token(lane_id() % kBand);
    const Index at = min_of(chunk_.begin + t, chunk_.end - 1);
    const Real q_norm = p_.l2norm ? norm_factor(p_.q, chunk_.row, at, heads_.query) : 1;
    const Real k_norm = p_.l2norm ? norm_factor(p_.k, chunk_.row, at, heads_.key) : 1;
    if (lane_id() < kBand) {
      s_.q_norm[t] = q_norm;
      s_.k_norm[t] = k_norm;
      s_.beta[t] = p_.beta ? p_.beta.values.get<Real>(chunk_.row, at, heads_.value) : 1;
      s_.lambda[t] = p_.lambda ? p_.lambda.values.get<Real>(chunk_.row, at, heads_.value) : 0;
      for (Real& sum : s_.gates[t]) sum = 0;
    }
    __syncwarp();
  }

  /// This thread's column of a [B, T, H, K] tensor, over its band.
  [[nodiscard]] QDELTA_DEVICE Strided band(const View& tensor, int head) const {
    return {tensor.offset(chunk_.row, chunk_.begin + token(0), head, key_), tensor.strides[1],
            existing()};
  }

  QDELTA_DEVICE void load_keys() {
    Real q[kBand], k[kBand], x[kBand], g[kBand];
    band(p_.q, heads_.query).load(p_.q, q);
    band(p_.k, heads_.key).load(p_.k, k);
    band(p_.x, heads_.x).load(p_.x, x);
    band(p_.log_decay.values, heads_.value).load(p_.log_decay.values, g);
    Real whole = 1;
#pragma unroll
    for (int i = 0; i < kBand; ++i) {
      const int t = token(i);
      const Real query = s_.q[t][lane_id()] = q[i] * s_.q_norm[t];
      const Real key = s_.k[t][lane_id()] = k[i] * s_.k_norm[t];
      s_.x[t][lane_id()] = erases_along_key() ? key + s_.lambda[t] * query : x[i];
      whole *= s_.alpha[t][lane_id()] = exp(g[i]);
    }
    s_.whole[band_][lane_id()] = whole;
    const Index first = in_.offset(p_.shape, chunk_, token(0), heads_.out) + key_;
#pragma unroll
    for (int i = 0; i < kBand; ++i) {
      const Index at = first + i * p_.shape.output_heads() * p_.shape.key_dim;
      d_q_[i] = i < existing() ? in_.out_s[at] : 0;
      d_x_[i] = i < existing() ? in_.v_s[at] : 0;
      d_w_[i] = i < existing() ? in_.u_g[at] : 0;
    }
  }

  [[nodiscard]] QDELTA_DEVICE bool erases_along_key() const {
    return p_.x_kind == XKind::key || p_.x_kind == XKind::key_and_query;
  }

  /// The product of α over bands [first, last).
  [[nodiscard]] QDELTA_DEVICE Real decay_over(int first, int last) const {
    Real product = 1;
    for (int b = first; b < last; ++b) product *= s_.whole[b][lane_id()];
    return product;
  }

  /// Makes dq and dx those of the state before this band, from the farthest band to the nearest.
  QDELTA_DEVICE void add_earlier_bands() {
    for (int b = 0; b < band_; ++b) {
      Real so_far = 0;
#pragma unroll
      for (int i = kBand - 1; i >= 0; --i) {
        const int t = token(i);
        d_q_[i] *= s_.whole[b][lane_id()];
        d_x_[i] *= s_.whole[b][lane_id()];
        so_far = alpha(t) * (so_far + reader(t) * d_q_[i] + eraser(t) * d_x_[i]);
      }
      s_.spanning[band_][b][lane_id()] = so_far * decay_over(b + 1, band_);
      Real tail = 1;
#pragma unroll 2
      for (int j = kBand * b + kBand - 2; j >= kBand * b; j -= 2) {
        const Real writes[] = {tail * alpha(j + 1) * write(j), tail * write(j + 1)};
        tail *= alpha(j + 1) * alpha(j);
#pragma unroll
        for (int i = 0; i < kBand; ++i) {
          const TwoPairs two = pairs(token(i), j);
          d_q_[i] = d_q_[i] + two.out_u[0] * writes[0] + two.out_u[1] * writes[1];
          d_x_[i] = d_x_[i] + two.v_u[0] * writes[0] + two.v_u[1] * writes[1];
        }
      }
    }
  }

  /// Makes dw that of the state after this band.
  QDELTA_DEVICE void add_later_bands() {
    const Real to_end = decay_over(band_ + 1, kBands);
    Real through_end = 0;
#pragma unroll
    for (int j = 0; j < kBand; ++j) {
      d_w_[j] *= to_end;
      through_end = alpha(token(j)) * through_end + write(token(j)) * d_w_[j];
    }
    const Real g_s = key_ < p_.shape.key_dim ? in_.g_s[blockIdx.x * p_.shape.key_dim + key_] : 0;
    s_.spanning[band_][band_][lane_id()] = g_s * decay_over(0, kBands);
    for (int b = band_ + 1; b < kBands; ++b) s_.spanning[band_][b][lane_id()] = through_end;
    Real head = 1;
#pragma unroll 2
    for (int i = token(kBand); i < kChunk; ++i) {
      head *= alpha(i);
      const Real q = head * reader(i);
      const Real x = head * eraser(i);
#pragma unroll
      for (int j = 0; j < kBand; ++j) {
        const TwoPairs two = pairs(i, token(j & ~1));
        d_w_[j] = d_w_[j] + two.out_u[j % 2] * q + two.v_u[j % 2] * x;
      }
    }
  }

  /// From the band's last token to its first. `d_w_[j]` is kept as seen from token t, which is
  /// b_jt of docs/gradients.md without D_tj.
  QDELTA_DEVICE void finish_band() {
    Real alphas[kBand], writes[kBand];
#pragma unroll
    for (int j = 0; j < kBand; ++j) alphas[j] = alpha(token(j)), writes[j] = write(token(j));
    Real spanning = 0;  // the terms that begin before the band and end at or after t
    for (const auto& found : s_.spanning) spanning += found[band_][lane_id()];
#pragma unroll
    for (int i = kBand - 1; i >= 0; --i) {
      const int t = token(i);
      const Real q = reader(t);
      const Real x = eraser(t);
      Real d_q = 0, d_x = 0, d_g = 0, decay = 1;
#pragma unroll
      for (int j = i; j >= 0; --j) {
        const TwoPairs two = pairs(t, token(j & ~1));
        const Real out_u = two.out_u[j % 2];
        const Real v_u = j < i ? two.v_u[j % 2] : 0;
        const Real decayed = decay * writes[j];
        d_w_[j] = (i + 1 < kBand ? alphas[(i + 1) % kBand] : 1) * d_w_[j] + out_u * q + v_u * x;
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
    store_band();
  }

  QDELTA_DEVICE void store_band(const MutableView& to, const Real (&values)[kBand]) const {
    band(to, heads_.out).store(to, values);
  }

  QDELTA_DEVICE void store_band() {
    store_band(shares_.x, d_x_);
    store_band(shares_.per_key_decay, d_g_);
#pragma unroll
    for (int i = 0; i < kBand; ++i) {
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
    store_band(shares_.q, d_q_);
    store_band(shares_.k, d_w_);
  }

  const Problem& p_;
  const Sequence& chunk_;
  Heads heads_;
  const StoredProducts<Real>& in_;
  const Shares& shares_;
  Slate<Real>& s_;
  int band_;
  Index key_ = 0;
  Real d_q_[kBand], d_x_[kBand], d_w_[kBand], d_g_[kBand];
};

template <class Real>
__global__ void __launch_bounds__(kBands* kWarp, sizeof(Real) == 4 ? 3 : 1)
    spread_kernel(const __grid_constant__ Problem p, Pieces chunks,
                  const __grid_constant__ StoredProducts<Real> products,
                  const __grid_constant__ Shares shares) {
  ptx::follow_previous_kernel();
  const ChunkJob job(p, chunks, p.shape.output_heads(), blockIdx.x);
  if (job.chunk.slot < 0) return;
  Spreader<Real>(p, job, products, shares, *reinterpret_cast<Slate<Real>*>(shared_memory())).run();
}

/// The workspace from the stored products on.
template <class Real>
struct Spread {
  Pieces chunks;
  StoredProducts<Real> products;
  Shares shares;

  Spread(const BackwardProblem& b, const Pieces& chunks, Arena& arena)
      : chunks(chunks), products(StoredProducts<Real>::take(arena, b.forward.shape, chunks)) {
    const Problem& p = b.forward;
    const Dims shape{p.shape.batch, p.shape.tokens, p.shape.output_heads(), p.shape.key_dim};
    // A gradient that needs no sum is written at once. The others replace their products.
    const auto share = [&](const MutableView& wanted, Real* room, bool normalised) -> MutableView {
      if (!wanted || (wanted.shape == shape && !normalised)) return wanted;
      return {room, dtype_of<Real>, shape, row_major_strides(shape), Device::cuda};
    };
    const MutableView d_g = p.decay == Decay::per_key ? b.wanted.log_decay : MutableView{};
    shares = {share(b.wanted.q, products.out_s, p.l2norm),
              share(b.wanted.k, products.u_g, p.l2norm), share(b.wanted.x, products.v_s, false),
              d_g && d_g.shape != shape ? take_tensor(arena, shape, dtype_of<Real>) : d_g,
              GateShares::take(arena, p.shape, 1, dtype_of<Real>)};
  }
};

template <class Real>
void launch_spread(const Queue& queue, const BackwardProblem& b, const Spread<Real>& spread) {
  const Problem& p = b.forward;
  const Shares& shares = spread.shares;
  const Grid grid{spread.chunks.count * p.shape.output_heads(), kBands * kWarp,
                  sizeof(Slate<Real>)};
  launch(queue, spread_kernel<Real>, grid, p, spread.chunks, spread.products, shares);
  launch_gather<Real>(queue, p, shares.q, b.wanted.q, p.q);
  launch_gather<Real>(queue, p, shares.k, b.wanted.k, p.k);
  launch_gather<Real>(queue, p, shares.x, b.wanted.x);
  if (shares.per_key_decay) launch_gather<Real>(queue, p, shares.per_key_decay, b.wanted.log_decay);
  launch_gather_gates<Real>(queue, b, shares.gates);
}

}  // namespace qdelta::detail::gpu
