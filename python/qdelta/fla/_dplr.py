"""A diagonal plus low-rank transition, S = Diag(α) S + b (Sᵀa)ᵀ + k vᵀ, which RWKV-7 has too."""

from typing import Any

from qdelta._call import Array, ArrayT, Call, Method, shape_of
from qdelta.fla._evaluate import evaluate
from qdelta.fla._options import refuse, take_keywords
from qdelta.fla._rewrite import (
    interleaved,
    one_step_of_each_token,
    reading_before_decay,
    require_shape,
    zero_padding,
    zeros_like,
)


def _dplr(
    call: Call, a: Any, b: Any, output_final_state: bool, method: Method, reverse: bool = False
) -> tuple[Any, Any]:
    """Two steps a token: the decay and key b with x = −a and v = 0; then key k with x = 0."""
    q, k, v, g = call.q, call.k, call.v, call.g
    shape = shape_of("k", k, "[B, T, H, K]", 4)
    for name, array in (("q", q), ("a", a), ("b", b), ("gk", g)):
        require_shape(name, array, v, shape)
    require_shape("v", v, v, (*shape[:3], v.shape[-1]))
    x, g = reading_before_decay(*zero_padding(call.cu_seqlens, -a, g))
    steps = {
        "q": (zeros_like(q), q),
        "k": (b, k),
        "v": (zeros_like(v), v),
        "g": (g, zeros_like(g)),
        "x": (x, zeros_like(x)),
    }
    # Reversing the sequence must leave a token's own steps in their order.
    tensors = {name: interleaved(pair[::-1] if reverse else pair) for name, pair in steps.items()}
    bounds = None if call.cu_seqlens is None else 2 * call.cu_seqlens
    call = call._replace(**tensors, cu_seqlens=bounds, method=method)
    out, state = evaluate(call, output_final_state, reverse)
    return one_step_of_each_token(out, 0 if reverse else 1, 2), state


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
