// Token loops and chunk steps that each get one thing wrong.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "qdelta/check/detail/hypothesis.hpp"
#include "qdelta/reference/transposed_gram.hpp"

namespace qdelta::detail::checker {

enum class Stage : std::uint8_t { decay, predict, write, read, round_to_bf16, round_to_f16 };

/// The token loop with its stages in any order. The right one is decay, predict, write, read.
inline Algorithm in_order(const std::vector<Stage>& stages) {
  return [stages](const Head& head, Mat& state) {
    Mat out(head.length(), state.cols());
    Mat z;
    for (Index t = 0; t < head.length(); ++t) {
      for (const Stage stage : stages) {
        switch (stage) {
          case Stage::decay: state = head.alpha.row(t).asDiagonal() * state; break;
          case Stage::predict: z = head.beta(t) * (head.v.row(t) - head.x.row(t) * state); break;
          case Stage::write: state.noalias() += head.k.row(t).transpose() * z.row(0); break;
          case Stage::read: out.row(t) = head.scale * (head.q.row(t) * state); break;
          case Stage::round_to_bf16: state = rounded(state, bits_of(DType::bf16)); break;
          case Stage::round_to_f16: state = rounded(state, bits_of(DType::f16)); break;
        }
      }
    }
    return out;
  };
}

/// `step` on each run of `size` tokens.
inline Algorithm in_chunks(Index size, Algorithm step) {
  return [size, step = std::move(step)](const Head& head, Mat& state) {
    return by_chunks(head, size, [&](const Head& part) { return step(part, state); });
  };
}

using Chunk = reference::Chunk<double>;

/// The chunk equations, with their matrices altered.
inline Algorithm altered(const std::function<void(Chunk&, const Head&)>& alter) {
  return [alter](const Head& part, Mat& state) {
    Chunk matrices = reference::chunk_matrices(part);
    alter(matrices, part);
    return reference::chunk_step(part, matrices, state);
  };
}

inline Algorithm transposed_gram_step() {
  return altered([](Chunk& c, const Head& part) { c.a = transposed_gram(part); });
}

/// The chosen matrices are taken as if there were no decay.
inline Algorithm without_ratios(const std::vector<Mat Chunk::*>& matrices) {
  return altered([matrices](Chunk& c, Head part) {
    part.alpha.setOnes();
    const Chunk undecayed = reference::chunk_matrices(part);
    for (const auto matrix : matrices) c.*matrix = undecayed.*matrix;
  });
}

/// `step`, but the output has Q̄ Sᵀ for Q̄ S.
inline Algorithm reading_transpose(Algorithm step) {
  return [step = std::move(step)](const Head& part, Mat& state) {
    const Mat excess = reference::chunk_matrices(part).q_bar * Mat(state.transpose() - state);
    return Mat(step(part, state) + part.scale * excess);
  };
}

inline Algorithm forgetting_between_chunks(Index size) {
  return [size](const Head& head, Mat& state) {
    bool first = true;
    return by_chunks(head, size, [&](const Head& part) {
      if (!std::exchange(first, false)) state.setZero();
      return reference::recurrent(part, state);
    });
  };
}

/// The state skips a partial chunk, whose outputs are either zero or right.
inline Algorithm dropping_tail(Index size, bool with_outputs) {
  return in_chunks(size, [=](const Head& part, Mat& state) {
    if (part.length() == size) return reference::recurrent(part, state);
    Mat spare = state;
    Mat out = reference::recurrent(part, spare);
    if (with_outputs) out.setZero();
    return out;
  });
}

inline Algorithm rounding_state_after(DType type) {
  return [type](const Head& part, Mat& state) {
    Mat out = reference::recurrent(part, state);
    state = rounded(state, bits_of(type));
    return out;
  };
}

}  // namespace qdelta::detail::checker
