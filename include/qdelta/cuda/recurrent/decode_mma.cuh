// The token loop for a few tokens in each sequence, as speculative and deferred decoding make.
// Tensor cores read the state for eight tokens at once, the recurrence runs on what they have read,
// and one more product updates the state. So eight tokens cost little more than one.
//
// The products are TF32, which holds 16-bit vectors exactly. The state and z enter as two halves,
// so results are as accurate as those of the f32 loop.
#pragma once

#include <bit>

#include "qdelta/cuda/recurrent/decode_launch.cuh"
#include "qdelta/cuda/recurrent/token.cuh"
#include "qdelta/cuda/tile/fragment.cuh"

namespace qdelta::detail::gpu {

/// A warp holds 16 columns of S at a time, transposed, in accumulators. Rows r and r + 8 of an
/// accumulator are columns 2r and 2r + 1. Sums over keys may run in any order, so each lane takes
/// runs of neighbouring keys that fill one load.
template <class T, class Stored, bool kKeysContiguous>
class MmaDecoder {
 public:
  static constexpr int kWarps = kKeysContiguous ? kDecodeMmaWarpsVk : kDecodeMmaWarpsKv;
  static constexpr int kMostGroups = kKeysContiguous ? kDecodeMmaGroupsVk : kDecodeMmaGroupsKv;
  static constexpr int kBlocksPerSm = kDecodeMmaSmWarps / kWarps;

  QDELTA_DEVICE static int columns(const DecodeCall& call) { return call.warp_columns; }

  QDELTA_DEVICE MmaDecoder(const DecodeCall& call, int head, int first_column)
      : c_(call), head_(head), column_(first_column + 2 * own_token()) {}

  QDELTA_DEVICE void run(const DecodeSequence& sequence) {
    const int first = column_;
    const int last = kMostGroups == 1 ? first + 1 : min(first + c_.warp_columns, c_.value_dim);
    // What does not depend on the state serves all columns, if the tokens are one group.
    const bool one_group = sequence.end - sequence.begin <= kTokens;
    TokenGroup tokens;
#pragma unroll 1
    for (; column_ < last; column_ += kWarpColumns) {
      const bool reuse = one_group && column_ > first;
      // The first tokens' inputs and the state are in flight together.
      if (sequence.begin < sequence.end) fetch(tokens, sequence, sequence.begin, reuse);
      load_state(sequence.initial, column_ + kWarpColumns < last);
      if (sequence.begin == sequence.end && sequence.final >= 0) store_state(sequence.final);
      run_tokens(tokens, sequence, reuse);
    }
  }

 private:
  static constexpr int kTokens = 8;
  static constexpr int kPairs = kMaxDecodeKeys / 8;  ///< of keys, in a lane
  static constexpr int kPairsInRun = kKeysContiguous ? 8 / sizeof(Stored) : 4;

  /// The token whose vectors and gates this lane loads.
  QDELTA_DEVICE static int own_token() { return lane_id() / 4; }
  /// The two tokens whose products this lane gets.
  QDELTA_DEVICE static int result_token(int i) { return lane_id() % 4 * 2 + i; }
  QDELTA_DEVICE static int key(int pair) {
    return 2 * (pair / kPairsInRun * 4 * kPairsInRun + lane_id() % 4 * kPairsInRun +
                pair % kPairsInRun);
  }
  [[nodiscard]] QDELTA_DEVICE bool has(int pair) const { return key(pair) < c_.key_dim; }

  /// The elements of S that lie side by side: a run of keys, or the lane's two columns.
  static constexpr int kVectorSize = kKeysContiguous ? 2 * kPairsInRun : 2;
  using StateVector = AlignedVector<Stored, kVectorSize>;
  static constexpr int kVectors = 4 * kPairs / kVectorSize;

