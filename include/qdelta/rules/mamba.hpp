// Mamba and Mamba-2: linear attention with q = C, k = B, v = x, β = Δ and g = Δ A, plus D x.
//
//     S = Diag(exp(Δ A)) S + Δ B xᵀ,    y = SᵀC + D x
//
// In Mamba each channel is a head with V = 1, and has a decay per key.
#pragma once

#include "qdelta/rules/rewrite.hpp"

namespace qdelta {

/// Each has its shape in Mamba-2, and then that in Mamba.
struct MambaInputs {
  View x{};   ///< [B, T, H, V], or [B, T, H]
  View dt{};  ///< Δ, after its softplus: [B, T, H]
  View a{};   ///< negative: [H], or [H, K]
  View b{};   ///< [B, T, groups, K] with groups that divide H, or [B, T, K]
  View c{};   ///< like b
  View d{};   ///< [H], optional
};

/// Each is shaped like its input. Those that are given are overwritten.
struct MambaGradients {
  MutableView x{};
  MutableView dt{};
  MutableView a{};
  MutableView b{};
  MutableView c{};
  MutableView d{};
  MutableView initial_state{};
};

namespace detail {

/// An absent view stays absent.
template <class Void>
BasicView<Void> with_unit_axis(BasicView<Void> tensor, int axis) {
  if (!tensor) return tensor;
  axis = (std::min)(axis, tensor.rank());
  tensor.shape = tensor.shape.with(axis, 1);
  tensor.strides = tensor.strides.with(axis, 1);
  return tensor;
}

/// Mamba's inputs, or their gradients, in the shapes of Mamba-2's.
template <class Tensors>
Tensors with_a_head_per_channel(Tensors tensors) {
  tensors.x = with_unit_axis(tensors.x, 3);
  tensors.b = with_unit_axis(tensors.b, 2);
  tensors.c = with_unit_axis(tensors.c, 2);
  return tensors;
}

inline void require_mamba(const MambaInputs& in, bool per_channel, const States& states,
                          const View& grad_out, std::initializer_list<Named> written) {
  require_plain_states(states);
  const int rank = per_channel ? 3 : 4;
  require_rank({"x", in.x}, per_channel ? "[B, T, H]" : "[B, T, H, V]", rank);
  const char* keys = per_channel ? "[B, T, K]" : "[B, T, groups, K]";
  require_rank({"b", in.b}, keys, rank);
  const Index heads = in.x.shape[2];
  Dims key_shape = in.b.shape;
  key_shape[0] = in.x.shape[0];
  key_shape[1] = in.x.shape[1];
  const Named dt{"dt", in.dt}, a{"a", in.a}, b{"b", in.b}, c{"c", in.c}, d{"d", in.d};
  require_shape(dt, "[B, T, H]", {in.x.shape[0], in.x.shape[1], heads});
  require_shape(a, per_channel ? "[H, K]" : "[H]",
                per_channel ? Dims{heads, key_shape[2]} : Dims{heads});
  require_shape(b, keys, key_shape);
  require_shape(c, keys, key_shape);
  if (!per_channel && (key_shape[2] < 1 || heads % key_shape[2] != 0)) {
    QDELTA_FAIL("b", "groups that divide H = " + std::to_string(heads), describe(in.b));
  }
  require_shape_if_given(d, "[H]", {heads});
  require_shape_if_given({"grad_out", grad_out}, "the shape of x", in.x.shape);
  require_sound({{"x", in.x}, dt, a, b, c, d, {"grad_out", grad_out}}, written);
}

inline void require_mamba(const MambaInputs& in, bool per_channel, const States& states,
                          const MutableView& out) {
  require_mamba(in, per_channel, states, {}, {{"out", out}, {"final_state", states.final}});
  require_shape({"out", out}, "the shape of x", in.x.shape);
}

inline void require_mamba(const MambaInputs& in, bool per_channel, const States& states,
                          const OutputGradients& given, const MambaGradients& wanted) {
  const std::initializer_list<Named> written{{"grad_x", wanted.x},
                                             {"grad_dt", wanted.dt},
                                             {"grad_a", wanted.a},
                                             {"grad_b", wanted.b},
                                             {"grad_c", wanted.c},
                                             {"grad_d", wanted.d},
                                             {"grad_initial_state", wanted.initial_state}};
  require_mamba(in, per_channel, states, given.out, written);
  require_beside({"grad_d", wanted.d}, "d", in.d);
  const Named* gradient = written.begin();
  for (const View& input : {in.x, in.dt, in.a, in.b, in.c, in.d}) {
    require_shape_if_given(*gradient++, "the shape of its input", input.shape);
  }
}

/// g = Δ A as [B, T, H, K], or as [B, T, H, 1] if A has no axis of keys.
inline Tensor mamba_log_decay(const MambaInputs& in, const Options& options) {
  const View a = with_unit_axis(in.a, 2);
  Tensor g(in.dt.shape.with(3, a.shape[1]), working_type(options, {in.x, in.dt, a, in.b, in.c}));
  const MutableView entries = g.view();
  for_each_entry(g.shape(), [&](Index row, Index token, Index head, Index key) {
    entries.set(in.dt.get(row, token, head) * a.get(head, key), row, token, head, key);
  });
  return g;
}

/// Such a tensor as the recurrence takes it.
inline MutableView as_decay(Tensor& g, const MambaInputs& in) {
  return in.a.rank() == 1 ? g.view().select(3, 0) : g.view();
}

inline Inputs as_linear_attention(const MambaInputs& in, Tensor& g) {
  return {.q = in.c,
          .k = in.b,
          .v = in.x,
          .log_decay = as_decay(g, in),
          .beta = in.dt,
          .rule = Rule::linear,
          .scale = 1.0};
}

/// to += D from, with one D for each head.
inline void add_skip(const View& d, const View& from, const MutableView& to) {
  if (!d || !from || !to) return;
  for_each_entry(to.shape, [&](Index row, Index token, Index head, Index entry) {
    const double skip = d.get(head) * from.get(row, token, head, entry);
    to.set(to.get(row, token, head, entry) + skip, row, token, head, entry);
  });
}

/// Through g = Δ A and the skip:  ∂Δ = ∂β + Σ A ∂g,  ∂A = Σ Δ ∂g,  ∂D = Σ x ∂y.
inline void store_mamba_gradients(const MambaInputs& in, const View& grad_out, const View& grad_g,
                                  const MutableView& grad_beta, const MambaGradients& wanted) {
  Tensor sums_for_a(in.a.shape, DType::f64), sums_for_d({in.x.shape[2]}, DType::f64);
  const View a = with_unit_axis(in.a, 2);
  const MutableView grad_a = with_unit_axis(sums_for_a.view(), 2), grad_d = sums_for_d.view();
  for_each_entry(grad_g.shape, [&](Index row, Index token, Index head, Index key) {
    const double grad = grad_g.get(row, token, head, key);
    grad_beta.set(grad_beta.get(row, token, head) + a.get(head, key) * grad, row, token, head);
    grad_a.set(grad_a.get(head, key) + in.dt.get(row, token, head) * grad, head, key);
  });
  if (grad_out && wanted.d) {
    for_each_entry(in.x.shape, [&](Index row, Index token, Index head, Index entry) {
      const double term = in.x.get(row, token, head, entry) * grad_out.get(row, token, head, entry);
      grad_d.set(grad_d.get(head) + term, head);
    });
  }
  copy_if_wanted(grad_beta, wanted.dt);
  copy_if_wanted(sums_for_a, wanted.a);
  copy_if_wanted(sums_for_d, wanted.d);
  add_skip(in.d, grad_out, wanted.x);
}

template <class Where>
void mamba_scan(Where& executor, const MambaInputs& in, const States& states,
                const MutableView& out, const Options& options) {
  Tensor g = mamba_log_decay(in, options);
  qdelta::forward(executor, as_linear_attention(in, g), states, out, options);
  add_skip(in.d, in.x, out);
}

template <class Where>
void mamba_scan_backward(Where& executor, const MambaInputs& in, const States& states,
                         const OutputGradients& given, const MambaGradients& wanted,
                         const Options& options) {
  Tensor g = mamba_log_decay(in, options);
  Tensor grad_g(g.shape(), g.dtype()), grad_beta(in.dt.shape, g.dtype());
  qdelta::backward(executor, as_linear_attention(in, g), states, given,
                   {.q = wanted.c,
                    .k = wanted.b,
                    .v = wanted.x,
                    .log_decay = as_decay(grad_g, in),
                    .beta = grad_beta,
                    .initial_state = wanted.initial_state},
                   options);
  store_mamba_gradients(in, given.out, grad_g, grad_beta, wanted);
}

/// One of Mamba's states, or its gradient, as [B, H, K, 1].
template <class Void>
BasicView<Void> mamba_state(const char* name, const BasicView<Void>& state, const MambaInputs& in) {
  require_shape_if_given({name, state}, "[B, H, K]", in.a.shape.with(0, in.x.shape[0]));
  return with_unit_axis(state, 3);
}

inline States mamba_states(const States& states, const MambaInputs& in) {
  return {mamba_state("initial_state", states.initial, in),
          mamba_state("final_state", states.final, in)};
}

}  // namespace detail

/// Writes `out`, which is shaped like x, and `states.final`.
template <HostExecutor Where>
void mamba2(Where&& executor, const MambaInputs& in, const States& states, const MutableView& out,
            const Options& options = {}) {
  detail::require_mamba(in, false, states, out);
  detail::mamba_scan(executor, in, states, out, options);
}

template <HostExecutor Where>
void mamba2_backward(Where&& executor, const MambaInputs& in, const States& states,
                     const OutputGradients& given, const MambaGradients& wanted,
                     const Options& options = {}) {
  detail::require_mamba(in, false, states, given, wanted);
  detail::mamba_scan_backward(executor, in, states, given, wanted, options);
}

/// As `mamba2`, with states of [B, H, K] in either layout. It forms g, of K times the size of x.
template <HostExecutor Where>
void mamba(Where&& executor, const MambaInputs& in, const States& states, const MutableView& out,
           const Options& options = {}) {
  detail::require_mamba(in, true, states, out);
  detail::mamba_scan(executor, detail::with_a_head_per_channel(in),
                     detail::mamba_states(states, in), detail::with_unit_axis(out, 3), options);
}

template <HostExecutor Where>
void mamba_backward(Where&& executor, const MambaInputs& in, const States& states,
                    OutputGradients given, MambaGradients wanted, const Options& options = {}) {
  detail::require_mamba(in, true, states, given, wanted);
  given.out = detail::with_unit_axis(given.out, 3);
  given.final_state = detail::mamba_state("grad_final_state", given.final_state, in);
  wanted.initial_state = detail::mamba_state("grad_initial_state", wanted.initial_state, in);
  detail::mamba_scan_backward(executor, detail::with_a_head_per_channel(in),
                              detail::mamba_states(states, in), given,
                              detail::with_a_head_per_channel(wanted), options);
}

}  // namespace qdelta
