"""From FLA's options to a Call."""

from typing import Any

from qdelta._call import Call, StateLayout, bad, shape_of
from qdelta._kernels import backend_of, run


def refuse(**options: Any) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"qdelta.fla does not implement {name}")


def take_keywords(keywords: dict[str, Any] | None, state_v_first: bool = False) -> StateLayout:
    """Deals with what FLA takes through **kwargs, and returns the layout of the states."""
    if keywords:
        refuse(head_first=keywords.pop("head_first", None))
        state_v_first = keywords.pop("transpose_state_layout", False) or state_v_first
        # These two change only speed and rounding.
        keywords.pop("chunk_size", None)
        keywords.pop("cu_seqlens_cpu", None)
        if keywords:
            raise TypeError(f"unexpected keyword argument {', '.join(map(repr, keywords))}")
    return "vk" if state_v_first else "kv"


def decay_fields(
    g: Any, in_kernel: bool, a_log: Any, dt_bias: Any, lower_bound: float | None = None
) -> dict[str, Any]:
    """As in FLA, the other three mean nothing unless the gate is computed in the kernel."""
    if not in_kernel:
        return {"g": g}
    if g is None or a_log is None:
        raise bad("g" if g is None else "A_log", "a tensor, with use_gate_in_kernel", "none")
    if dt_bias is not None and g.ndim == 4 and dt_bias.shape == (g.shape[2] * g.shape[3],):
        dt_bias = dt_bias.reshape(g.shape[2:])
    if lower_bound is None:
        return {"a": g, "a_log": a_log, "dt_bias": dt_bias}
    # g = lower_bound · σ(exp(A_log) (g + dt_bias)), with σ(y) = ½ + ½ tanh(y / 2).
    backend = backend_of(g)
    if g.ndim != 4 or a_log.shape != g.shape[2:3]:
        raise bad("A_log", f"[Hv] for g of [B, T, Hv, K] = {list(g.shape)}", list(a_log.shape))
    if dt_bias is not None and dt_bias.shape != g.shape[2:]:
        raise bad("dt_bias", "[Hv · K]", list(dt_bias.shape))
    shifted = backend.widen(g) if dt_bias is None else backend.widen(g) + dt_bias
    rate = backend.library.exp(backend.widen(a_log))[:, None]
    return {"g": lower_bound / 2 * (1 + backend.library.tanh(rate * shifted / 2))}


def beta_fields(
    beta: Any, v: Any, in_kernel: bool = False, allow_neg_eigval: bool = False
) -> dict[str, Any]:
    if allow_neg_eigval and not in_kernel:
        raise bad("allow_neg_eigval", "use_beta_sigmoid_in_kernel with it", "False")
    if beta is None:
        beta = backend_of(v).ones(v, shape_of("v", v, "[B, T, Hv, V]", 4)[:3])
    if in_kernel:
        return {"beta_logit": beta, "beta_max": 2.0 if allow_neg_eigval else 1.0}
    return {"beta": beta}


def _reversed(call: Call) -> Call:
    """Tokens last to first. Packed sequences then come last to first too."""
    flip = backend_of(call.q).flip
    q, k, v, g = (None if tensor is None else flip(tensor, 1) for tensor in call[:4])
    call = call._replace(q=q, k=k, v=v, g=g)
    if call.cu_seqlens is None:
        return call
    state = None if call.initial_state is None else flip(call.initial_state, 0)
    return call._replace(initial_state=state, cu_seqlens=call.q.shape[1] - flip(call.cu_seqlens, 0))


def evaluate(call: Call, output_final_state: bool, reverse: bool = False) -> tuple[Any, Any]:
    """The output, in q's type as FLA has it, and the final state or None."""
    out, state = run(_reversed(call) if reverse else call, bool(output_final_state))
    if reverse:
        flip = backend_of(out).flip
        out = flip(out, 1)
        if state is not None and call.cu_seqlens is not None:
            state = flip(state, 0)
    if out.dtype != call.q.dtype:
        out = backend_of(out).cast(out, call.q.dtype)
    return out, state
