// Each rule as its own paper prints it, for one head. They share nothing with the one recurrence.
#pragma once

#include <cmath>

#include "qdelta/core/tensor.hpp"

namespace qdelta::test::textbook {

// Each has a token to a row, takes the K × V state over every token, and writes the outputs.

inline double read(const View& state, const View& keys, Index t, Index column) {
  double sum = 0;
  for (Index i = 0; i < state.shape[0]; ++i) sum += state.get(i, column) * keys.get(t, i);
  return sum;
}

/// S = γ S + k vᵀ,  o = scale · Sᵀq
inline void retention(const View& q, const View& k, const View& v, double gamma, double scale,
                      const MutableView& state, const MutableView& out) {
  for (Index t = 0; t < v.shape[0]; ++t) {
    for (Index j = 0; j < v.shape[1]; ++j) {
      for (Index i = 0; i < k.shape[1]; ++i) {
        state.set(gamma * state.get(i, j) + k.get(t, i) * v.get(t, j), i, j);
      }
      out.set(scale * read(state, q, t, j), t, j);
    }
  }
}

/// S = (Diag(exp w) + b aᵀ) S + k vᵀ,  o = scale · Sᵀq
inline void dplr(const View& q, const View& k, const View& v, const View& a, const View& b,
                 const View& w, double scale, const MutableView& state, const MutableView& out) {
  for (Index t = 0; t < v.shape[0]; ++t) {
    for (Index j = 0; j < v.shape[1]; ++j) {
      const double along_a = read(state, a, t, j);
      for (Index i = 0; i < k.shape[1]; ++i) {
        const double kept = std::exp(w.get(t, i)) * state.get(i, j) + b.get(t, i) * along_a;
        state.set(kept + k.get(t, i) * v.get(t, j), i, j);
      }
      out.set(scale * read(state, q, t, j), t, j);
    }
  }
}

/// h = exp(Δ A) h + Δ B x,  y = Cᵀh + D x, for one channel. Its state h is a vector.
template <class Rate>
void selective_scan(const View& x, const View& dt, const Rate& a, const View& b, const View& c,
                    double d, const MutableView& h, const MutableView& y) {
  for (Index t = 0; t < x.shape[0]; ++t) {
    double sum = d * x.get(t);
    for (Index n = 0; n < h.shape[0]; ++n) {
      h.set(std::exp(dt.get(t) * a(n)) * h.get(n) + dt.get(t) * b.get(t, n) * x.get(t), n);
      sum += c.get(t, n) * h.get(n);
    }
    y.set(sum, t);
  }
}

}  // namespace qdelta::test::textbook
