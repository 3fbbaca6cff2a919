// Token loops that each get one thing wrong.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "qdelta/check/detail/hypothesis.hpp"
#include "qdelta/reference/by_chunks.hpp"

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

/// The final state is the one that enters the last run of `size` tokens.
inline Algorithm storing_early(Index size) {
  return [size](const Head& head, Mat& state) {
    Mat running = state;
    return by_chunks(head, size, [&](const Head& part) {
      state = running;
      return reference::recurrent(part, running);
    });
  };
}

inline Algorithm rounding_state_after(DType type) {
  return [type](const Head& part, Mat& state) {
    Mat out = reference::recurrent(part, state);
    state = rounded(state, bits_of(type));
    return out;
  };
}

}  // namespace qdelta::detail::checker
