// The five products of a chunk with the precision of f32 or f64, for any size, type and strides.
// They go to device memory, where the unfused epilogue finds them.
#pragma once

#include "qdelta/cuda/backward/unfused_epilogue.cuh"
#include "qdelta/cuda/tile/patch.cuh"

namespace qdelta::detail::gpu {

/// What the scans write, in f32 or f64. Each output head has a state of its own here.
struct PreciseScanResults {
  ChunkIndices chunks, sequences;
  MutableView u, d_v;     ///< [B, T, H, V]
  MutableView s, g;       ///< before and after each chunk: [chunks, H, K, V]
  MutableView d_initial;  ///< [N, H, K, V]

  static PreciseScanResults take(Arena& arena, const BackwardProblem& b, DType type) {
    const Problem& p = b.forward;
    const Shape& s = p.shape;
    const auto take = [&](const Dims& shape) { return take_tensor(arena, shape, type); };
    const ChunkIndices chunks = take_chunk_indices(arena, p, kChunk, kChunk, 0);
    const Dims states{chunks.count, s.output_heads(), s.key_dim, s.value_dim};
    ChunkIndices sequences = take_segment_indices(arena, p, chunks, max_of(s.tokens, 1), 0);
    sequences.per_row = 1;  // even without tokens
    sequences.count = s.sequences;
    const MutableView& d_v = b.wanted.v;
    return {chunks,
            sequences,
            take(s.output()),
            d_v.shape == s.output() && d_v.dtype == type ? d_v : take(s.output()),
            take(states),
            take(states),
            take({s.sequences, s.output_heads(), s.key_dim, s.value_dim})};
  }
};

/// A block takes one chunk and head, and forms either dO Sᵀ, dV Sᵀ and U Gᵀ for 64 keys, or dO Uᵀ
/// and dV Uᵀ. U stands in for S there. A warp has 16 rows and 32 columns of each product.
template <class Real>
class PreciseProducts {
  static constexpr int kDepth = 32;  ///< columns of the operands that are in shared memory
  static constexpr int kStride = kDepth + (sizeof(Real) == 4 ? 8 : 2);
  static constexpr int kRun = 8;  ///< columns that a thread loads
  static constexpr int kRuns = kDepth / kRun;
  static constexpr int kPatches = 4;
  enum Operand : int { d_out, d_v, u, s, g, operands };

 public:
  static constexpr int kThreads = kChunk * kRuns;
  static constexpr int kSharedBytes = operands * kChunk * kStride * sizeof(Real);

  QDELTA_INLINE static unsigned blocks_per_chunk(const Shape& shape) {
    return static_cast<unsigned>(ceil_div(shape.key_dim, kChunk)) + 1;
  }

  QDELTA_DEVICE PreciseProducts(const BackwardProblem& b, const PreciseScanResults& scanned)
      : b_(b),
        shape_(b.forward.shape),
        scanned_(scanned),
        chunk_head_(blockIdx.x / blocks_per_chunk(shape_)),
        job_(b.forward, scanned.chunks, shape_.output_heads(), chunk_head_),
        first_key_(static_cast<int>(blockIdx.x % blocks_per_chunk(shape_)) * kChunk),
        row_(16 * (warp_uniform(threadIdx.x / kWarp) / 2)),
        column_(8 * kPatches * (warp_uniform(threadIdx.x / kWarp) % 2)) {}

  QDELTA_DEVICE void run(const StoredProducts<Real>& to) {
    if (job_.chunk.slot < 0) return;
    for (Index first = 0; first < shape_.value_dim; first += kDepth) {
      load(first + threadIdx.x % kRuns * kRun);
      __syncthreads();
      if (has_keys()) {
        multiply<3>(tile(s));
      } else if (column_ <= row_) {
        multiply<2>(tile(u));
      }
      __syncthreads();
    }
    has_keys() ? store_by_key(to) : store_pairs(to);
  }

 private:
  [[nodiscard]] QDELTA_DEVICE bool has_keys() const { return first_key_ < shape_.key_dim; }
  /// The row of each operand that this thread loads.
  QDELTA_DEVICE static int loaded_row() { return static_cast<int>(threadIdx.x / kRuns); }

  QDELTA_DEVICE static RowMajor<Real> tile(int operand) {
    return {reinterpret_cast<Real*>(shared_memory()) + operand * kChunk * kStride, kStride};
  }

