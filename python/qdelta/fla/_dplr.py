"""A diagonal plus low-rank transition, S = Diag(α) S + b (Sᵀa)ᵀ + k vᵀ, which RWKV-7 has too."""

from typing import Any

from qdelta._call import Array, ArrayT, Call, shape_of
from qdelta.fla._choice import evaluate_undecayed
from qdelta.fla._evaluate import reversed_call, reversed_results, reversed_tokens
from qdelta.fla._options import refuse, take_keywords
from qdelta.fla._rewrite import require_shape, zero_padding

_SAFE_GATE = -5.0  #: the lowest g that FLA's `safe_gate` allows


def _dplr(
    call: Call, a: Any, b: Any, final_state: bool, lower_bound: float | None, reverse: bool = False
) -> tuple[Any, Any]:
    shape = shape_of("k", call.k, "[B, T, H, K]", 4)
    for name, array in (("q", call.q), ("a", a), ("b", b), ("gk", call.g)):
        require_shape(name, array, call.v, shape)
    require_shape("v", call.v, call.v, (*shape[:3], call.v.shape[-1]))
    a, g = zero_padding(call.cu_seqlens, a, call.g)
    call, bounds = call._replace(g=g, x=a), call.cu_seqlens
    if reverse:  # The tokens, while each one's steps stay in their order.
        call, b = reversed_call(call), reversed_tokens(b, bounds)
    results = evaluate_undecayed(call, b, final_state, lower_bound)
    return reversed_results(*results, bounds) if reverse else results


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
    """The DPLR rule, with α = exp(gk). `lower_bound` and `safe_gate` are promises about `gk`."""
    refuse(cp_context=cp_context)
    call = Call(
        q, k, v, g=gk, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale,
        state_layout=take_keywords(kwargs),
    )  # fmt: skip
    return _dplr(call, a, b, output_final_state, _SAFE_GATE if safe_gate else lower_bound)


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
    call = Call(
        q, k, v, g=gk, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale,
        method="recurrent",
    )  # fmt: skip
    return _dplr(call, a, b, output_final_state, None, reverse)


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
        safe_gate=safe_gate, cp_context=cp_context, lower_bound=lower_bound,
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
