// From a chunk's products to its gradients, in registers, where D_ij is one number for all keys.
// The heads that share q and k are summed here, so dq and dk are written once.
//
// Hats mark normalised vectors. With dP_ij = scale · dO_i·U_j for j ≤ i, dM_ij = −dV_i·U_j for
// j < i, and w = β k̂,
//
//     dq̂_i = γ_i · scale · (dO Sᵀ)_i + Σ_j dP_ij D_ij w_j
//     dx_i = −γ_i (dV Sᵀ)_i + Σ_j dM_ij D_ij w_j
//     dw_j = D_Cj (U Gᵀ)_j + Σ_i D_ij (dP_ij q̂_i + dM_ij x_i)
#pragma once

#include "qdelta/cuda/backward/clerk.cuh"

namespace qdelta::detail::gpu {

template <class T>
class Fold {
 public:
  using Results = Folded;
  static constexpr int kSharedBytes = sizeof(Bench);

  QDELTA_DEVICE static void open(const Tape& tape) {
    if (threadIdx.x != 0) return;
    Bench& bench = Bench::behind(tape.ring);
    bench.task_ready.init(Mover<kWarp>::kThreads);
    bench.head_ready.init(Mover<kWarp>::kThreads + kWarp);
    bench.ledger_written.init(kProductThreads);
  }
  QDELTA_DEVICE static void serve(const Problem& p, const Tape& tape, const Folded& results,
                                  int helper) {
    if (helper == 1) carry_vectors<T>(p, tape, results);
    if (helper == 2) keep_ledger(p, tape, results.gates);
  }

  QDELTA_DEVICE Fold(const Problem& p, const Tape& tape, const Folded& results, const Seat& seat)
      : p_(p), tape_(tape), results_(results), seat_(seat) {}

  QDELTA_DEVICE void begin() {
#pragma unroll
    for (int b = 0; b < 4; ++b) d_q_[b] = d_k_[b] = {};
    park_d_q();
  }

  QDELTA_DEVICE void take(const Task& task, const Products& products) {
    head_turn_ ^= 1;
    bench().task_ready.wait(task_turn_);
    bench().head_ready.wait(head_turn_);
    Bench::meet();  // all have read the last head's pairs
    const Block d_lambda = add_state_terms(products, seat_.side < task.panels(tape_));
    weigh_pairs(products, d_lambda);
    bench().ledger_written.arrive();
    Bench::meet();
    add_pair_terms();
    park_d_q();
  }

  QDELTA_DEVICE void finish() {
    fetch_d_q();
    if (results_.projects) {
      along(q(), d_q_).put_row_sums(ledger().radial_q[seat_.side] + seat_.row);
      along(k(), d_k_).put_row_sums(ledger().radial_k[seat_.side] + seat_.row);
    }
    Bench::meet();
    store(Tile<T>{bench().pairs[0]}, q(), d_q_, ledger().radial_q, factors().q_norm);
    store(Tile<T>{bench().pairs[2]}, k(), d_k_, ledger().radial_k, factors().k_norm);
    Bench::hand_over();
    task_turn_ ^= 1;
  }

 private:
  using Over = warpgroup::Over;

  [[nodiscard]] QDELTA_DEVICE Bench& bench() const { return Bench::behind(tape_.ring); }
  [[nodiscard]] QDELTA_DEVICE Tile<T> q() const { return {bench().q}; }
  [[nodiscard]] QDELTA_DEVICE Tile<T> k() const { return {bench().k}; }
  /// The gradients of Q̂ K̂ᵀ and K̂ K̂ᵀ, times the norm factor of each row or column. With both
  /// factors, those of two zero vectors would overflow fp16.
  enum Pairs : int { qk_by_column, qk_by_row, kk_by_column, kk_by_row };
  [[nodiscard]] QDELTA_DEVICE Tile<T> pairs(Pairs which) const { return {bench().pairs[which]}; }
  [[nodiscard]] QDELTA_DEVICE Ledger& ledger() const { return bench().ledger; }
  [[nodiscard]] QDELTA_DEVICE const Factors& factors() const { return bench().factors[head_turn_]; }
  [[nodiscard]] QDELTA_DEVICE Tile<T> own(Tile<T> vectors) const {
    return {vectors.base + seat_.side * kPanelBytes};
  }

