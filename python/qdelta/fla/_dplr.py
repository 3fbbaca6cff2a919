"""A diagonal plus low-rank transition, S = Diag(α) S + b (Sᵀa)ᵀ + k vᵀ, which RWKV-7 has too."""

import math
from typing import Any

from qdelta._call import Array, ArrayT, Call, Method, result_shapes, shape_of
from qdelta._kernels import backend_of
from qdelta._layer_kernel import is_intercepted
from qdelta.fla._evaluate import deliver, evaluate
from qdelta.fla._options import refuse, take_keywords
from qdelta.fla._rewrite import (
    for_tensor_cores,
    interleaved,
    is_seen_below_floor,
    one_step_of_each_token,
    reading_before_decay,
    require_shape,
    zero_padding,
    zeros_like,
)

Steps = dict[str, tuple[Any, ...]]  # For each tensor of the recurrence, a token's steps.


def _two_steps(call: Call, a: Any, b: Any) -> Steps:
    """The decay, and key b with x = −a / α and v = 0. Then key k with x = 0."""
    x, g = reading_before_decay(-a, call.g)
    x = for_tensor_cores(x, call.v, call.method)
    return {
        "q": (zeros_like(call.q), call.q),
        "k": (b, call.k),
        "v": (zeros_like(call.v), call.v),
        "g": (g, zeros_like(g)),
        "x": (x, zeros_like(x)),
    }


def _one_more(array: Any, value: float = 0, axis: int = 3) -> Any:
    library = backend_of(array).library
    last = library.full_like(array[:, :, :1] if axis == 2 else array[..., :1], value)
    return library.concatenate([array, last], axis)


def _three_steps(call: Call, a: Any, b: Any) -> Steps:
    """Without a division, on a state with one more row, whose unit key is e.

    Key e with x = −a puts u = Sᵀa in that row. After the decay, key b with x = −e adds b uᵀ. Then
    comes key k with x = 0.
    """
    blank, no_value = zeros_like(call.k), zeros_like(call.v)
    nothing, e = _one_more(blank), _one_more(blank, 1)
    return {
        "q": (nothing, nothing, _one_more(call.q)),
        "k": (e, _one_more(b), _one_more(call.k)),
        "v": (no_value, no_value, call.v),
        "g": (_one_more(blank, -math.inf), _one_more(call.g), nothing),
        "x": (_one_more(-a), -e, nothing),
    }


def _in_steps(call: Call, steps: Steps, output_final_state: bool, reverse: bool) -> tuple[Any, Any]:
    # Reversing the sequence must leave a token's own steps in their order.
    tensors = {name: interleaved(own[::-1] if reverse else own) for name, own in steps.items()}
    count = len(steps["q"])
    bounds = None if call.cu_seqlens is None else count * call.cu_seqlens
    out, state = evaluate(call._replace(**tensors, cu_seqlens=bounds), output_final_state, reverse)
    out = one_step_of_each_token(out, 0 if reverse else count - 1, count)
    return deliver(out, call.q.dtype, None), state


def _dplr(
    call: Call, a: Any, b: Any, output_final_state: bool, method: Method, reverse: bool = False
) -> tuple[Any, Any]:
    shape = shape_of("k", call.k, "[B, T, H, K]", 4)
    for name, array in (("q", call.q), ("a", a), ("b", b), ("gk", call.g)):
        require_shape(name, array, call.v, shape)
    require_shape("v", call.v, call.v, (*shape[:3], call.v.shape[-1]))
    a, g = zero_padding(call.cu_seqlens, a, call.g)
    call = call._replace(g=g, method=method)
    # `qdelta.memory` counts on two steps.
    if is_intercepted() or not is_seen_below_floor(g):
        return _in_steps(call, _two_steps(call, a, b), output_final_state, reverse)

    axis = 2 if call.state_layout == "kv" else 3
    if call.initial_state is not None:
        require_shape("initial_state", call.initial_state, call.v, result_shapes(call)[1])
        call = call._replace(initial_state=_one_more(call.initial_state, axis=axis))
    call = call._replace(scale=shape[3] ** -0.5 if call.scale is None else call.scale)
    out, state = _in_steps(call, _three_steps(call, a, b), output_final_state, reverse)
    if state is None:
        return out, None
    return out, (state[:, :, :-1] if axis == 2 else state[..., :-1]) * 1  # in memory of its own


def chunk_dplr_delta_rule(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    a: Array,
    b: Array,
    gk: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: Any = None,
    lower_bound: float | None = None,
    **kwargs: Any,
) -> tuple[ArrayT, Any]:
    """The DPLR rule, with α = exp(gk). `lower_bound` is only a promise about `gk`."""
    refuse(cp_context=cp_context)
    call = Call(
        q, k, v, g=gk, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale,
        state_layout=take_keywords(kwargs),
    )  # fmt: skip
    return _dplr(call, a, b, output_final_state, "auto")


def fused_recurrent_dplr_delta_rule(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    a: Array,
    b: Array,
    gk: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Array | None = None,
) -> tuple[ArrayT, Any]:
    """The DPLR rule, token by token."""
    call = Call(q, k, v, g=gk, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale)
    return _dplr(call, a, b, output_final_state, "recurrent", reverse)


def chunk_rwkv7(
    r: ArrayT,
    w: Array,
    k: ArrayT,
    v: ArrayT,
    a: Array,
    b: Array,
    scale: float = 1.0,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: Any = None,
    lower_bound: float | None = None,
) -> tuple[ArrayT, Any]:
    """RWKV-7: the DPLR rule with the query r and the log decay w."""
    return chunk_dplr_delta_rule(
        r, k, v, a, b, w, scale, initial_state, output_final_state, cu_seqlens,
        cp_context=cp_context,
    )  # fmt: skip


def fused_recurrent_rwkv7(
    r: ArrayT,
    w: Array,
    k: ArrayT,
    v: ArrayT,
    a: Array,
    b: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = True,
    cu_seqlens: Array | None = None,
) -> tuple[ArrayT, Any]:
    """RWKV-7, token by token. As in FLA, its defaults differ from those of `chunk_rwkv7`."""
    return fused_recurrent_dplr_delta_rule(
        r, k, v, a, b, w, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens
    )


def fused_mul_recurrent_rwkv7(
    r: ArrayT,
    w: Array,
    k: ArrayT,
    v: ArrayT,
    kk: Any,
    a: Array,
    scale: float | None = 1.0,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Array | None = None,
) -> tuple[ArrayT, Any]:
    """RWKV-7, token by token, from the key `kk` that it removes and the rate `a` of that."""
    require_shape("kk", kk, v, k.shape)
    require_shape("a", a, v, k.shape)
    kk, a = zero_padding(cu_seqlens, kk, a)
    return fused_recurrent_dplr_delta_rule(
        r, k, v, -kk, kk * a, w, scale, initial_state, output_final_state, reverse, cu_seqlens
    )
