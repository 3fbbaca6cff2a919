"""The rules that erase before they write."""

from typing import Any

from qdelta._call import Array, ArrayT, Call, Method, Variant, bad
from qdelta._kernels import backend_of
from qdelta.fla._options import beta_fields, decay_fields, evaluate, refuse, take_keywords


def _run(
    q: Any,
    k: Any,
    v: Any,
    gates: dict[str, Any],
    scale: float | None,
    state: Any,
    output_final_state: bool,
    l2norm: bool,
    bounds: Any,
    method: Method,
    state_v_first: bool = False,
    keywords: dict[str, Any] | None = None,
) -> tuple[Any, Any]:
    """What every function here ends in. `gates` has the other fields of the Call."""
    layout = take_keywords(keywords, state_v_first)
    # By position, as keywords would add half a microsecond to every call.
    take = gates.pop
    call = Call(
        q, k, v, take("g", None), take("beta", None), take("lam", None), None, state, bounds,
        scale, l2norm, take("rule", "auto"), "interleaved", layout, method, **gates,
    )  # fmt: skip
    return evaluate(call, output_final_state)


def _total_decay(g: Any, gk: Any) -> Any:
    if gk.ndim != 4 or g.shape != gk.shape[:3]:
        raise bad("gk", f"[B, T, Hv, K] for g of {list(g.shape)}", list(gk.shape))
    return backend_of(g).widen(g)[..., None] + gk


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
    cp_context: Any = None,
    **kwargs: Any,
) -> tuple[ArrayT, Any]:
    """Gated DeltaNet. `use_gate_in_kernel`, `A_log` and `dt_bias` come as keywords."""
    refuse(cp_context=cp_context)
    in_kernel = kwargs.pop("use_gate_in_kernel", False)
    gates = decay_fields(g, in_kernel, kwargs.pop("A_log", None), kwargs.pop("dt_bias", None))
    gates |= beta_fields(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return _run(
        q, k, v, gates, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        cu_seqlens, "auto", state_v_first, kwargs,
    )  # fmt: skip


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
    if gk is not None:
        if use_gate_in_kernel:
            raise NotImplementedError("qdelta.fla does not implement gk with use_gate_in_kernel")
        g = gk if g is None else _total_decay(g, gk)
    gates = decay_fields(g, use_gate_in_kernel, A_log, dt_bias)
    gates |= beta_fields(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return _run(
        q, k, v, gates, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        cu_seqlens, "recurrent", state_v_first, kwargs,
    )  # fmt: skip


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
    return _run(
        q, k, v, gates, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        cu_seqlens, "auto", keywords=kwargs,
    )  # fmt: skip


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
    return _run(
        q, k, v, gates, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        cu_seqlens, "recurrent",
    )  # fmt: skip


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
    **kwargs: Any,
) -> tuple[ArrayT, Any]:
    """Kimi Delta Attention: Gated DeltaNet with a decay per key."""
    refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise bad("lower_bound", "a number, with safe_gate and use_gate_in_kernel", "none")
    a_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    gates = decay_fields(g, use_gate_in_kernel, a_log, dt_bias, lower_bound)
    gates |= beta_fields(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return _run(
        q, k, v, gates, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        cu_seqlens, "auto", state_v_first, kwargs,
    )  # fmt: skip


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
    gates = decay_fields(g, use_gate_in_kernel, A_log, dt_bias, lower_bound)
    gates |= beta_fields(beta, v, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return _run(
        q, k, v, gates, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        cu_seqlens, "recurrent", state_v_first, kwargs,
    )  # fmt: skip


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
    gates = {"g": g, "beta": beta, "lam": lq, "rule": "qdelta", "variant": variant}
    return _run(
        q, k, v, gates, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        cu_seqlens, "auto",
    )  # fmt: skip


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
    gates = {"g": g, "beta": beta, "lam": lq, "rule": "qdelta"}
    return _run(
        q, k, v, gates, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        cu_seqlens, "recurrent",
    )  # fmt: skip
