// The gradient of a gate that all heads share.
#pragma once

#include "qdelta/core/problem.hpp"
#include "qdelta/core/tensor.hpp"

namespace qdelta::detail::cpu {

/// Threads would meet in a [B, T, 1] gradient, so each head gets a place of its own first.
class SharedGateGradient {
 public:
  /// Points `gradient` at a buffer with one entry for each head, if it needs one.
  SharedGateGradient(MutableView& gradient, const Shape& shape) {
    if (!gradient || gradient.shape[2] == shape.value_heads) return;
    target_ = gradient;
    by_head_ = Tensor({shape.batch, shape.tokens, shape.value_heads}, DType::f64);
    gradient = by_head_;
  }

  /// Sums over the heads, into the caller's tensor.
  void finish() const {
    const View from = by_head_;
    for (Index row = 0; row < from.shape[0]; ++row) {
      for (Index token = 0; token < from.shape[1]; ++token) {
        double total = 0;
        for (Index head = 0; head < from.shape[2]; ++head) total += from.get(row, token, head);
        target_.set(total, row, token);
      }
    }
  }

 private:
  MutableView target_;
  Tensor by_head_;
};

}  // namespace qdelta::detail::cpu
