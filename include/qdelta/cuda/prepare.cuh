// The first pass of a chunked call: a `Record` for each chunk of each head, all at once.
#pragma once

#include <numbers>

#include "qdelta/cuda/gram.cuh"
#include "qdelta/cuda/rows.cuh"
#include "qdelta/cuda/solve.cuh"

namespace qdelta::detail::gpu {

/// The numbers that each token of a chunk has one of.
struct alignas(128) Scalars {
  /// log₂ γ_i as the sum of two floats, so that a difference is accurate after any g.
  float high[kChunk], low[kChunk];
  float beta[kChunk], lambda[kChunk];
  float q_norm[kChunk], k_norm[kChunk];  ///< the factors that normalise

  /// By one warp, two tokens to a lane. Tokens past the end neither decay nor write.
  QDELTA_DEVICE void load_gates(const Problem& p, const Sequence& chunk, int head) {
    constexpr float kVanishes = -128;  // exp underflows well before this
    const bool per_head = p.decay == Decay::per_head;
    Bits bits[2][3];
    double g[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Index t = min_of(chunk.begin + 2 * lane_id() + i, chunk.end - 1);
      bits[i][0] = per_head ? fetch_gate(p.log_decay, chunk.row, t, head) : 0;
      bits[i][1] = fetch_gate(p.beta, chunk.row, t, head);
      bits[i][2] = fetch_gate(p.lambda, chunk.row, t, head);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_id() + i;
      const bool exists = token < chunk.length();
      const float value = per_head && exists ? log_decay_of(p.log_decay, bits[i][0], head) : 0;
      g[i] = std::numbers::log2e * (value < kVanishes ? kVanishes : value);
      beta[token] = exists ? strength_of(p.beta, bits[i][1], 1) : 0;
      lambda[token] = strength_of(p.lambda, bits[i][2], 0);
      if (!p.l2norm) q_norm[token] = k_norm[token] = 1;
    }
    double sum = g[0] + g[1];
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      const double before = __shfl_up_sync(kAllLanes, sum, step);
      if (lane_id() >= step) sum += before;
    }
    set_log_gamma(2 * lane_id(), sum - g[1]);
    set_log_gamma(2 * lane_id() + 1, sum);
  }

  QDELTA_DEVICE void set_norms(const Gram& gram, int band) {
#pragma unroll
    for (const int e : {0, 1, 6, 7}) {
      if (Block::row(e) != Block::column(e)) continue;
      q_norm[16 * band + Block::row(e)] = inverse_norm(gram.qq[e]);
      k_norm[16 * band + Block::row(e)] = inverse_norm(gram.kk[e]);
    }
  }

  /// The rule's x_i is x_share · (raw k or given x) + q_share · (raw q).
  [[nodiscard]] QDELTA_DEVICE float x_share(const Problem& p, int i) const {
    return p.eraser == Eraser::none ? 0 : (p.eraser == Eraser::given ? 1 : k_norm[i]);
  }
  [[nodiscard]] QDELTA_DEVICE float q_share(int i) const { return lambda[i] * q_norm[i]; }

  QDELTA_DEVICE void write_weights(const Problem& p, Record& record, int i) const {
    constexpr int kLast = kChunk - 1;
    const float gamma = ptx::exp2(high[i] + low[i]);
    record.x_weight[i] = gamma * x_share(p, i);
    record.q_weight[i] = gamma * q_share(i);
    record.out_weight[i] = gamma * static_cast<float>(p.scale) * q_norm[i];
    record.write_weight[i] = ptx::exp2((high[kLast] - high[i]) + (low[kLast] - low[i])) * k_norm[i];
    if (p.decay == Decay::per_key) return;
    const float whole = ptx::exp2(high[kLast] + low[kLast]);
    for (int first = 0; first < p.shape.key_dim; first += kChunk) record.gamma[first + i] = whole;
  }

 private:
  QDELTA_DEVICE void set_log_gamma(int token, double value) {
    const auto rounded = static_cast<float>(value);
    high[token] = rounded;
    low[token] = static_cast<float>(value - rounded);
  }
};

/// Takes over the shared memory of the vectors, once the Gram matrices are in registers.
struct Triangles {
  uint4 tile[sizeof(Record::triangles) / 16];
  Lower lower;

