// The fused epilogue turns a chunk's products into its gradients in registers, where the decay D_ij
// is one number for all keys. The heads that share q and k are summed here, so dq and dk are
// written once.
//
// Hats mark normalised vectors. With dP_ij = scale · dO_i·U_j for j ≤ i, dM_ij = −dV_i·U_j for j <
// i, and w = β k̂,
//
//     dq̂_i = γ_i · scale · (dO Sᵀ)_i + Σ_j dP_ij D_ij w_j
//     dx_i = −γ_i (dV Sᵀ)_i + Σ_j dM_ij D_ij w_j
//     dw_j = D_Cj (U Gᵀ)_j + Σ_i D_ij (dP_ij q̂_i + dM_ij x_i)
#pragma once

#include "qdelta/cuda/backward/epilogue_producers.cuh"

namespace qdelta::detail::gpu {

template <class T, bool kWithX>
class FusedEpilogue {
 public:
  using Results = FusedResults;
  static constexpr bool kKeysAreRows = false;
  static constexpr bool kErases = kWithX;

  static int shared_bytes(const Problem&) { return sizeof(EpilogueStorage); }
  QDELTA_DEVICE static void init_barriers() {
    EpilogueStorage& shared = epilogue_storage<EpilogueStorage>();
    shared.vector_barriers.init(TileLoader<kWarp>::kThreads, kProductThreads);
    for (GateBuffer& buffer : shared.gates) {
      buffer.barriers.init(TileLoader<kWarp>::kThreads + kWarp, kProductThreads);
      buffer.tokens = 0;
    }
  }
  QDELTA_DEVICE static void run_helper_warp(const Problem& p, const ScanResults& scanned,
                                            const FusedResults& results, int helper_warp) {
    if (helper_warp == 1) run_vector_warp<T>(p, scanned, results);
    if (helper_warp == 2) run_gate_gradient_warp(p, scanned, results.gates);
  }

  QDELTA_DEVICE FusedEpilogue(const Problem& p, const ScanResults& scanned,
                              const FusedResults& results, const WarpPosition& position)
      : p_(p), scanned_(scanned), results_(results), position_(position) {}

  QDELTA_DEVICE void begin_task() {
    heads_left_ = static_cast<int>(scanned_.members);
#pragma unroll
    for (int b = 0; b < 4; ++b) d_q_[b] = d_k_[b] = {};
    spill_d_q();
  }

  QDELTA_DEVICE void add_head(const Task& task, const Products& products) {
    shared().vector_barriers.full.wait(task_phase_);
    gates_.barriers().full.wait(gates_.phase);
    EpilogueStorage::sync_consumers();  // all have read the last head's pairs
    const Block d_lambda = add_state_terms(products, position_.side < task.panels(scanned_));
    weigh_pairs(products, d_lambda);
    if (--heads_left_ > 0) release_gates();  // `end_task` needs the last one's
    EpilogueStorage::sync_consumers();
    add_pair_terms();
    if (heads_left_ > 0) spill_d_q();
  }

  QDELTA_DEVICE void end_task() {
    if (results_.undoes_l2norm) {
      along(q(), d_q_).put_row_sums(gate_sums().radial_q[position_.side] + position_.row);
      along(k(), d_k_).put_row_sums(gate_sums().radial_k[position_.side] + position_.row);
    }
    EpilogueStorage::sync_consumers();
    store(Tile<T>{shared().pairs[0]}, q(), d_q_, gate_sums().radial_q, scalars().q_norm);
    store(Tile<T>{shared().pairs[2]}, k(), d_k_, gate_sums().radial_k, scalars().k_norm);
    shared().vector_barriers.empty.arrive();
    task_phase_ ^= 1;
    release_gates();
  }

 private:
  using Over = warpgroup::Over;

  QDELTA_DEVICE static EpilogueStorage& shared() { return epilogue_storage<EpilogueStorage>(); }
  [[nodiscard]] QDELTA_DEVICE Tile<T> q() const { return {shared().q}; }
  [[nodiscard]] QDELTA_DEVICE Tile<T> k() const { return {shared().k}; }
  /// The gradients of Q̂ K̂ᵀ and K̂ K̂ᵀ, times the norm factor of each row or column. With both
  /// factors, those of two zero vectors would overflow fp16.
  enum Pairs : int { qk_by_column, qk_by_row, kk_by_column, kk_by_row };
  [[nodiscard]] QDELTA_DEVICE Tile<T> pairs(Pairs which) const { return {shared().pairs[which]}; }
  [[nodiscard]] QDELTA_DEVICE GatePartialSums& gate_sums() const { return gates_.buffer().sums; }
  [[nodiscard]] QDELTA_DEVICE const ChunkScalars& scalars() const {
    return gates_.buffer().scalars;
  }
  QDELTA_DEVICE void release_gates() {
    gates_.barriers().empty.arrive();
    gates_.advance();
  }
  [[nodiscard]] QDELTA_DEVICE Tile<T> own(Tile<T> vectors) const {
    return {vectors.base + position_.side * kPanelBytes};
  }

