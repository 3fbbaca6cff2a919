// Where a call finds its states, and where it leaves them.
#pragma once

#include "qdelta/core/inputs.hpp"
#include "qdelta/core/tensor.hpp"

namespace qdelta {

enum class StateLayout : std::uint8_t {
  kv,  ///< [N, Hv, K, V], as in FLA and ONNX
  vk,  ///< [N, Hv, V, K], as in ggml, vLLM and FlashInfer
};

template <>
inline constexpr auto detail::kWords<StateLayout> = std::array{"kv", "vk"};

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

  /// [N], i32 or i64. Sequence n starts from this entry of `initial`, a pool of any size, or from
  /// zero if it is negative. Sequences may share an entry, unless one of them writes it.
  View initial_slots{};

  /// [N, M], i32 or i64, with `slots` and in place of `snapshots`. Snapshot m of sequence n goes to
  /// this entry of `final`, or nowhere if it is negative.
  View snapshot_slots{};

  /// [N], i32 or i64. The final state of sequence n is that after its first commit[n] tokens, and
  /// is not written at all for 0. Outputs and snapshots still cover every token.
  View commit{};

  /// An entry of `slots`, `initial_slots` or `snapshot_slots` with this value counts as negative.
  std::optional<Index> padding_slot{};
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