  /// Element i of vector v.
  QDELTA_DEVICE float& element(int v, int i) {
    if constexpr (kKeysContiguous) return state_[v / 2 * kPairsInRun + i / 2][v % 2 * 2 + i % 2];
    return state_[v / 2][2 * i + v % 2];
  }
  template <class Visit>
  QDELTA_DEVICE void for_each_vector(const Pool& pool, Index slot, Visit visit) const {
    Stored* const first = pool.at<Stored, kKeysContiguous>(slot, head_, key(0), column_);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int pair = kKeysContiguous ? v / 2 * kPairsInRun : v / 2;
      const int keys = key(pair) - key(0);
      const int offset =
          kKeysContiguous ? keys + v % 2 * pool.stride : (keys + v % 2) * pool.stride;
      if (has(pair)) visit(v, *reinterpret_cast<StateVector*>(first + offset));
    }
  }

  /// Zeros for a negative slot.
  QDELTA_DEVICE void load_state(Index slot, bool more_columns) {
    StateVector stored[kVectors] = {};
    if (slot >= 0) {
      for_each_vector(c_.initial.not_hoisted(), slot,
                      [&](int v, const StateVector& from) { stored[v] = from; });
      const int next = column_ - 2 * own_token() + kWarpColumns;
      if (more_columns) c_.prefetch_state<Stored, kKeysContiguous>(slot, head_, next);
    }
#pragma unroll
    for (int e = 0; e < 4 * kPairs; ++e) {
      element(e / kVectorSize, e % kVectorSize) = stored[e / kVectorSize][e % kVectorSize];
    }
  }

  QDELTA_DEVICE void store_state(Index slot) {
    for_each_vector(c_.final.not_hoisted(), slot, [&](int v, StateVector& to) {
      to = StateVector::of([&](int i) { return element(v, i); });
    });
  }

  QDELTA_DEVICE void load_vector(const CompactView& from, int row, int t,
                                 Word (&pairs)[kPairs]) const {
    using Run = AlignedVector<T, 2 * kPairsInRun>;
    const T* const vector = from.vector_at<T>(row, t, c_.key_head(head_));
#pragma unroll
    for (int pair = 0; pair < kPairs; pair += kPairsInRun) {
      const Run run = has(pair) ? *reinterpret_cast<const Run*>(vector + key(pair)) : Run{};
#pragma unroll
      for (int i = 0; i < kPairsInRun; ++i) pairs[pair + i] = run.words[i];
    }
  }

  /// With the raw vectors, a token adds k wᵀ to the state, where
  /// w = v_weight v − k_weight S'ᵀk − q_weight S'ᵀq. Its output is out_weight Sᵀq.
  struct Weights {
    float v_weight, k_weight, q_weight, out_weight;
  };

  /// Up to eight tokens.
  struct TokenGroup {
    Word q[kPairs], k[kPairs];  ///< of `own_token()`, as are the gates
    GateBits gate_bits;
    Word v[2];  ///< the lane's two columns, for each `result_token`

    // These follow from the vectors and gates.
    float g;
    float kk[2], kq[2];  ///< k of `own_token()` times k, or q, of each `result_token`
    Weights weights[2];  ///< of each `result_token`
  };