  template <class T>
  QDELTA_DEVICE void store(Triangle which, int band, int block_column, const Fragment<T>& block) {
    Tile<T>{reinterpret_cast<std::byte*>(tile)}.store(
        row_in_record(which, band), column_in_record(which, band, block_column), block);
  }
};

/// A_ij = β_i x_iᵀ D_ij k_j for j < i, and P_ij = scale · q_iᵀ D_ij k_j for j ≤ i.
template <class T>
QDELTA_DEVICE void weigh(const Problem& p, const Gram& gram, const Scalars& s, int band,
                         Triangles& out) {
  const auto by_row = [&](auto of_token) {
    const float top = of_token(16 * band + Block::row(0));
    const float bottom = of_token(16 * band + Block::row(2));
    return Block::of([&](int e) { return (e & 2) != 0 ? bottom : top; });
  };
  const Block high = by_row([&](int i) { return s.high[i]; });
  const Block low = by_row([&](int i) { return s.low[i]; });
  const Block from_x = by_row([&](int i) { return -s.beta[i] * s.x_share(p, i); });
  const Block from_q = by_row([&](int i) { return -s.beta[i] * s.q_share(i); });
  const Block to_out = by_row([&](int i) { return static_cast<float>(p.scale) * s.q_norm[i]; });
#pragma unroll
  for (int d = 0; d < 4; ++d) {
    if (d > band) break;
    const int first = 16 * (band - d);
    const Block high_j = Block::by_column(s.high + first);
    const Block low_j = Block::by_column(s.low + first);
    const Block weight = Block::by_column(s.k_norm + first) * Block::of([&](int e) {
                           return ptx::exp2((high[e] - high_j[e]) + (low[e] - low_j[e]));
                         });
    // The substitution reads nothing on or above the diagonal, so A needs no mask.
    out.lower.store(band, band - d, weight * Block::of([&](int e) {
                                      return from_x[e] * gram.xk[d][e] + from_q[e] * gram.qk[d][e];
                                    }));
    out.store(Triangle::p, band, band - d, Fragment<T>(Block::of([&](int e) {
                const bool causal = d > 0 || Block::column(e) <= Block::row(e);
                return causal ? weight[e] * to_out[e] * gram.qk[d][e] : 0.0F;
              })));
  }
  if (band % 2 == 0) {
    out.store(Triangle::t, band, band + 1, Fragment<T>{});
    out.store(Triangle::p, band, band + 1, Fragment<T>{});
  }
}

/// T = (I + A)⁻¹ Diag(β). Returns whether it is so large that its rounding error would be
/// amplified, as with repeated keys and β near 2. That error is then kept too.
template <class T>
QDELTA_DEVICE bool solve(const Scalars& s, int band, Triangles& out, Refinement& refinement) {
  Block t[4];
  out.lower.substitute(band, t);
  float squares = 0;
#pragma unroll
  for (int d = 0; d < 4; ++d) {
    if (d > band) break;
    t[d] = t[d] * Block::by_column(s.beta + 16 * (band - d));
    out.store(Triangle::t, band, band - d, Fragment<T>(t[d]));
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (d > 0 || Block::column(e) != Block::row(e)) squares += t[d][e] * t[d][e];
    }
  }
  if (!(warp_sum(squares) > 16 * kIllConditioned)) return false;
#pragma unroll
  for (int d = 0; d < 4; ++d) {
    if (d > band) break;
    const Block rounded = Fragment<T>(t[d]).widened();
    refinement.at(band, band - d) =
        bits_as<uint4>(Fragment<T>(Block::of([&](int e) { return t[d][e] - rounded[e]; })));
  }
  return true;
}

/// Where things lie in a block's shared memory.
template <class T>
struct PrepareLayout {
  int tile_bytes, exchanges, scalars, bytes;

  QDELTA_INLINE PrepareLayout(const Problem& p, const Plan& plan)
      : tile_bytes(plan.key_panels * kPanelBytes) {
    const bool per_key = p.decay == Decay::per_key;
    exchanges = (per_key || p.x ? 3 : 2) * tile_bytes;
    const Index vectors = exchanges + (per_key ? 2 * sizeof(Exchange<T>) : 0);
    scalars = static_cast<int>(round_up(max_of(vectors, sizeof(Triangles)), alignof(Scalars)));
    bytes = scalars + static_cast<int>(sizeof(Scalars));
  }
};

