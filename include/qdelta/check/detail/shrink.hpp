// Cuts a failing case down for as long as it keeps failing.
#pragma once

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "qdelta/check/detail/plan.hpp"

namespace qdelta::detail::checker {

inline void cut(Tensor& tensor, int axis, Index begin, Index end) {
  if (tensor.shape().rank() > axis) tensor = Tensor(tensor.view().slice(axis, begin, end));
}

/// The tensors that start [B, T, H]. Here and below, a recording holds inputs and incoming
/// gradients only.
inline std::vector<Tensor*> token_tensors(Recording& r) {
  Case& c = r.inputs;
  return {&c.q, &c.k, &c.v, &c.log_decay, &c.beta, &c.lambda, &c.x, &r.incoming.out};
}

inline void cut_states(Recording& r, int axis, Index begin, Index end) {
  cut(r.inputs.initial_state, axis, begin, end);
  cut(r.incoming.final_state, axis, begin, end);
}

/// Tokens [begin, end) of every row. Packed sequences keep what they have of those.
inline Recording keep_tokens(Recording r, Index begin, Index end) {
  for (Tensor* tensor : token_tensors(r)) cut(*tensor, 1, begin, end);
  const MutableView bounds = r.inputs.cu_seqlens.view();
  for (Index n = 0; n < bounds.size(); ++n) {
    bounds.set(std::clamp(bounds.get<Index>(n), begin, end) - begin, n);
  }
  return r;
}

inline Recording keep_sequences(Recording r, Index begin, Index end) {
  cut_states(r, 0, begin, end);
  if (!r.inputs.cu_seqlens) {
    for (Tensor* tensor : token_tensors(r)) cut(*tensor, 0, begin, end);
    return r;
  }
  cut(r.inputs.cu_seqlens, 0, begin, end + 1);
  const View bounds = r.inputs.cu_seqlens;
  const auto first = bounds.get<Index>(0);
  const auto last = bounds.get<Index>(end - begin);
  return keep_tokens(std::move(r), first, last);
}

/// One output head, and the head of each input that serves it.
inline Recording keep_head(Recording r, Index head) {
  const Problem mapping{.head_map = r.inputs.head_map};
  const Shape s = r.inputs.shape();
  const Index value_head = mapping.shared_head(head, s.output_heads(), s.value_heads);
  for (Tensor* tensor : token_tensors(r)) {
    if (!*tensor) continue;
    const bool by_output = tensor == &r.inputs.q || tensor == &r.incoming.out;
    const Index own = by_output
                          ? mapping.shared_head(head, s.output_heads(), tensor->shape()[2])
                          : mapping.shared_head(value_head, s.value_heads, tensor->shape()[2]);
    cut(*tensor, 2, own, own + 1);
  }
  cut_states(r, 1, value_head, value_head + 1);
  return r;
}

inline Recording keep_dims(Recording r, Index key_dim, Index value_dim) {
  Case& c = r.inputs;
  for (Tensor* tensor : {&c.q, &c.k, &c.x, &c.log_decay}) cut(*tensor, 3, 0, key_dim);
  for (Tensor* tensor : {&c.v, &r.incoming.out}) cut(*tensor, 3, 0, value_dim);
  const bool key_first = c.state_layout == StateLayout::kv;
  cut_states(r, key_first ? 2 : 3, 0, key_dim);
  cut_states(r, key_first ? 3 : 2, 0, value_dim);
  return r;
}

class Shrinker {
 public:
  using Fails = std::function<bool(const Recording&)>;

  Shrinker(Recording failing, const Support& support, Fails fails)
      : best_(std::move(failing)), support_(support), fails_(std::move(fails)) {}

  /// The smallest case is also the last for which `fails` was true.
  void run() {
    for (bool smaller = true; smaller;) {
      smaller = false;
      for (const auto step : {&Shrinker::heads, &Shrinker::sequences, &Shrinker::tokens,
                              &Shrinker::dims, &Shrinker::extras}) {
        while ((this->*step)()) smaller = true;
      }
    }
  }

 private:
  [[nodiscard]] bool supported(const Case& c) const {
    const View bounds = c.cu_seqlens;
    for (Index n = 1; n < bounds.size(); ++n) {
      if (!allows_length(support_, bounds.get<Index>(n) - bounds.get<Index>(n - 1))) return false;
    }
    return bounds || allows_length(support_, c.shape().tokens);
  }

  bool attempt(Recording smaller) {
    if (!supported(smaller.inputs) || !fails_(smaller)) return false;
    best_ = std::move(smaller);
    return true;
  }

  bool heads() {
    const Index count = best_.inputs.shape().output_heads();
    for (Index head = 0; head < count && count > 1; ++head) {
      if (attempt(keep_head(best_, head))) return true;
    }
    return false;
  }

  bool sequences() {
    const Index count = best_.inputs.shape().sequences;
    const auto attempt_some = [&](Index begin, Index end) {
      Recording part = keep_sequences(best_, begin, end);
      return part.inputs.shape().tokens > 0 && attempt(std::move(part));
    };
    return count > 1 && (attempt_some(0, count - 1) || attempt_some(1, count));
  }

  /// Takes tokens off either end: half of them, then a quarter, and so on.
  bool tokens() {
    const Index count = best_.inputs.shape().tokens;
    for (const Index length : support_.lengths) {
      if (length < count && attempt(keep_tokens(best_, 0, length))) return true;
    }
    for (Index less = count / 2; less > 0; less /= 2) {
      if (attempt(keep_tokens(best_, 0, count - less)) ||
          attempt(keep_tokens(best_, less, count))) {
        return true;
      }
    }
    return false;
  }

  bool dims() {
    const Shape s = best_.inputs.shape();
    const auto sizes = [](const std::vector<Index>& supported, Index present) {
      std::vector<Index> all = supported.empty() ? std::vector<Index>{2, 4, 8} : supported;
      std::erase_if(all, [&](Index size) { return size >= present; });
      std::ranges::sort(all);
      all.push_back(present);
      return all;
    };
    for (const Index key_dim : sizes(support_.key_dims, s.key_dim)) {
      for (const Index value_dim : sizes(support_.value_dims, s.value_dim)) {
        const bool same = key_dim == s.key_dim && value_dim == s.value_dim;
        if (!same && attempt(keep_dims(best_, key_dim, value_dim))) return true;
      }
    }
    return false;
  }

  bool extras() {
    const auto attempt_without = [&](Tensor Case::*field) {
      Recording plainer = best_;
      return bool(std::exchange(plainer.inputs.*field, {})) && attempt(std::move(plainer));
    };
    const View bounds = best_.inputs.cu_seqlens;
    const bool whole = bounds.size() == 2 && bounds.get<Index>(1) == best_.inputs.shape().tokens;
    return attempt_without(&Case::initial_state) || (whole && attempt_without(&Case::cu_seqlens));
  }

  Recording best_;
  const Support& support_;
  Fails fails_;
};

}  // namespace qdelta::detail::checker
