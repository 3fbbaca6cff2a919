// Which calls the decode kernel takes, and the short form in which it gets them.
#pragma once

#include "qdelta/core/overlap.hpp"
#include "qdelta/cuda/common/sequences.cuh"
#include "qdelta/cuda/recurrent/register_state.cuh"

namespace qdelta::detail::gpu {

/// A tensor whose offsets fit in 32 bits, up to its head axis. Null if absent.
struct CompactView {
  const void* data;
  int row, token, head;
  DType dtype;

  static CompactView of(const View& tensor) {
    const Dims& s = tensor.strides;
    return {tensor ? tensor.data : nullptr, int(s[0]), int(s[1]), int(s[2]), tensor.dtype};
  }
  /// Of one number or vector for each head.
  static CompactView by_head(const View& tensor) {
    return {tensor ? tensor.data : nullptr, 0, 0, int(tensor.strides[0]), tensor.dtype};
  }

  [[nodiscard]] QDELTA_DEVICE int offset(int n, int t, int h) const {
    return n * row + t * token + h * head;
  }
  [[nodiscard]] QDELTA_DEVICE Bits number(int n, int t, int h) const {
    return data != nullptr ? fetch(data, dtype, offset(n, t, h)) : 0;
  }
  template <class T>
  [[nodiscard]] QDELTA_DEVICE const T* vector_at(int n, int t, int h) const {
    return static_cast<const T*>(data) + offset(n, t, h);
  }
};

/// A pool of f32 states. `stride` is that of the axis that is not contiguous.
struct Pool {
  float* data;
  Index slot;
  int head, stride;

  static Pool of(const View& states, bool keys_contiguous) {
    const Dims& s = states.strides;
    return {states ? static_cast<float*>(const_cast<void*>(states.data)) : nullptr, s[0], int(s[1]),
            int(s[keys_contiguous ? 3 : 2])};
  }
};

struct DecodeCall {
  Bounds bounds;
  Routing routing;
  Pool initial, final;
  CompactView q, k, v, out, g, beta, lambda, a_log, dt_bias;
  GateForm g_form, beta_form, lambda_form;
  bool l2norm, erases, tiled;
  int key_dim, value_dim;
  unsigned divisor, reciprocal;  ///< what turns a value head into a key head, and 2³¹ over that
  float scale, beta_max;

  [[nodiscard]] QDELTA_DEVICE int key_head(unsigned head) const {
    const unsigned quotient = __umulhi(2 * head, reciprocal);
    return static_cast<int>(tiled ? head - quotient * divisor : quotient);
  }
};

inline bool keys_are_contiguous(const View& states) { return states && states.strides[3] != 1; }

inline bool can_decode(const Problem& p) {
  const Shape& s = p.shape;
  const auto near = [](const View& v) {
    return v.size() == 0 || byte_range(v).length < Index{1} << 31;
  };
  const auto vectors = [&](const View& v) {
    return v.dtype == p.v.dtype && v.strides[3] == 1 && has_aligned_vectors(v) && near(v);
  };
  const auto pool = [&](const View& v) {
    return v.size() == 0 ||
           (v.dtype == DType::f32 && has_aligned_vectors(v) && near(v.slice(0, 0, 1)));
  };
  const auto gate = [&](const Gate& g) {
    return near(g.values) && near(g.a_log) && near(g.dt_bias);
  };
  const bool one_layout =
      !p.initial || !p.final || keys_are_contiguous(p.initial) == keys_are_contiguous(p.final);
  const bool sizes = s.key_dim <= kMaxDecodeKeys && s.key_dim % 4 == 0 &&
                     s.value_dim % kWarpColumns == 0 && s.query_heads == s.key_heads &&
                     s.value_heads < 1 << 15 && s.sequences < 1 << 16;
  return size_of(p.v.dtype) == 2 && sizes && one_layout && p.decay != Decay::per_key && !p.x &&
         !p.snapshots && vectors(p.q) && vectors(p.k) && vectors(p.v) && vectors(p.out) &&
         pool(p.initial) && pool(p.final) && gate(p.log_decay) && gate(p.beta) && gate(p.lambda);
}

inline DecodeCall describe_decode(const Problem& p, const Routing& routing, bool keys_contiguous) {
  const Shape& s = p.shape;
  const bool tiled = p.head_map == HeadMap::tiled;
  const auto divisor = static_cast<unsigned>(tiled ? s.key_heads : s.value_heads / s.key_heads);
  return {.bounds = Bounds(p),
          .routing = routing,
          .initial = Pool::of(p.initial, keys_contiguous),
          .final = Pool::of(p.final, keys_contiguous),
          .q = CompactView::of(p.q),
          .k = CompactView::of(p.k),
          .v = CompactView::of(p.v),
          .out = CompactView::of(p.out),
          .g = CompactView::of(p.log_decay.values),
          .beta = CompactView::of(p.beta.values),
          .lambda = CompactView::of(p.lambda.values),
          .a_log = CompactView::by_head(p.log_decay.a_log),
          .dt_bias = CompactView::by_head(p.log_decay.dt_bias),
          .g_form = p.log_decay.form,
          .beta_form = p.beta.form,
          .lambda_form = p.lambda.form,
          .l2norm = p.l2norm,
          .erases = p.x_kind != XKind::none,
          .tiled = tiled,

          .key_dim = static_cast<int>(s.key_dim),
          .value_dim = static_cast<int>(s.value_dim),
          .divisor = divisor,
          .reciprocal = (1U << 31) / divisor + 1,
          .scale = static_cast<float>(p.scale),
          .beta_max = static_cast<float>(p.beta.ceiling)};
}

}  // namespace qdelta::detail::gpu