  /// While all five products are formed there are registers for dk alone, so dq spills to shared
  /// memory.
  template <class Move>
  QDELTA_DEVICE void for_each_spilled(Move move) {
#pragma unroll
    for (int i = 0; i < 8 && kErases; ++i)
      move(shared().spilled[i][threadIdx.x], d_q_[i / 2].values + i % 2 * 4);
  }
  QDELTA_DEVICE void spill_d_q() {
    for_each_spilled([](float4& to, const float* d) { to = {d[0], d[1], d[2], d[3]}; });
  }
  QDELTA_DEVICE void reload_d_q() {
    for_each_spilled(
        [](float4 from, float* d) { d[0] = from.x, d[1] = from.y, d[2] = from.z, d[3] = from.w; });
  }

  [[nodiscard]] QDELTA_DEVICE Block rows(const float* numbers) const {
    return Block::by_row(numbers + position_.row);
  }

  /// Its row sums are the inner products of the raw vectors with the rows of `blocks`.
  [[nodiscard]] QDELTA_DEVICE Block along(Tile<T> vectors, const Block (&blocks)[4]) const {
    Block sum{};
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      const Block vector = own(vectors).load(position_.row, 16 * b).widened();
#pragma unroll
      for (int e = 0; e < 8; ++e) sum[e & 2] += vector[e] * blocks[b][e];
    }
    return sum;
  }

  /// The terms that pass through S or G. Returns a block whose row sums are their part of dλ.
  QDELTA_DEVICE Block add_state_terms(const Products& in, bool has_keys) {
    const ChunkScalars& f = scalars();
    const Block to_end =
        Block::of([&](int e) { return f.decay(kChunk - 1, position_.row + Block::row(e)); });
    const auto along_q = [&](const Block(&product)[4]) {
      return along(q(), product) * rows(f.q_norm);
    };
    const auto along_k = [&](const Block(&product)[4]) {
      return along(k(), product) * rows(f.k_norm);
    };
    // One product at a time, so that its registers are free for the next.
    const auto add = [&](Block(&sum)[4], const Block& weight, const Block(&product)[4]) {
#pragma unroll
      for (int b = 0; b < 4; ++b) sum[b] = sum[b] + weight * product[b];
      warpgroup::fence_operand(sum);
    };
    (to_end * along_k(in.u_g)).put_row_sums(gate_sums().to_end[position_.side] + position_.row);
    add(d_k_, to_end * rows(f.beta), in.u_g);
    const Block gamma = Block::of([&](int e) { return f.gamma(position_.row + Block::row(e)); });
    const Block out_weight = gamma * static_cast<float>(p_.scale);
    Block from_start = out_weight * along_q(in.out_s);
    reload_d_q();
    add(d_q_, out_weight, in.out_s);
    Block d_lambda{};
    if constexpr (kErases) {
      const Block x_weight = gamma * -1;
      d_lambda = x_weight * along_q(in.v_s);
      from_start = from_start + rows(f.lambda) * d_lambda + x_weight * along_k(in.v_s);
      add(d_q_, x_weight * rows(f.lambda), in.v_s);
      add(d_k_, x_weight, in.v_s);
    }
    from_start.put_row_sums(gate_sums().from_start[position_.side] + position_.row);
    spill_d_q();
    const float whole = warp_sum(in.g_s[0] + in.g_s[1]);
    if (lane_id() == 0) gate_sums().whole[warp()] = has_keys ? whole : 0;
    return d_lambda;
  }

  [[nodiscard]] QDELTA_DEVICE int warp() const { return 4 * position_.side + position_.row / 16; }

  /// Q Kᵀ and K Kᵀ over this tile's keys, for this warpgroup's half of the tokens.
  QDELTA_DEVICE void multiply_grams(Block (&qk)[2], Block (&kk)[2]) const {
#pragma unroll
    for (int key = 0; key < kKeyTile; key += 16) {
      Fragment<T> query = q().load(position_.row, key);
      Fragment<T> x = kErases ? k().load(position_.row, key) : Fragment<T>{};
      warpgroup::fence(query, x);
      warpgroup::multiply<2, Over::columns>(qk, query, k(), 32 * position_.side, key, key > 0);
      if (kErases)
        warpgroup::multiply<2, Over::columns>(kk, x, k(), 32 * position_.side, key, key > 0);
      warpgroup::commit();
      warpgroup::wait<1>();
    }
    warpgroup::wait(qk);
    if (kErases) warpgroup::wait(kk);
  }

