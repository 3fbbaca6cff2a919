// The gradient of a gate that all heads share.
#pragma once

#include <cstddef>

#include "qdelta/core/problem.hpp"

namespace qdelta::detail::cpu {

/// Threads would meet in a [B, T, 1] gradient, so each head gets a place of its own first.
class SharedGateGradient {
 public:
  SharedGateGradient(const MutableView& gradient, const Shape& shape) : by_head_(gradient) {
    if (!gradient || gradient.shape[2] == shape.value_heads) return;
    target_ = gradient;
    by_head_ = view(static_cast<double*>(nullptr), {shape.batch, shape.tokens, shape.value_heads});
  }

  /// 0 if the gate has an entry for each head already.
  [[nodiscard]] Index bytes() const {
    return target_ ? by_head_.size() * Index{sizeof(double)} : 0;
  }
  void set_memory(std::byte* memory) {
    if (target_) by_head_.data = memory;
  }

  /// Where the kernels write.
  [[nodiscard]] const MutableView& by_head() const { return by_head_; }

  /// Into the caller's tensor.
  void sum_heads(const Sequence& sequence) const {
    for (Index token = sequence.begin; target_ && token < sequence.end; ++token) {
      double total = 0;
      for (Index head = 0; head < by_head_.shape[2]; ++head) {
        total += by_head_.get(sequence.row, token, head);
      }
      target_.set(total, sequence.row, token);
    }
  }

 private:
  MutableView target_;
  MutableView by_head_;
};

}  // namespace qdelta::detail::cpu