  /// The tokens from `begin` on. The last of the sequence stands in for those past its end.
  QDELTA_DEVICE void fetch(TokenGroup& to, const DecodeSequence& sequence, int begin,
                           bool only_values) const {
    const auto token = [&](int i) { return min(begin + i, sequence.end - 1); };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const T* values = c_.v.vector_at<T>(sequence.row, token(result_token(i)), head_);
      to.v[i] = *reinterpret_cast<const Word*>(values + column_);
    }
    if (only_values) return;
    load_vector(c_.q, sequence.row, token(own_token()), to.q);
    load_vector(c_.k, sequence.row, token(own_token()), to.k);
    to.gate_bits = c_.fetch_gates(sequence.row, token(own_token()), head_);
  }

  /// The Gram matrices and the weights.
  QDELTA_DEVICE void prepare(TokenGroup& tokens) const {
    float by_k[4] = {}, by_q[4] = {};  // [K; Q] Kᵀ and [K; Q] Qᵀ
#pragma unroll
    for (int pair = 0; pair < kPairs; pair += 2) {
      const Word both[] = {tokens.k[pair], tokens.q[pair], tokens.k[pair + 1], tokens.q[pair + 1]};
      ptx::mma<T>(by_k, both, both[0], both[2]);
      ptx::mma<T>(by_q, both, both[1], both[3]);
    }
    const auto norm = [&](float even, float odd) {
      const int diagonal = 4 * own_token() + own_token() / 2;
      const float squares = __shfl_sync(kAllLanes, own_token() % 2 == 0 ? even : odd, diagonal);
      return c_.l2norm ? inverse_norm(squares) : 1;
    };
    const float k_norm = norm(by_k[0], by_k[1]);
    const float q_norm = norm(by_q[2], by_q[3]);
    const auto [g, beta, lambda] = c_.gates(tokens.gate_bits);
    const float write = beta * k_norm;
    tokens.g = g;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto of_result = [&](float own) {
        return __shfl_sync(kAllLanes, own, 4 * result_token(i));
      };
      tokens.kk[i] = by_k[i];
      tokens.kq[i] = by_q[i];
      tokens.weights[i] = {of_result(write), of_result(write * k_norm),
                           of_result(write * lambda * q_norm), of_result(c_.scale * q_norm)};
    }
  }

  QDELTA_DEVICE void run_tokens(TokenGroup& tokens, const DecodeSequence& sequence, bool prepared) {
#pragma unroll 1
    for (int begin = sequence.begin; begin < sequence.end;) {
      // The last group updates the state only as far as it is stored. Any other has to update it
      // fully, so it ends where the state is stored.
      const int left = sequence.end - begin;
      const int to_commit = sequence.committed - begin;
      const int count = min(left > kTokens && to_commit > 0 ? to_commit : left, kTokens);
      const int kept = left > kTokens ? count : to_commit;
      if (!prepared) prepare(tokens);
      step(tokens, sequence.row, begin, begin + count, kept);
      if (kept > 0 && kept == to_commit && sequence.final >= 0) store_state(sequence.final);
      begin += count;
      if (begin < sequence.end) fetch(tokens, sequence, begin, false);
    }
  }

  /// An accumulator as the left operand of a TF32 product, in two halves.
  struct SplitOperand {
    Word high[4], low[4];

    QDELTA_DEVICE explicit SplitOperand(const float (&c)[4]) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float value = c[e / 2 + e % 2 * 2];
        high[e] = bits_as<Word>(value) & kTf32Bits;
        low[e] = bits_as<Word>(value - bits_as<float>(high[e]));
      }
    }

    /// c += this · b, where the lane's two elements of b are a pair of 16-bit numbers.
    QDELTA_DEVICE void multiply_add(float (&c)[4], Word pair) const {
      ptx::fence_operand(pair);  // or all pairs would be unpacked ahead, into twice the registers
      const auto b0 = bits_as<Word>(unpack<T>(pair, 0));
      const auto b1 = bits_as<Word>(unpack<T>(pair, 1));
      ptx::mma<float>(c, low, b0, b1);
      ptx::mma<float>(c, high, b0, b1);
    }
  };

  /// Sᵀk and Sᵀq. Element 2c + i is for the lane's column c and `result_token(i)`.
  struct Reads {
    float sk[4], sq[4];
  };

  [[nodiscard]] QDELTA_DEVICE Reads read_state(const TokenGroup& tokens) const {
    constexpr int kChain = 4;  // tensor cores truncate as they accumulate, so their sums stay short
    Reads total{};
#pragma unroll
    for (int first = 0; first < kPairs; first += kChain) {
      Reads part{};
#pragma unroll
      for (int pair = first; pair < first + kChain; ++pair) {
        const SplitOperand s(state_[pair]);
        s.multiply_add(part.sk, tokens.k[pair]);
        s.multiply_add(part.sq, tokens.q[pair]);
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) total.sk[e] += part.sk[e], total.sq[e] += part.sq[e];
    }
    return total;
  }

  /// The outputs of tokens [begin, end), and the state after the first `kept` of them.
  QDELTA_DEVICE void step(const TokenGroup& tokens, int row, int begin, int end, int kept) {
    Reads p = read_state(tokens);
    const auto& weights = tokens.weights;
    // At token j, `sk` and `sq` become Sᵀk and Sᵀq of the state after j, for j and all later
    // tokens.
    float writes[4] = {};  // w, decayed until the last token that is kept
    float log_decay = 0;
#pragma unroll
    for (int j = 0; j < kTokens; ++j) {
      if (begin + j == end) break;
      const auto of_token_j = [&](float own) {
        return __shfl_sync(kAllLanes, own, 4 * j + lane_id() % 4);
      };
      const float g = of_token_j(tokens.g);
      const float alpha = __expf(g);
      const float kk[] = {of_token_j(tokens.kk[0]), of_token_j(tokens.kk[1])};
      const float kq[] = {of_token_j(tokens.kq[0]), of_token_j(tokens.kq[1])};
      if (j < kept) log_decay += g;
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        const Weights& weight = weights[j % 2];
        float predicted = c_.erases ? weight.k_weight * p.sk[2 * column + j % 2] : 0;
        if (c_.lambda.data != nullptr) predicted += weight.q_weight * p.sq[2 * column + j % 2];
        const float w = __shfl_sync(
            kAllLanes, weight.v_weight * unpack<T>(tokens.v[j % 2], column) - alpha * predicted,
            j / 2, 4);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int e = 2 * column + i;
          if (result_token(i) >= j) {
            p.sk[e] = alpha * p.sk[e] + kk[i] * w;
            p.sq[e] = alpha * p.sq[e] + kq[i] * w;
          }
          if (j < kept && result_token(i) <= j)
            writes[e] = result_token(i) == j ? w : alpha * writes[e];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (begin + result_token(i) >= end) continue;
      auto* out = const_cast<T*>(c_.out.vector_at<T>(row, begin + result_token(i), head_));
      *reinterpret_cast<Word*>(out + column_) =
          pack<T>(weights[i].out_weight * p.sq[i], weights[i].out_weight * p.sq[2 + i]);
    }
    if (kept > 0) update(tokens.k, writes, kept, Alpha(log_decay));
  }

  /// Sᵀ ← α Sᵀ + Wᵀ K. Tokens that are not kept may hold NaN, so their keys are replaced by zeros.
  QDELTA_DEVICE void update(const Word (&k)[kPairs], const float (&writes)[4], int kept,
                            Alpha alpha) {
    const SplitOperand w(writes);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      float added[4] = {};
      w.multiply_add(added, ptx::movmatrix_trans(own_token() < kept ? k[pair] : 0));
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        float& s = state_[pair][e];
        s = fmaf(s, alpha.keep, fmaf(s, alpha.change, added[e]));
      }
    }
  }

  const DecodeCall& c_;
  int head_, column_;
  float state_[kPairs][4] = {};  ///< element 2c + i is column c at key i of the pair
};

template <class T>
void launch_decode_mma(const Queue& queue, const Problem& p, const Routing& routing) {
  // Warps take more columns as long as that leaves enough of them for several waves.
  const Index groups = p.shape.sequences * p.shape.value_heads * column_groups(p.shape);
  const Index waves = groups / (queue.gpu.multiprocessors * kDecodeMmaSmWarps);
  with_state_layout<T>(p, [&]<class Stored, bool kKeysContiguous>() {
    using Decoder = MmaDecoder<T, Stored, kKeysContiguous>;
    const auto each =
        std::bit_floor(static_cast<unsigned>(clamped(waves / 4, 1, Decoder::kMostGroups)));
    launch_decoder<Decoder>(queue, p, routing, static_cast<int>(each) * kWarpColumns);
  });
}

}  // namespace qdelta::detail::gpu