  /// The gradients of the Gram matrices, and what each pair of tokens adds to those of the gates.
  QDELTA_DEVICE void weigh_pairs(const Products& in, Block d_lambda) const {
    const ChunkScalars& f = scalars();
    Block qk[2], kk[2], terms[2];
    multiply_grams(qk, kk);
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      const int column = 32 * position_.side + 16 * b;
      const auto below = [&](const Block& block, int least) {
        return Block::of([&](int e) {
          return position_.row + Block::row(e) - column - Block::column(e) >= least ? block[e]
                                                                                    : 0.0F;
        });
      };
      const Block decays = f.decays(position_.row, column);
      const Block d_p = below(decays * in.out_u[b] * static_cast<float>(p_.scale), 0);
      const Block d_m = below(decays * in.v_u[b] * -1, 1);
      const Block to_qk = kErases ? d_p + d_m * rows(f.lambda) : d_p;
      const Block beta = Block::by_column(f.beta + column);
      const Block k_norm = Block::by_column(f.k_norm + column);
      const auto store = [&](Pairs which, const Block& block, const Block& norm) {
        pairs(which).store(position_.row, column, Fragment<T>(block * beta * norm));
      };
      store(qk_by_column, to_qk, k_norm);
      store(qk_by_row, to_qk, rows(f.q_norm));
      const Block unit_qk = qk[b] * rows(f.q_norm) * k_norm;
      Block d_beta = to_qk * unit_qk;
      if constexpr (kErases) {
        store(kk_by_column, d_m, k_norm);
        store(kk_by_row, d_m, rows(f.k_norm));
        d_beta = d_beta + d_m * kk[b] * rows(f.k_norm) * k_norm;
        d_lambda = d_lambda + d_m * beta * unit_qk;
      }
      d_beta.put_column_sums(gate_sums().d_beta[position_.row / 16] + column);
      terms[b] = d_beta * beta;
    }
    d_lambda.put_row_sums(gate_sums().d_lambda[position_.side] + position_.row);
    sum_spanning(terms, position_.row, 32 * position_.side, gate_sums().spanning[warp()]);
  }

  /// dQ̂ += d(Q̂ K̂ᵀ) K̂ and dK̂ += d(Q̂ K̂ᵀ)ᵀ Q̂ + (d(K̂ K̂ᵀ) + d(K̂ K̂ᵀ)ᵀ) K̂
  QDELTA_DEVICE void add_pair_terms() {
    reload_d_q();
    warpgroup::fence_operand(d_q_);
    warpgroup::fence_operand(d_k_);
#pragma unroll
    for (int token = 0; token < kChunk; token += 16) {
      Fragment<T> a[4] = {pairs(qk_by_column).load(position_.row, token),
                          pairs(qk_by_row).load_transposed(token, position_.row)};
      if constexpr (kErases) {
        a[2] = pairs(kk_by_column).load(position_.row, token);
        a[3] = pairs(kk_by_row).load_transposed(token, position_.row);
      }
      warpgroup::fence(a);
      warpgroup::multiply<4, Over::rows>(d_q_, a[0], own(k()), token, 0);
      warpgroup::multiply<4, Over::rows>(d_k_, a[1], own(q()), token, 0);
      if constexpr (kErases) {
        warpgroup::multiply<4, Over::rows>(d_k_, a[2], own(k()), token, 0);
        warpgroup::multiply<4, Over::rows>(d_k_, a[3], own(k()), token, 0);
      }
      warpgroup::commit();
      warpgroup::wait<1>();
    }
    warpgroup::wait(d_q_, d_k_);
  }

  /// For â = n a, da = n (dâ − n² a (a·dâ)).
  QDELTA_DEVICE void store(Tile<T> to, Tile<T> vectors, const Block (&gradient)[4],
                           const float (&radial)[2][kChunk], const float* norm) const {
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      Block block = gradient[b];
      if (results_.undoes_l2norm) {
        block = block - (rows(radial[0]) + rows(radial[1])) * rows(norm) * rows(norm) *
                            own(vectors).load(position_.row, 16 * b).widened();
      }
      own(to).store(position_.row, 16 * b, Fragment<T>(block * rows(norm)));
    }
  }

  const Problem& p_;
  const ScanResults& scanned_;
  const FusedResults& results_;
  const WarpPosition& position_;
  GateStage gates_{shared().gates};
  int task_phase_ = 0, heads_left_ = 0;
  Block d_q_[4], d_k_[4];  ///< dq̂ and dk̂, for this warp's tokens and keys
};

}  // namespace qdelta::detail::gpu