  QDELTA_DEVICE void load(Index column) {
    const int row = loaded_row();
    const auto count = static_cast<int>(min_of(shape_.value_dim - column, kRun));
    const auto of_token = [&](const View& tensor) {
      return Strided{tensor.offset(job_.chunk.row, job_.chunk.begin + row, job_.head, column),
                     tensor.strides[3], row < job_.chunk.length() ? count : 0};
    };
    const Strided of_key{
        (Index{chunk_head_} * shape_.key_dim + first_key_ + row) * shape_.value_dim + column, 1,
        first_key_ + row < shape_.key_dim ? count : 0};
    struct alignas(16) Run {
      Real values[kRun];
    } runs[operands];
    const auto known = [](View tensor) {  // so that the code for other types is left out
      tensor.dtype = dtype_of<Real>;
      return tensor;
    };
    of_key.load(known(scanned_.s), runs[s].values);
    of_key.load(known(scanned_.g), runs[g].values);
    of_token(scanned_.u).load(known(scanned_.u), runs[u].values);
    of_token(scanned_.d_v).load(known(scanned_.d_v), runs[d_v].values);
    of_token(b_.given.out).load(b_.given.out, runs[d_out].values);
#pragma unroll
    for (int operand = 0; operand < operands; ++operand) {
      reinterpret_cast<Run*>(tile(operand)[row])[threadIdx.x % kRuns] = runs[operand];
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) g_s_ += runs[g].values[i] * runs[s].values[i];
  }

  template <int kProducts>
  QDELTA_DEVICE void multiply(RowMajor<Real> right) {
#pragma unroll 1
    for (int depth = 0; depth < kDepth; depth += 8) {
#pragma unroll
      for (int product = 0; product < kProducts; ++product) {
        const PreciseLeft<Real> left = tile(product).patch(row_, depth);
#pragma unroll
        for (int n = 0; n < kPatches; ++n) {
          multiply_add(sums_[product][n], left,
                       (product == u ? tile(g) : right).over_columns(column_ + 8 * n, depth));
        }
      }
    }
  }

  QDELTA_DEVICE void store_by_key(const StoredProducts<Real>& to) const {
    const Real g_s = warp_sum<kRuns>(g_s_);
    if (const int key = first_key_ + loaded_row(); key < shape_.key_dim && threadIdx.x % kRuns == 0)
      to.g_s[chunk_head_ * shape_.key_dim + key] = g_s;
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const int i = row_ + Block::row(e);
      const Index first = to.offset(shape_, job_.chunk, i, job_.head);
#pragma unroll
      for (int n = 0; n < kPatches; ++n) {
        const int key = first_key_ + column_ + 8 * n + Block::column(e);
        if (i >= job_.chunk.length() || key >= shape_.key_dim) continue;
        to.out_s[first + key] = sums_[d_out][n][e];
        to.v_s[first + key] = sums_[d_v][n][e];
        to.u_g[first + key] = sums_[u][n][e];
      }
    }
  }

  QDELTA_DEVICE void store_pairs(const StoredProducts<Real>& to) const {
    if (column_ > row_) return;
#pragma unroll
    for (int n = 0; n < kPatches; ++n) {
#pragma unroll
      for (int e = 0; e < 4; e += 2) {
        const int j = column_ + 8 * n + Block::column(e);
        to.pairs[chunk_head_].at[row_ + Block::row(e)][j / 2] = {
            {sums_[d_out][n][e], sums_[d_out][n][e + 1]}, {sums_[d_v][n][e], sums_[d_v][n][e + 1]}};
      }
    }
  }

  const BackwardProblem& b_;
  const Shape& shape_;
  const PreciseScanResults& scanned_;
  unsigned chunk_head_;
  ChunkJob job_;
  int first_key_, row_, column_;
  Patch<Real> sums_[3][kPatches] = {};  ///< by their left operand
  Real g_s_ = 0;
};

template <class Real>
__global__ void __launch_bounds__(PreciseProducts<Real>::kThreads, sizeof(Real) == 4 ? 2 : 1)
    precise_products_kernel(const __grid_constant__ BackwardProblem b,
                            const __grid_constant__ PreciseScanResults scanned,
                            const __grid_constant__ StoredProducts<Real> products) {
  ptx::wait_for_previous_grid();
  PreciseProducts<Real>(b, scanned).run(products);
}

template <class Real>
void launch_precise_products(const Queue& queue, const BackwardProblem& b,
                             const PreciseScanResults& scanned, const StoredProducts<Real>& to) {
  using Products = PreciseProducts<Real>;
  const Shape& s = b.forward.shape;
  const Grid grid{scanned.chunks.count * s.output_heads() * Products::blocks_per_chunk(s),
                  Products::kThreads, Products::kSharedBytes};
  launch(queue, precise_products_kernel<Real>, grid, b, scanned, to);
}

}  // namespace qdelta::detail::gpu
