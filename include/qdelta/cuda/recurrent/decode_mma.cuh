// The token loop for a few tokens in each sequence, as speculative and deferred decoding make.
// Tensor cores read the state for eight tokens at once, the recurrence runs on what they have read,
// and one more product updates the state. So eight tokens cost little more than one.
//
// The products are TF32, which holds 16-bit vectors exactly. The state and z enter as two halves,
// so results are as accurate as those of the f32 loop.
#pragma once

#include "qdelta/cuda/recurrent/decode_launch.cuh"
#include "qdelta/cuda/recurrent/token.cuh"
#include "qdelta/cuda/tile/fragment.cuh"

namespace qdelta::detail::gpu {

/// A warp has 16 columns of S, transposed, in accumulators. Rows r and r + 8 of an accumulator
/// hold columns 2r and 2r + 1. Sums over keys may run in any order, so each lane takes runs of
/// neighbouring keys that fill one load.
template <class T, class Stored, bool kKeysContiguous>
class MmaDecoder {
 public:
  static constexpr int kColumns = kWarpColumns;
  static constexpr int kWarps = kDecodeMmaWarps;
  static constexpr int kBlocksPerSm = 12 / kWarps;

  QDELTA_DEVICE MmaDecoder(const DecodeCall& call, int head, int first_column)
      : c_(call), head_(head), column_(first_column + 2 * own_token()) {}

