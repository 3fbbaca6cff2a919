// One chunk of linear attention's backward pass. S is the state at the chunk's start, and G the
// gradient of that at its end. With P_ij = scale · D_ij q_i·k_j and dP_ij = scale · D_ij dO_i·v_j
// for j ≤ i,
//
//     dq_i = scale · γ_i S dO_i + Σ_j dP_ij k_j
//     dk_j = D_Cj G v_j + Σ_i dP_ij q_i
//     dv_j = D_Cj Gᵀ k_j + Σ_i P_ij dO_i
//     G ← γ_C G + Σ_i scale · γ_i q_i dO_iᵀ
#pragma once

#include "qdelta/cuda/backward/linear_stage.cuh"
#include "qdelta/cuda/chunk/state_fragment.cuh"

namespace qdelta::detail::gpu {

/// Sixteen rows of S or G, in one of eight warps. It finds dq and dk for those keys. Of P, dP and
/// dv it has sixteen tokens, and its warpgroup's half of the columns.
template <class T, int kPanels>
class LinearStep : public StateFragment<T, kPanels> {
 public:
  using Stage = LinearStage<T, kPanels>;
  static constexpr int kBlocks = 4 * kPanels;
  /// Those rows of S, rounded, as they lie in device memory.
  struct Checkpoint {
    uint4 fragments[kBlocks][kWarp];
  };

  QDELTA_DEVICE explicit LinearStep(int warp) : warp_(warp) {}

  QDELTA_DEVICE void save(Checkpoint& to) const {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      to.fragments[b][lane_id()] = bits_as<uint4>(Fragment<T>(state_[b]));
    }
  }

