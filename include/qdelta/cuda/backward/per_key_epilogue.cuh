// The fused epilogue for per-key decay, a caller's x, and any heads. Keys are the rows of its
// products, so each warp has all the tokens of its sixteen keys. A task has one value head.
#pragma once

#include <numbers>

#include "qdelta/cuda/backward/key_gradients.cuh"
#include "qdelta/cuda/backward/mild_key_gradients.cuh"
#include "qdelta/cuda/backward/per_key_producer.cuh"

namespace qdelta::detail::gpu {

template <class T, bool kWithX>
class PerKeyEpilogue {
 public:
  using Results = PerKeyResults;
  static constexpr bool kKeysAreRows = true;
  static constexpr bool kErases = kWithX;

  static int shared_bytes(const Problem& p) { return PerKeyStorage::bytes(p); }
  QDELTA_DEVICE static void init_barriers() {
    epilogue_storage<PerKeyStorage>().barriers.init(TileLoader<kWarp>::kThreads + 1,
                                                    kProductThreads);
  }
  QDELTA_DEVICE static void run_helper_warp(const Problem& p, const ScanResults& scanned,
                                            const Results& results, int helper_warp) {
    if (helper_warp == 1) run_per_key_producer<T>(p, scanned, results);
  }

  QDELTA_DEVICE PerKeyEpilogue(const Problem& p, const ScanResults& scanned, const Results& results,
                               const WarpPosition& position)
      : p_(p), scanned_(scanned), results_(results), position_(position) {}

  QDELTA_DEVICE void begin_task() const {}
  QDELTA_DEVICE void end_task() { phase_ ^= 1; }

  QDELTA_DEVICE void add_head(const Task& task, Products& products) const {
    store_pairs(products);
    shared().barriers.full.wait(phase_);
    sync_consumers();
    const bool has_keys = key() < keys_of(task);
    if (has_keys) find_gradients(products);
    sync_consumers();
    add_up_sums(task);
    if (results_.undoes_l2norm) sync_consumers();
    if (has_keys) {
      replace(q(), products.out_s, Sum::radial_q, shared().scalars.q_norm);
      replace(k(), products.u_g, Sum::radial_k, shared().scalars.k_norm);
    }
    shared().barriers.empty.arrive();
  }

 private:
  friend KeyGradients<kErases>;
  friend MildKeyGradients<kErases>;
  using Sum = PerKeyStorage::Sum;
  static constexpr int kBlocks = PairSums<kErases>::kBlocks;

  QDELTA_DEVICE static void sync_consumers() { ptx::named_barrier_sync(1, kProductThreads); }
  QDELTA_DEVICE static PerKeyStorage& shared() { return epilogue_storage<PerKeyStorage>(); }
  [[nodiscard]] QDELTA_DEVICE Tile<T> q() const { return {shared().q}; }
  [[nodiscard]] QDELTA_DEVICE Tile<T> k() const { return {shared().k}; }
  [[nodiscard]] QDELTA_DEVICE Tile<T> x() const { return {shared().x}; }
  [[nodiscard]] QDELTA_DEVICE TokenPairs pairs() const { return {shared().pairs}; }

  /// This warp's first key in the tile, and how many keys the tile has.
  [[nodiscard]] QDELTA_DEVICE int key() const { return kPanel * position_.side + position_.row; }
  [[nodiscard]] QDELTA_DEVICE int keys_of(const Task& task) const {
    return min(static_cast<int>(p_.shape.key_dim) - kKeyTile * task.key_tile, kKeyTile);
  }

