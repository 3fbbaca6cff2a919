"""The rules that only decay and write."""

from typing import Any

from qdelta._call import Array, ArrayT, Call, Method, StateLayout, bad, shape_of
from qdelta._kernels import backend_of
from qdelta.fla._evaluate import deliver, evaluate, evaluate_with_chunk_states
from qdelta.fla._options import CHUNK_SIZE, refuse, take_keywords

_DENOMINATOR_FLOOR = 1e-10


def _call(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    state: Any,
    bounds: Any,
    scale: float | None,
    method: Method,
    layout: StateLayout = "kv",
) -> Call:
    return Call(
        q, k, v, g=g, initial_state=state, cu_seqlens=bounds, scale=scale, state_layout=layout,
        method=method,
    )  # fmt: skip


def _head_decay(g: Any, g_gamma: Any, v: Any) -> Any:
    if g_gamma is None:
        return g
    if g is not None:
        raise bad("g_gamma", "none beside g", list(g_gamma.shape))
    shape = shape_of("v", v, "[B, T, Hv, V]", 4)[:3]
    if g_gamma.shape != shape[2:]:
        raise bad("g_gamma", f"[Hv] = [{shape[2]}]", list(g_gamma.shape))
    return backend_of(v).library.broadcast_to(g_gamma, shape)


def _normalised(
    call: Call, output_final_state: bool, reverse: bool = False, out: Any = None
) -> tuple[Any, Any]:
    """Divides by scale · q · z, where z sums the keys: linear attention again, with v = 1."""
    backend, dtype = backend_of(call.q), call.q.dtype
    both = isinstance(call.initial_state, tuple)
    state, z = call.initial_state if both else (call.initial_state, None)
    # Sums that are not yet divided can overflow half precision.
    call = call._replace(q=backend.widen(call.q), v=backend.widen(call.v), initial_state=state)
    sums, state = evaluate(call, output_final_state, reverse)
    if z is not None:
        if z.ndim != 4 or z.shape[1] != 1:
            raise bad("initial_state", "a z_state of [N, 1, H, K]", list(z.shape))
        z = z[:, 0, :, :, None]
    ones = backend.ones(call.v, (*call.v.shape[:3], 1))
    denominator, z = evaluate(call._replace(v=ones, initial_state=z), output_final_state, reverse)
    out = deliver(sums / (denominator + _DENOMINATOR_FLOOR), dtype, out)
    return out, (state, z[:, None, :, :, 0]) if output_final_state else None


def chunk_linear_attn(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    normalize: bool = True,
    cu_seqlens: Array | None = None,
) -> tuple[ArrayT, Any]:
    """Linear attention.

    With `normalize`, a state is a pair: the usual one, and the sum of keys as [N, 1, H, K].
    """
    call = _call(q, k, v, None, initial_state, cu_seqlens, scale, "auto")
    return (_normalised if normalize else evaluate)(call, output_final_state)


def fused_recurrent_linear_attn(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    reverse: bool = False,
    normalize: bool = False,
    cu_seqlens: Array | None = None,
    out: ArrayT | None = None,
) -> tuple[ArrayT, Any]:
    """Linear attention, token by token. `normalize` is off by default in this form."""
    call = _call(q, k, v, None, initial_state, cu_seqlens, scale, "recurrent")
    return (_normalised if normalize else evaluate)(call, output_final_state, reverse, out)


def chunk_simple_gla(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: Array | None = None,
    g_gamma: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    **kwargs: Any,
) -> tuple[ArrayT, Any]:
    """Linear attention with a decay per head: `g` for each token, or `g_gamma` for all."""
    g, layout = _head_decay(g, g_gamma, v), take_keywords(kwargs, state_v_first)
    call = _call(q, k, v, g, initial_state, cu_seqlens, scale, "auto", layout)
    return evaluate(call, output_final_state)


def fused_chunk_simple_gla(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: Array | None = None,
    g_gamma: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    cu_seqlens: Array | None = None,
) -> tuple[ArrayT, Any]:
    """`chunk_simple_gla`, by the signature of FLA's other kernel for it."""
    call = _call(q, k, v, _head_decay(g, g_gamma, v), initial_state, cu_seqlens, scale, "auto")
    return evaluate(call, output_final_state)


def fused_recurrent_simple_gla(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: Array | None = None,
    g_gamma: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    out: ArrayT | None = None,
    **kwargs: Any,
) -> tuple[ArrayT, Any]:
    """Linear attention with a decay per head, token by token."""
    g, layout = _head_decay(g, g_gamma, v), take_keywords(kwargs, state_v_first)
    call = _call(q, k, v, g, initial_state, cu_seqlens, scale, "recurrent", layout)
    return evaluate(call, output_final_state, reverse, out)


def chunk_gla(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    return_intermediate_states: bool = False,
) -> tuple[Any, ...]:
    """Gated linear attention: a decay per key."""
    layout = take_keywords(None, state_v_first)
    call = _call(q, k, v, g, initial_state, cu_seqlens, scale, "auto", layout)
    if return_intermediate_states:
        return evaluate_with_chunk_states(call, output_final_state, CHUNK_SIZE)
    return evaluate(call, output_final_state)


def fused_recurrent_gla(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    gk: Array | None = None,
    gv: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    out: ArrayT | None = None,
    **kwargs: Any,
) -> tuple[ArrayT, Any]:
    """Gated linear attention, token by token."""
    refuse(gv=gv)
    layout = take_keywords(kwargs, state_v_first)
    call = _call(q, k, v, gk, initial_state, cu_seqlens, scale, "recurrent", layout)
    return evaluate(call, output_final_state, reverse, out)