  /// S ← γ_C S + Σ_j D_Cj k_j v_jᵀ
  QDELTA_DEVICE void replay(const Stage& in) {
    decay(in.gates());
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      const Block written = own_keys(in.k(), b) * Block::by_column(in.gates().write + 16 * b);
      this->start_write(Fragment<T>(written), in.v(), b);
    }
    warpgroup::wait(state_);
  }

  QDELTA_DEVICE void reverse(const Stage& in, Fragment<T> (&s)[kBlocks], float scale) {
    Block d_q[4], d_k[4], d_v[kBlocks / 2];
    share_operands(in, scale);
    start_read(in, s, d_q);
    sync_consumers();
    start_products_with_g(in, d_k, d_v);
    warpgroup::wait<1>(d_q);
    start_update(in, d_q);
    warpgroup::wait<4>(d_k, d_v);
    decay_to_end(in, d_k, d_v);
    add_pair_terms(in, d_q, d_k, d_v);
    sync_consumers();
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      in.q().store_transposed(16 * b, key(), Fragment<T>(d_q[b]));
      in.k().store_transposed(16 * b, key(), Fragment<T>(d_k[b]));
      if (b < kBlocks / 2) in.v().store(row(), column() + 16 * b, Fragment<T>(d_v[b]));
    }
  }

 private:
  using StateFragment<T, kPanels>::state_;

  QDELTA_DEVICE static void sync_consumers() { ptx::named_barrier_sync(1, 2 * kWarpgroup); }
  [[nodiscard]] QDELTA_DEVICE int key() const { return 16 * warp_; }
  [[nodiscard]] QDELTA_DEVICE int row() const { return 16 * (warp_ % 4); }
  [[nodiscard]] QDELTA_DEVICE int side() const { return warp_ / 4; }
  /// The first of dv.
  [[nodiscard]] QDELTA_DEVICE int column() const { return side() * kPanels * kPanel / 2; }
  [[nodiscard]] QDELTA_DEVICE Block own_keys(Tile<T> vectors, int b) const {
    return vectors.load_transposed(16 * b, key()).widened();
  }

  QDELTA_DEVICE void decay(const LinearGates& gates) {
    const float gamma = gates.gamma;
#pragma unroll
    for (Block& block : state_) block = block * gamma;
    warpgroup::fence_operand(state_);
  }

  /// Leaves G, P and dP in shared memory.
  QDELTA_DEVICE void share_operands(const Stage& in, float scale) const {
    using warpgroup::multiply_tiles;
    const int first = side() * kChunk / 2;
    Block q_k[2], out_v[2];
    warpgroup::fence();
#pragma unroll
    for (int at = 0; at < 2 * kPanel; at += 16) {
      multiply_tiles<Over::columns, Over::columns>(q_k, in.q(), in.k(), at, at > 0, first);
      if (at >= kPanels * kPanel) continue;
      multiply_tiles<Over::columns, Over::columns>(out_v, in.d_out(), in.v(), at, at > 0, first);
    }
    warpgroup::commit();
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) in.g(side()).store(row(), 16 * b, Fragment<T>(state_[b]));
    Block weights[2];
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      const Block decays = in.gates().scalars.decays(row(), first + 16 * b);
      weights[b] = Block::of([&](int e) {
        return row() + Block::row(e) >= first + 16 * b + Block::column(e) ? scale * decays[e] : 0;
      });
    }
    warpgroup::wait(q_k, out_v);
    Block terms[2];
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      const Block d_pairs = weights[b] * out_v[b];
      in.pairs().store(row(), first + 16 * b, Fragment<T>(weights[b] * q_k[b]));
      in.d_pairs().store(row(), first + 16 * b, Fragment<T>(d_pairs));
      terms[b] = d_pairs * q_k[b];
    }
    ptx::fence_async_proxy();
    sum_spanning(terms, row(), first, in.gates().terms.spanning[warp_]);
  }

  /// Starts dqᵀ = S dOᵀ, and decays G.
  QDELTA_DEVICE void start_read(const Stage& in, Fragment<T> (&s)[kBlocks], Block (&d_q)[4]) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < 8 * kBlocks; ++i) {
      sums[i % 4] += state_[i / 8][i % 8] * s[i / 8].widened()[i % 8];
    }
    warpgroup::fence(s);
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      warpgroup::multiply<4, Over::columns>(d_q, s[b], in.d_out(), 0, 16 * b, b > 0);
    }
    warpgroup::commit();
    const float whole = warp_sum(sums[0] + sums[1] + sums[2] + sums[3]);
    if (lane_id() == 0) in.gates().terms.whole[warp_] = whole;
    decay(in.gates());
  }

  /// Starts dkᵀ = G Vᵀ and dv = K G.
  QDELTA_DEVICE void start_products_with_g(const Stage& in, Block (&d_k)[4],
                                           Block (&d_v)[kBlocks / 2]) const {
    using warpgroup::multiply_tiles;
    warpgroup::fence();
#pragma unroll
    for (int at = 0; at < 2 * kPanel; at += 16) {
      multiply_tiles<Over::columns, Over::rows>(d_v, in.k(at / kPanel), in.g(at / kPanel),
                                                at % kPanel, at > 0, column());
      if (at >= kPanels * kPanel) continue;
      multiply_tiles<Over::columns, Over::columns>(d_k, in.g(side()), in.v(), at, at > 0);
    }
    warpgroup::commit();
  }

  /// Starts the new G, in four batches, and gives dq its weights.
  QDELTA_DEVICE void start_update(const Stage& in, Block (&d_q)[4]) {
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      const Block read = Block::by_column(in.gates().read + 16 * b);
      const Block query = own_keys(in.q(), b) * read;
      this->start_write(Fragment<T>(query), in.d_out(), b);
      (query * d_q[b]).put_column_sums(in.gates().terms.from_start[warp_] + 16 * b);
      d_q[b] = d_q[b] * read;
    }
  }

  QDELTA_DEVICE void decay_to_end(const Stage& in, Block (&d_k)[4],
                                  Block (&d_v)[kBlocks / 2]) const {
    LinearGates& gates = in.gates();
    Block terms{};
#pragma unroll
    for (int b = 0; b < 4; ++b) d_k[b] = d_k[b] * Block::by_column(gates.write + 16 * b);
#pragma unroll
    for (int b = 0; b < kBlocks / 2; ++b) {
      d_v[b] = d_v[b] * Block::by_row(gates.write + row());
      const Block value = in.v().load(row(), column() + 16 * b).widened();
#pragma unroll
      for (int e = 0; e < 8; ++e) terms[e & 2] += value[e] * d_v[b][e];
    }
    terms.put_row_sums(gates.terms.to_end[side()] + row());
  }

  QDELTA_DEVICE void add_pair_terms(const Stage& in, Block (&d_q)[4], Block (&d_k)[4],
                                    Block (&d_v)[kBlocks / 2]) {
    using warpgroup::multiply_tiles;
    warpgroup::fence(d_q, d_k, d_v);
#pragma unroll
    for (int token = 0; token < kChunk; token += 16) {
      multiply_tiles<Over::rows, Over::columns>(d_q, in.k(side()), in.d_pairs(), token);
      multiply_tiles<Over::rows, Over::rows>(d_k, in.q(side()), in.d_pairs(), token);
      multiply_tiles<Over::rows, Over::rows>(d_v, in.pairs(), in.d_out(), token, true, column());
    }
    warpgroup::commit();
    warpgroup::wait(d_q, d_k, d_v, state_);
  }

  unsigned warp_;
};

}  // namespace qdelta::detail::gpu
