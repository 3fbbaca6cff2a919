"""Delta rules with an x of their own, or with several steps a token."""

from typing import Any

from qdelta._call import Array, ArrayT, Call, bad, shape_of
from qdelta._kernels import backend_of
from qdelta.fla._choice import evaluate_undecayed
from qdelta.fla._evaluate import evaluate, evaluate_with_chunk_states
from qdelta.fla._gates import beta_fields, decay_fields, require_bound
from qdelta.fla._options import CHUNK_SIZE, refuse, take_keywords
from qdelta.fla._rewrite import (
    interleaved,
    normalised,
    one_step_of_each_token,
    per_value_head,
    require_shape,
    zero_padding,
    zeros_like,
)


def _comba(call: Call, p: Any, final_state: bool) -> tuple[Any, Any]:
    """S = αS + βk (v − Sᵀp)ᵀ: x is p, and meets the state before it decays."""
    p = call.k if p is None else p
    require_shape("p", p, call.v, call.k.shape)
    require_shape("g", call.g, call.v, call.v.shape[:3])
    p, g = zero_padding(call.cu_seqlens, p, call.g)
    p = per_value_head(normalised(p) if call.l2norm else p, call.v)
    require_shape("k", call.k, call.v, (*call.v.shape[:2], *call.k.shape[2:]))
    call = call._replace(x=p, g=g, **beta_fields(call.beta, call.v))
    require_shape("beta", call.beta, call.v, call.v.shape[:3])
    return evaluate_undecayed(call, None, final_state)


def chunk_comba(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    p: Array | None,
    g: Array,
    beta: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
) -> tuple[ArrayT, Any]:
    """Comba. The L2 norm applies to p too."""
    call = Call(
        q, k, v, g=g, beta=beta, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale,
        l2norm=use_qk_l2norm_in_kernel,
    )  # fmt: skip
    return _comba(call, p, output_final_state)


def fused_recurrent_comba(
    q: ArrayT,
    k: ArrayT,
    p: Array | None,
    v: ArrayT,
    g: Array,
    beta: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Array | None = None,
) -> tuple[ArrayT, Any]:
    """Comba, token by token. As in FLA, p comes before v in this form."""
    call = Call(
        q, k, v, g=g, beta=beta, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale,
        l2norm=use_qk_l2norm_in_kernel, method="recurrent",
    )  # fmt: skip
    return _comba(call, p, output_final_state)


def _gdn2(call: Call, b: Any, w: Any) -> Call:
    """S = S' + k (w ⊙ v − S'ᵀ(b ⊙ k))ᵀ: x is b ⊙ k, and β is 1."""
    k, v = zero_padding(call.cu_seqlens, call.k, call.v)
    keys = per_value_head(normalised(k) if call.l2norm else k, v)
    require_shape("b", b, call.v, keys.shape)
    require_shape("w", w, call.v, call.v.shape)
    b, w = zero_padding(call.cu_seqlens, b, w)
    cast = backend_of(v).cast
    return call._replace(x=cast(b * keys, k.dtype), v=cast(w * v, v.dtype))


def chunk_gdn2(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: Array,
    b: Array,
    w: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cp_context: Any = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """GDN-2: KDA with a gate b on each key that it erases, and w on each value that it writes."""
    refuse(cp_context=cp_context)
    require_bound(safe_gate and use_gate_in_kernel, lower_bound)
    a_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    gates = decay_fields(g, use_gate_in_kernel, a_log, dt_bias, lower_bound, cu_seqlens)
    chunk = kwargs.get("chunk_size", CHUNK_SIZE)
    call = Call(
        q, k, v, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale,
        l2norm=use_qk_l2norm_in_kernel, state_layout=take_keywords(kwargs, state_v_first), **gates,
    )  # fmt: skip
    if return_intermediate_states:
        return evaluate_with_chunk_states(_gdn2(call, b, w), output_final_state, chunk)
    return evaluate(_gdn2(call, b, w), output_final_state)


def fused_recurrent_gdn2(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: Array,
    b: Array,
    w: Array,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    **kwargs: Any,
) -> tuple[ArrayT, Any]:
    """GDN-2, token by token."""
    gates = decay_fields(g, use_gate_in_kernel, A_log, dt_bias, lower_bound, cu_seqlens)
    call = Call(
        q, k, v, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale,
        l2norm=use_qk_l2norm_in_kernel, state_layout=take_keywords(kwargs, state_v_first),
        method="recurrent", **gates,
    )  # fmt: skip
    return evaluate(_gdn2(call, b, w), output_final_state)


def chunk_gated_delta_product(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: Array | None,
    beta: Array,
    num_householder: int,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Any = None,
    cu_seqlens_cpu: Array | None = None,
    cp_context: Any = None,
) -> tuple[ArrayT, Any]:
    """DeltaProduct: a token decays the state, takes `num_householder` delta steps, and reads.

    k, v and beta have a row for each step. q, g and `cu_seqlens` count tokens.
    """
    refuse(cp_context=cp_context)
    steps = num_householder
    if steps < 1:
        raise bad("num_householder", "1 or more", steps)
    rows, tokens = shape_of("q", q, "[B, T, H, K]", 4)[:2]
    for name, array in (("k", k), ("v", v), ("beta", beta)):
        require_shape(name, array, v, (rows, tokens * steps, *array.shape[2:]))
    if g is not None:
        require_shape("g", g, v, (rows, tokens, v.shape[2]))
        g = interleaved([g] + [zeros_like(g)] * (steps - 1))
    call = Call(
        interleaved([zeros_like(q)] * (steps - 1) + [q]), k, v, g=g, beta=beta,
        initial_state=initial_state, cu_seqlens=None if cu_seqlens is None else steps * cu_seqlens,
        scale=scale, l2norm=use_qk_l2norm_in_kernel,
    )  # fmt: skip
    out, state = evaluate(call, output_final_state)
    return one_step_of_each_token(out, steps - 1, steps), state