  /// While the products are formed there are registers for only one of the two sums.
  template <class Move>
  QDELTA_DEVICE void for_each_parked(Move move) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      move(bench().parked[i][threadIdx.x], d_q_[i / 2].values + i % 2 * 4);
  }
  QDELTA_DEVICE void park_d_q() {
    for_each_parked([](float4& to, const float* d) { to = {d[0], d[1], d[2], d[3]}; });
  }
  QDELTA_DEVICE void fetch_d_q() {
    for_each_parked(
        [](float4 from, float* d) { d[0] = from.x, d[1] = from.y, d[2] = from.z, d[3] = from.w; });
  }

  [[nodiscard]] QDELTA_DEVICE Block rows(const float* numbers) const {
    return Block::by_row(numbers + seat_.row);
  }
  [[nodiscard]] QDELTA_DEVICE float erases() const { return p_.x_kind == XKind::none ? 0 : 1; }

  /// Its row sums are the inner products of the raw vectors with the rows of `blocks`.
  [[nodiscard]] QDELTA_DEVICE Block along(Tile<T> vectors, const Block (&blocks)[4]) const {
    Block sum{};
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      const Block vector = own(vectors).load(seat_.row, 16 * b).widened();
#pragma unroll
      for (int e = 0; e < 8; ++e) sum[e & 2] += vector[e] * blocks[b][e];
    }
    return sum;
  }

  /// The terms that pass through S or G. Returns a block whose row sums are their part of dλ.
  QDELTA_DEVICE Block add_state_terms(const Products& in, bool has_keys) {
    const Factors& f = factors();
    const Block to_end =
        Block::of([&](int e) { return f.decay(kChunk - 1, seat_.row + Block::row(e)); });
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
      warpgroup::pin(sum);
    };
    (to_end * along_k(in.u_g)).put_row_sums(ledger().to_end[seat_.side] + seat_.row);
    add(d_k_, to_end * rows(f.beta), in.u_g);
    const Block gamma = Block::of([&](int e) { return f.gamma(seat_.row + Block::row(e)); });
    const Block out_weight = gamma * static_cast<float>(p_.scale);
    const Block from_out = out_weight * along_q(in.out_s);
    fetch_d_q();
    add(d_q_, out_weight, in.out_s);
    const Block d_lambda = gamma * along_q(in.v_s) * -1;
    const Block x_weight = gamma * -erases();
    (from_out + rows(f.lambda) * d_lambda + x_weight * along_k(in.v_s))
        .put_row_sums(ledger().from_start[seat_.side] + seat_.row);
    add(d_q_, gamma * rows(f.lambda) * -1, in.v_s);
    add(d_k_, x_weight, in.v_s);
    park_d_q();
    const float whole = warp_sum(in.g_s[0] + in.g_s[1]);
    if (lane_id() == 0) ledger().whole[warp()] = has_keys ? whole : 0;
    return d_lambda;
  }

  [[nodiscard]] QDELTA_DEVICE int warp() const { return 4 * seat_.side + seat_.row / 16; }

  /// Q Kᵀ and K Kᵀ over this slab's keys, for this warpgroup's half of the tokens.
  QDELTA_DEVICE void multiply_grams(Block (&qk)[2], Block (&kk)[2]) const {
#pragma unroll
    for (int key = 0; key < kSlabKeys; key += 16) {
      Fragment<T> query = q().load(seat_.row, key);
      Fragment<T> eraser = k().load(seat_.row, key);
      warpgroup::begin(query, eraser);
      warpgroup::multiply<2, Over::columns>(qk, query, k(), 32 * seat_.side, key, key > 0);
      warpgroup::multiply<2, Over::columns>(kk, eraser, k(), 32 * seat_.side, key, key > 0);
      warpgroup::end();
      warpgroup::finish<1>();
    }
    warpgroup::finish(qk, kk);
  }

  /// The gradients of the Gram matrices, and what each pair of tokens adds to those of the gates.
  QDELTA_DEVICE void weigh_pairs(const Products& in, Block d_lambda) const {
    const Factors& f = factors();
    Block qk[2], kk[2], terms[2];
    multiply_grams(qk, kk);
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      const int column = 32 * seat_.side + 16 * b;
      const auto below = [&](const Block& block, int least) {
        return Block::of([&](int e) {
          return seat_.row + Block::row(e) - column - Block::column(e) >= least ? block[e] : 0.0F;
        });
      };
      const Block decays = f.decays(seat_.row, column);
      const Block d_p = below(decays * in.out_u[b] * static_cast<float>(p_.scale), 0);
      const Block d_m = below(decays * in.v_u[b] * -erases(), 1);
      const Block to_qk = d_p + d_m * rows(f.lambda);
      const Block beta = Block::by_column(f.beta + column);
      const Block k_norm = Block::by_column(f.k_norm + column);
      const auto store = [&](Pairs which, const Block& block, const Block& norm) {
        pairs(which).store(seat_.row, column, Fragment<T>(block * beta * norm));
      };
      store(qk_by_column, to_qk, k_norm);
      store(qk_by_row, to_qk, rows(f.q_norm));
      store(kk_by_column, d_m, k_norm);
      store(kk_by_row, d_m, rows(f.k_norm));
      const Block unit_qk = qk[b] * rows(f.q_norm) * k_norm;
      const Block d_beta = to_qk * unit_qk + d_m * kk[b] * rows(f.k_norm) * k_norm;
      d_beta.put_column_sums(ledger().d_beta[seat_.row / 16] + column);
      terms[b] = d_beta * beta;
      d_lambda = d_lambda + d_m * beta * unit_qk;
    }
    d_lambda.put_row_sums(ledger().d_lambda[seat_.side] + seat_.row);
    sum_spanning(terms, seat_.row, 32 * seat_.side, ledger().spanning[warp()]);
  }

  /// dQ̂ += d(Q̂ K̂ᵀ) K̂ and dK̂ += d(Q̂ K̂ᵀ)ᵀ Q̂ + (d(K̂ K̂ᵀ) + d(K̂ K̂ᵀ)ᵀ) K̂
  QDELTA_DEVICE void add_pair_terms() {
    fetch_d_q();
    warpgroup::pin(d_q_);
    warpgroup::pin(d_k_);
#pragma unroll
    for (int token = 0; token < kChunk; token += 16) {
      Fragment<T> a[] = {pairs(qk_by_column).load(seat_.row, token),
                         pairs(qk_by_row).load_transposed(token, seat_.row),
                         pairs(kk_by_column).load(seat_.row, token),
                         pairs(kk_by_row).load_transposed(token, seat_.row)};
      warpgroup::begin(a);
      warpgroup::multiply<4, Over::rows>(d_q_, a[0], own(k()), token, 0);
      warpgroup::multiply<4, Over::rows>(d_k_, a[1], own(q()), token, 0);
      warpgroup::multiply<4, Over::rows>(d_k_, a[2], own(k()), token, 0);
      warpgroup::multiply<4, Over::rows>(d_k_, a[3], own(k()), token, 0);
      warpgroup::end();
      warpgroup::finish<1>();
    }
    warpgroup::finish(d_q_, d_k_);
  }

  /// For â = n a, da = n (dâ − n² a (a·dâ)).
  QDELTA_DEVICE void store(Tile<T> to, Tile<T> vectors, const Block (&gradient)[4],
                           const float (&radial)[2][kChunk], const float* norm) const {
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      Block block = gradient[b];
      if (results_.projects) {
        block = block - (rows(radial[0]) + rows(radial[1])) * rows(norm) * rows(norm) *
                            own(vectors).load(seat_.row, 16 * b).widened();
      }
      own(to).store(seat_.row, 16 * b, Fragment<T>(block * rows(norm)));
    }
  }

  const Problem& p_;
  const Tape& tape_;
  const Folded& results_;
  const Seat& seat_;
  int task_turn_ = 0, head_turn_ = 1;
  Block d_q_[4], d_k_[4];  ///< dq̂ and dk̂, for this warp's tokens and keys
};

}  // namespace qdelta::detail::gpu