  /// Element e of block b of g, or of its gradient.
  [[nodiscard]] QDELTA_DEVICE float& g(int b, int e) const {
    const Tile<T> tile{shared().g};
    return *reinterpret_cast<float*>(
        tile.at(16 * b + (e & 4) * 2, 2 * key(), Block::column(e % 2), 2 * Block::row(e)));
  }
  /// Unless g is per key, no tile of it is loaded.
  QDELTA_DEVICE void repeat_head_decay() const {
    const ChunkScalars& f = shared().scalars;
#pragma unroll 1
    for (int b = 0; b < kBlocks; ++b) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int t = 16 * b + Block::column(e);
        const auto step = [&](const float* sums) { return sums[t] - (t > 0 ? sums[t - 1] : 0); };
        g(b, e) = std::numbers::ln2_v<float> * (step(f.high) + step(f.low));
      }
    }
  }

  QDELTA_DEVICE static Block of_tokens(const float* numbers, int b) {
    return Block::by_column(numbers + 16 * b);
  }
  [[nodiscard]] QDELTA_DEVICE Block load(Tile<T> vectors, int b) const {
    return vectors.load_transposed(16 * b, key()).widened();
  }
  [[nodiscard]] QDELTA_DEVICE Block unit_q(int b) const {
    return load(q(), b) * of_tokens(shared().scalars.q_norm, b);
  }
  [[nodiscard]] QDELTA_DEVICE Block unit_k(int b) const {
    return load(k(), b) * of_tokens(shared().scalars.k_norm, b);
  }

  QDELTA_DEVICE void store_pairs(const Products& in) const {
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      const int column = 32 * position_.side + 16 * b;
      if (column > position_.row) continue;
      const TokenPairs lower = pairs().from(position_.row, column);
      const TokenPairs upper = pairs().from(column, position_.row);
      const auto store = [&](bool diagonal) {
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          const int distance = diagonal ? Block::row(e) - Block::column(e) : 1;
          if (distance >= 0)
            lower.element(e) = distance > 0 ? rounded_for_tf32(in.out_u[b][e]) : in.out_u[b][e];
          if (kErases && distance > 0) upper.transposed_element(e) = rounded_for_tf32(in.v_u[b][e]);
        }
      };
      column == position_.row ? store(true) : store(false);
    }
  }

  /// Replaces dO Sᵀ and U Gᵀ by dq̂ and dk̂, and leaves dx, dg and the sums over keys in shared
  /// memory.
  QDELTA_DEVICE void find_gradients(Products& products) const {
    if (p_.decay != Decay::per_key) repeat_head_decay();
    // A lone token's dg may be zero, with no other beside which a rounding error would be slight.
    if (shared().tokens > 1 && MildKeyGradients<kErases>::suits(*this)) {
      MildKeyGradients<kErases>(products, pairs()).run(*this);
    } else {
      KeyGradients<kErases>(products, pairs()).run(*this);
    }
  }

  /// The inputs of block b.
  [[nodiscard]] QDELTA_DEVICE Block alpha(int b) const {
    return Block::of([&](int e) { return ptx::exp2(std::numbers::log2e_v<float> * g(b, e)); });
  }
  [[nodiscard]] QDELTA_DEVICE TermVectors vectors(int b) const {
    const ChunkScalars& f = shared().scalars;
    const Block query = unit_q(b);
    const Block key = unit_k(b);
    const Block own_x = p_.x ? load(x(), b) : key + of_tokens(f.lambda, b) * query;
    return {query * static_cast<float>(p_.scale), own_x * -1, key * of_tokens(f.beta, b)};
  }

  /// Takes the results of block b, and leaves dq̂ and dk̂ in the place of dq and dw.
  QDELTA_DEVICE void finish(int b, TermGradients& d) const {
    const ChunkScalars& f = shared().scalars;
    const Block d_x = d.x * -1;
    Block d_q = d.q * static_cast<float>(p_.scale);
    Block d_k = d.w * of_tokens(f.beta, b);
    if (kErases && p_.x) {
      replace(x(), b, d_x);
    } else if (kErases) {
      d_q = d_q + of_tokens(f.lambda, b) * d_x;
      d_k = d_k + d_x;
    }
    const Block own_key = unit_k(b);
    if (is_wanted(Sum::d_g)) put_sum(Sum::d_g, b, d.g);
    if (is_wanted(Sum::d_beta)) put_sum(Sum::d_beta, b, own_key * d.w);
    if (kErases && is_wanted(Sum::d_lambda)) put_sum(Sum::d_lambda, b, unit_q(b) * d_x);
    if (is_wanted(Sum::radial_q)) {
      put_sum(Sum::radial_q, b, unit_q(b) * d_q);
      put_sum(Sum::radial_k, b, own_key * d_k);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) g(b, e) = d.g[e];
    d.q = d_q, d.w = d_k;
  }

  QDELTA_DEVICE void put_sum(Sum which, int b, const Block& terms) const {
    terms.put_column_sums(shared().sums[which][key() / 16] + 16 * b);
  }

  [[nodiscard]] QDELTA_DEVICE bool is_wanted(int sum) const {
    if (sum >= Sum::radial_q) return results_.undoes_l2norm;
    if (sum == Sum::d_g) return p_.decay == Decay::per_head;
    return static_cast<bool>(sum == Sum::d_beta ? p_.beta : p_.lambda);
  }

  /// Over the warps that have keys, with a thread for each sum and token.
  QDELTA_DEVICE void add_up_sums(const Task& task) const {
    const auto t = static_cast<int>(threadIdx.x % kChunk);
    for (auto sum = static_cast<int>(threadIdx.x / kChunk); sum < Sum::sum_count;
         sum += kProductThreads / kChunk) {
      if (!is_wanted(sum)) continue;
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < PerKeyStorage::kWarps; ++warp) {
        if (16 * warp < keys_of(task)) total += shared().sums[sum][warp][t];
      }
      shared().sums[sum][0][t] = total;
      if (sum >= Sum::radial_q || t >= shared().tokens) continue;
      const GatePartials& to = results_.gates;
      static_cast<float*>(to.gates[sum].data)[shared().first_gradient + to.offset(0, t)] = total;
    }
  }

  QDELTA_DEVICE void replace(Tile<T> vectors, int b, const Block& gradient) const {
    __syncwarp();
    vectors.store_transposed(16 * b, key(), Fragment<T>(gradient));
  }

  /// For â = n a, da = n (dâ − â (â·dâ)).
  QDELTA_DEVICE void replace(Tile<T> vectors, const Block (&gradient)[kBlocks], Sum radial,
                             const float* norms) const {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const Block norm = of_tokens(norms, b);
      Block block = gradient[b];
      if (results_.undoes_l2norm) {
        block = block - load(vectors, b) * norm * of_tokens(shared().sums[radial][0], b);
      }
      replace(vectors, b, block * norm);
    }
  }

  const Problem& p_;
  const ScanResults& scanned_;
  const Results& results_;
  const WarpPosition& position_;
  int phase_ = 0;
};

}  // namespace qdelta::detail::gpu