template <class T, bool kPerKey>
QDELTA_DEVICE Gram load_and_multiply(const Problem& p, const Plan& plan, const Sequence& chunk,
                                     int head, int band, Scalars& scalars, Record& record) {
  const PrepareLayout<T> layout(p, plan);
  const Heads heads(p, head, plan.reader);
  const int panels = plan.key_panels;
  std::byte* const shared = shared_memory();
  const Vectors<T> tiles{{shared + 2 * layout.tile_bytes}, {shared + layout.tile_bytes}, {shared}};
  const Vectors<T> in{p.x ? tiles.x : tiles.k, tiles.q, tiles.k};
  copy_rows_in(in.k, p.k, chunk, heads.key, 0, panels);
  copy_rows_in(in.q, p.q, chunk, heads.query, 0, panels);
  if (p.x) copy_rows_in(in.x, p.x, chunk, heads.x, 0, panels);
  if (band == 0) scalars.load_gates(p, chunk, head);
  ptx::wait_for_copies();
  __syncthreads();
  if constexpr (kPerKey) {
    auto* exchanges = reinterpret_cast<Exchange<T>*>(shared + layout.exchanges);
    const Gram gram =
        DecayedGram<T>{p, chunk, head, band, in, tiles, exchanges, record.gamma}.run(panels);
    __syncthreads();
    copy_rows_out(tiles.x, plan.decayed_x, chunk, head, 0, panels);
    copy_rows_out(tiles.q, plan.decayed_q, chunk, head, 0, panels);
    copy_rows_out(tiles.k, plan.decayed_k, chunk, head, 0, panels);
    return gram;
  } else {
    return plain_gram(p, in, panels, band);
  }
}

template <class T, bool kPerKey>
__global__ void __launch_bounds__(kWarpgroup, kPerKey ? 3 : 5)
    prepare_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan plan) {
  ptx::follow_previous_kernel();
  const auto value_heads = static_cast<unsigned>(p.shape.value_heads);
  const Piece piece = plan.chunks.at(p, blockIdx.x / value_heads);
  if (piece.sequence < 0) return;
  const Sequence whole = guarded_sequence(p, piece.sequence);
  if (whole.slot < 0) return;
  const Sequence chunk = plan.chunks.cut(whole, piece.index);
  const auto head = static_cast<int>(blockIdx.x % value_heads);
  // Later bands have more to do, so blocks differ in which warp scheduler gets which.
  const int band = warp_uniform(threadIdx.x / kWarp + (blockIdx.x * 0x9e3779b1U >> 30)) % 4;
  auto& scalars = *reinterpret_cast<Scalars*>(shared_memory() + PrepareLayout<T>(p, plan).scalars);
  auto& triangles = *reinterpret_cast<Triangles*>(shared_memory());
  Record& record = plan.record(blockIdx.x);

  const Gram gram = load_and_multiply<T, kPerKey>(p, plan, chunk, head, band, scalars, record);
  if (p.l2norm) scalars.set_norms(gram, band);
  __syncthreads();
  weigh<T>(p, gram, scalars, band, triangles);
  triangles.lower.invert_diagonal(band);
  __syncthreads();
  if (band < 2) scalars.write_weights(p, record, kWarp * band + lane_id());
  const bool refined = solve<T>(scalars, band, triangles, plan.refinements[blockIdx.x]);
  if (lane_id() == 0) record.refined[band] = refined;
  __syncthreads();
#pragma unroll
  for (unsigned i = 0; i < sizeof triangles.tile / 16; i += kWarpgroup) {
    reinterpret_cast<uint4*>(record.triangles)[i + threadIdx.x] = triangles.tile[i + threadIdx.x];
  }
}

template <class T>
void launch_prepare(const Queue& queue, const Problem& p, const Plan& plan) {
  launch(queue, p.decay == Decay::per_key ? prepare_kernel<T, true> : prepare_kernel<T, false>,
         {plan.chunks.count * p.shape.value_heads, kWarpgroup, PrepareLayout<T>(p, plan).bytes}, p,
         plan);
}

}  // namespace qdelta::detail::gpu
