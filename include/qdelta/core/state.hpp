// Where a call finds its states, and where it leaves them.
#pragma once

#include "qdelta/core/inputs.hpp"
#include "qdelta/core/tensor.hpp"

namespace qdelta {

enum class StateLayout : std::uint8_t {
  kv,  ///< [N, Hv, K, V], as in FLA and ONNX
  vk,  ///< [N, Hv, V, K], as in ggml, vLLM and FlashInfer
};

/// The shape of the states of a call.
inline Dims state_shape(const Shape& shape, StateLayout layout = StateLayout::kv) {
  const bool kv = layout == StateLayout::kv;
  return {shape.sequences, shape.value_heads, kv ? shape.key_dim : shape.value_dim,
          kv ? shape.value_dim : shape.key_dim};
}

/// Views of the caller's states, in any floating type. All are optional.
struct States {
  View initial{};       ///< zeros if absent
  MutableView final{};  ///< may be the very same view as `initial`, to update in place
  StateLayout layout = StateLayout::kv;

  /// [N], i32 or i64. `initial` and `final` are then pools of any size, and sequence n uses entry
  /// slots[n]. A negative slot is padding: its output is zero, and no state is read or written.
  View slots{};

  /// [N, M, Hv, K, V], or V first. Entry [n, m] gets the state of sequence n after
  /// (m + 1) · snapshot_every tokens. Entries past the end of a sequence are left alone.
  MutableView snapshots{};
  Index snapshot_every = 1;
};

/// States in host memory that start at zero, and that each call continues in place.
class State {
 public:
  explicit State(const Shape& shape, DType dtype = DType::f32, StateLayout layout = StateLayout::kv)
      : values_(state_shape(shape, layout), dtype), layout_(layout) {}

  /// For these inputs: in f64 if v is, and else in f32.
  explicit State(const Inputs& in, StateLayout layout = StateLayout::kv)
      : State(in.shape(), in.v.dtype == DType::f64 ? DType::f64 : DType::f32, layout) {}

  [[nodiscard]] View view() const { return values_.view(); }
  [[nodiscard]] MutableView view() { return values_.view(); }
  [[nodiscard]] StateLayout layout() const { return layout_; }
  void reset() { fill(view(), 0.0); }

  operator States() & { return {.initial = view(), .final = view(), .layout = layout_}; }

 private:
  Tensor values_;
  StateLayout layout_;
};

}  // namespace qdelta
