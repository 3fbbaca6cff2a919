"""The rules that erase before they write."""

from typing import Any

from qdelta._call import Array, ArrayT, Call, Variant
from qdelta.fla._evaluate import evaluate, evaluate_with_chunk_states
from qdelta.fla._gates import beta_fields, decay_fields, require_bound, with_key_decay
from qdelta.fla._options import CHUNK_SIZE, refuse, take_keywords


def chunk_gated_delta_rule(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    chunk_indices: Array | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Gated DeltaNet. `use_gate_in_kernel`, `A_log` and `dt_bias` come as keywords."""
    refuse(cp_context=cp_context)
    in_kernel = kwargs.pop("use_gate_in_kernel", False)
    gates = decay_fields(g, in_kernel, kwargs.pop("A_log", None), kwargs.pop("dt_bias", None))
    gates |= beta_fields(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    chunk = kwargs.get("chunk_size", CHUNK_SIZE)
    call = Call(
        q, k, v, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale,
        l2norm=use_qk_l2norm_in_kernel, state_layout=take_keywords(kwargs, state_v_first), **gates,
    )  # fmt: skip
    if return_intermediate_states:
        return evaluate_with_chunk_states(call, output_final_state, chunk)
    return evaluate(call, output_final_state)


def fused_recurrent_gated_delta_rule(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: Array | None = None,
    gk: Array | None = None,
    gv: Array | None = None,
    beta: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    **kwargs: Any,
) -> tuple[ArrayT, Any]:
    """Gated DeltaNet, token by token. `gk` is a decay per key, on top of `g`."""
    refuse(gv=gv)
    gates = decay_fields(g, use_gate_in_kernel, A_log, dt_bias)
    gates = gates if gk is None else with_key_decay(gates, gk, cu_seqlens)
    gates |= beta_fields(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    call = Call(
        q, k, v, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale,
        l2norm=use_qk_l2norm_in_kernel, state_layout=take_keywords(kwargs, state_v_first),
        method="recurrent", **gates,
    )  # fmt: skip
    return evaluate(call, output_final_state)


def chunk_delta_rule(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    **kwargs: Any,
) -> tuple[ArrayT, Any]:
    """DeltaNet."""
    gates = beta_fields(beta, v)
    call = Call(
        q, k, v, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale,
        l2norm=use_qk_l2norm_in_kernel, state_layout=take_keywords(kwargs), **gates,
    )  # fmt: skip
    return evaluate(call, output_final_state)


def fused_recurrent_delta_rule(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    beta: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Array | None = None,
) -> tuple[ArrayT, Any]:
    """DeltaNet, token by token."""
    gates = beta_fields(beta, v)
    call = Call(
        q, k, v, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale,
        l2norm=use_qk_l2norm_in_kernel, method="recurrent", **gates,
    )  # fmt: skip
    return evaluate(call, output_final_state)


def chunk_kda(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Kimi Delta Attention: Gated DeltaNet with a decay per key."""
    refuse(cp_context=cp_context)
    require_bound(safe_gate and use_gate_in_kernel, lower_bound)
    a_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    gates = decay_fields(g, use_gate_in_kernel, a_log, dt_bias, lower_bound, cu_seqlens)
    gates |= beta_fields(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    chunk = kwargs.get("chunk_size", CHUNK_SIZE)
    call = Call(
        q, k, v, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale,
        l2norm=use_qk_l2norm_in_kernel, state_layout=take_keywords(kwargs, state_v_first), **gates,
    )  # fmt: skip
    if return_intermediate_states:
        return evaluate_with_chunk_states(call, output_final_state, chunk)
    return evaluate(call, output_final_state)


def fused_recurrent_kda(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: Array,
    beta: Array,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    **kwargs: Any,
) -> tuple[ArrayT, Any]:
    """Kimi Delta Attention, token by token."""
    gates = decay_fields(g, use_gate_in_kernel, A_log, dt_bias, lower_bound, cu_seqlens)
    gates |= beta_fields(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    call = Call(
        q, k, v, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale,
        l2norm=use_qk_l2norm_in_kernel, state_layout=take_keywords(kwargs, state_v_first),
        method="recurrent", **gates,
    )  # fmt: skip
    return evaluate(call, output_final_state)


def chunk_qdelta_rule(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: Array,
    beta: Array,
    lq: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Array | None = None,
    *,
    variant: Variant = "none",
) -> tuple[ArrayT, Any]:
    """Q-Delta, with λ as `lq`, by the signature of the authors' kernel.

    It computes the paper's recurrence, which their kernel does not. To reproduce a model that was
    trained with theirs, pass `variant="transposed-gram"`.
    """
    gates: dict[str, Any] = {"g": g, "beta": beta, "lam": lq}
    gates |= {"rule": "qdelta", "variant": variant}
    call = Call(
        q, k, v, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale,
        l2norm=use_qk_l2norm_in_kernel, **gates,
    )  # fmt: skip
    return evaluate(call, output_final_state)


def fused_recurrent_qdelta_rule(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: Array,
    beta: Array,
    lq: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Array | None = None,
) -> tuple[ArrayT, Any]:
    """Q-Delta, token by token."""
    gates: dict[str, Any] = {"g": g, "beta": beta, "lam": lq, "rule": "qdelta"}
    call = Call(
        q, k, v, initial_state=initial_state, cu_seqlens=cu_seqlens, scale=scale,
        l2norm=use_qk_l2norm_in_kernel, method="recurrent", **gates,
    )  # fmt: skip
    return evaluate(call, output_final_state)