  QDELTA_DEVICE void run(const DecodeSequence& sequence) {
    if (sequence.initial >= 0) load_state(sequence.initial);
#pragma unroll 1
    for (int begin = sequence.begin;;) {
      // The last group updates the state only as far as it is stored. Any other has to update it
      // fully, so it ends where the state is stored.
      const bool last = sequence.end - begin <= kTokens;
      const int to_commit = sequence.committed - begin;
      const int count =
          last ? sequence.end - begin : (to_commit > 0 ? min(to_commit, kTokens) : kTokens);
      const int kept = last ? max(to_commit, 0) : count;
      if (count > 0) step(sequence.row, begin, begin + count, kept);
      if (sequence.final >= 0 && kept == to_commit && (kept > 0 || count == 0))
        store_state(sequence.final);
      if (last) return;
      begin += count;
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

  template <class Element, int kCount>
  struct alignas(kCount * sizeof(Element)) Vector {
    Element at[kCount];
  };
  /// The elements of S that lie side by side: a run of keys, or the lane's two columns.
  using StateVector = Vector<Stored, kKeysContiguous ? 2 * kPairsInRun : 2>;
  static constexpr int kVectorSize = sizeof(StateVector) / sizeof(Stored);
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

  QDELTA_DEVICE void load_state(Index slot) {
    StateVector stored[kVectors] = {};
    for_each_vector(c_.initial, slot, [&](int v, const StateVector& from) { stored[v] = from; });
#pragma unroll
    for (int e = 0; e < 4 * kPairs; ++e) {
      element(e / kVectorSize, e % kVectorSize) =
          static_cast<float>(stored[e / kVectorSize].at[e % kVectorSize]);
    }
  }

  QDELTA_DEVICE void store_state(Index slot) {
    for_each_vector(c_.final.not_hoisted(), slot, [&](int v, StateVector& to) {
      StateVector stored;
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) stored.at[i] = static_cast<Stored>(element(v, i));
      to = stored;
    });
  }

  QDELTA_DEVICE void load_vector(const CompactView& from, int row, int t,
                                 Word (&pairs)[kPairs]) const {
    using Run = Vector<Word, kPairsInRun>;
    const T* const vector = from.vector_at<T>(row, t, c_.key_head(head_));
#pragma unroll
    for (int pair = 0; pair < kPairs; pair += kPairsInRun) {
      const Run run = has(pair) ? *reinterpret_cast<const Run*>(vector + key(pair)) : Run{};
#pragma unroll
      for (int i = 0; i < kPairsInRun; ++i) pairs[pair + i] = run.at[i];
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
      const auto b0 = bits_as<Word>(unpack<T>(pair, 0));
      const auto b1 = bits_as<Word>(unpack<T>(pair, 1));
      ptx::mma<float>(c, low, b0, b1);
      ptx::mma<float>(c, high, b0, b1);
    }
  };

  /// Of the raw vectors. Element 2c + i of `sk` and `sq` is for the lane's column c and
  /// `result_token(i)`. Element i of `kk` and `kq`, and 2 + i of `kq`, pair the k, k and q of
  /// `own_token()` with the k, q and q of `result_token(i)`.
  struct Products {
    float sk[4], sq[4], kk[4], kq[4];
  };

  [[nodiscard]] QDELTA_DEVICE Products multiply(const Word (&q)[kPairs],
                                                const Word (&k)[kPairs]) const {
    Products p{};
#pragma unroll
    for (int pair = 0; pair < kPairs; pair += 2) {
      const Word both[] = {k[pair], q[pair], k[pair + 1], q[pair + 1]};
      ptx::mma<T>(p.kk, both, k[pair], k[pair + 1]);
      ptx::mma<T>(p.kq, both, q[pair], q[pair + 1]);
      // Tensor cores truncate as they accumulate, so long sums are left to ordinary additions.
      float sk[4] = {}, sq[4] = {};
#pragma unroll
      for (int i = pair; i < pair + 2; ++i) {
        const SplitOperand s(state_[i]);
        s.multiply_add(sk, k[i]);
        s.multiply_add(sq, q[i]);
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) p.sk[e] += sk[e], p.sq[e] += sq[e];
    }
    return p;
  }

  /// With the raw vectors, a token adds k wᵀ to the state, for w = v_weight v − k_weight S'ᵀk −
  /// q_weight S'ᵀq, and its output is out_weight Sᵀq.
  struct Weights {
    float v_weight, k_weight, q_weight, out_weight;

    [[nodiscard]] QDELTA_DEVICE Weights of_token(int token) const {
      const auto get = [&](float own) { return __shfl_sync(kAllLanes, own, 4 * token); };
      return {get(v_weight), get(k_weight), get(q_weight), get(out_weight)};
    }
  };

  [[nodiscard]] QDELTA_DEVICE Weights own_weights(const Products& p, const HeadGates& gates) const {
    const auto norm = [&](float even, float odd) {
      const int diagonal = 4 * own_token() + own_token() / 2;
      const float squares = __shfl_sync(kAllLanes, own_token() % 2 == 0 ? even : odd, diagonal);
      return c_.l2norm ? inverse_norm(squares) : 1;
    };
    const float k_norm = norm(p.kk[0], p.kk[1]);
    const float q_norm = norm(p.kq[2], p.kq[3]);
    const float write = gates.beta * k_norm;
    return {write, write * k_norm, write * gates.lambda * q_norm, c_.scale * q_norm};
  }

  /// The outputs of tokens [begin, end), and the state after the first `kept` of them.
  QDELTA_DEVICE void step(int row, int begin, int end, int kept) {
    const int own = min(begin + own_token(), end - 1);
    Word q[kPairs], k[kPairs], v[2];
    load_vector(c_.q, row, own, q);
    load_vector(c_.k, row, own, k);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const T* values = c_.v.vector_at<T>(row, min(begin + result_token(i), end - 1), head_);
      v[i] = *reinterpret_cast<const Word*>(values + column_);
    }
    const HeadGates gates = c_.gates(row, own, head_);
    Products p = multiply(q, k);
    const Weights own_token_weights = own_weights(p, gates);
    const Weights weights[] = {own_token_weights.of_token(result_token(0)),
                               own_token_weights.of_token(result_token(1))};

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
      const float g = of_token_j(gates.g);
      const float alpha = __expf(g);
      const float kk[] = {of_token_j(p.kk[0]), of_token_j(p.kk[1])};
      const float kq[] = {of_token_j(p.kq[0]), of_token_j(p.kq[1])};
      if (j < kept) log_decay += g;
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        const Weights& weight = weights[j % 2];
        float predicted = c_.erases ? weight.k_weight * p.sk[2 * column + j % 2] : 0;
        if (c_.lambda.data != nullptr) predicted += weight.q_weight * p.sq[2 * column + j % 2];
        const float w = __shfl_sync(
            kAllLanes, weight.v_weight * unpack<T>(v[j % 2], column) - alpha * predicted, j / 2, 4);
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
    if (kept > 0) update(k, writes, kept, Alpha(log_decay));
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
  constexpr decltype(&launch_decode_mma<T>) kLaunches[2][2] = {
      {launch_decoder<MmaDecoder<T, float, false>>, launch_decoder<MmaDecoder<T, T, false>>},
      {launch_decoder<MmaDecoder<T, float, true>>, launch_decoder<MmaDecoder<T, T, true>>}};
  const View states = p.initial ? p.initial : View(p.final);
  kLaunches[keys_are_contiguous(p)][states.dtype != DType::f32](queue, p, routing);
}

}  // namespace qdelta::detail::gpu
