"""From FLA's forms of the gates to the fields of a Call."""

import math
from typing import Any

from qdelta._call import bad, shape_of
from qdelta._kernels import backend_of

# An infinite input would make a gradient of 0 times ∞.
_LARGEST_INPUT = 1e20


def zeros(like: Any, shape: tuple[int, ...]) -> Any:
    """In at least single precision."""
    return backend_of(like).ones(like, shape) * 0


def _in_shape(name: str, array: Any, *shapes: tuple[int, ...]) -> Any:
    """FLA reads these tensors as flat memory, so only their size matters."""
    if not hasattr(array, "shape"):
        raise bad(name, f"an array of {list(shapes[0])}", f"a {type(array).__name__}")
    for shape in shapes:
        if math.prod(array.shape) == math.prod(shape):
            return array if array.shape == shape else array.reshape(shape)
    raise bad(name, f"as many elements as {list(shapes[0])} has", list(array.shape))


def decay_fields(
    g: Any,
    in_kernel: bool,
    a_log: Any,
    dt_bias: Any,
    lower_bound: float | None = None,
    bounds: Any = None,
) -> dict[str, Any]:
    """As in FLA, a_log, dt_bias and lower_bound mean nothing without the gate in the kernel."""
    if not in_kernel:
        return {"g": g}
    if g is None or g.ndim not in (3, 4):
        got = "none" if g is None else list(g.shape)
        raise bad("g", "[B, T, Hv] or [B, T, Hv, K], with use_gate_in_kernel", got)
    heads = (g.shape[2],)
    if a_log is None and g.ndim == 3:
        raise bad("A_log", "a tensor, with use_gate_in_kernel and a decay per head", "none")
    a_log = zeros(g, heads) if a_log is None else _in_shape("A_log", a_log, heads)
    if dt_bias is not None:
        dt_bias = _in_shape("dt_bias", dt_bias, tuple(g.shape[2:]), heads)
    if lower_bound is None or (isinstance(lower_bound, int | float) and lower_bound < 0):
        return {"a": g, "a_log": a_log, "dt_bias": dt_bias, "lower_bound": lower_bound}
    return {"g": lower_bound * _sigmoid_gate(backend_of(g).zero_padding(g, bounds), a_log, dt_bias)}


def _sigmoid_gate(a: Any, a_log: Any, dt_bias: Any) -> Any:
    """σ(exp(a_log) (a + dt_bias)), for a bound that the kernels do not take, such as a tensor."""
    backend, per_head = backend_of(a), (a.shape[2], -1)[: a.ndim - 2]
    a = backend.widen(a) if dt_bias is None else backend.widen(a) + dt_bias.reshape(per_head)
    # The gate is saturated long before the rate would overflow.
    rate = backend.library.exp(backend.widen(a_log).clip(max=40)).reshape(per_head)
    return (1 + backend.library.tanh(rate * a.clip(-_LARGEST_INPUT, _LARGEST_INPUT) / 2)) / 2


def require_bound(is_required: bool, lower_bound: float | None) -> None:
    if is_required and lower_bound is None:
        raise bad("lower_bound", "a number, with safe_gate and use_gate_in_kernel", "none")


def with_key_decay(fields: dict[str, Any], gk: Any, bounds: Any) -> dict[str, Any]:
    """The result of `decay_fields`, with a decay per key on top of that per head."""
    g = fields.get("a", fields.get("g"))
    if g is None:
        return {"g": gk}
    if gk.ndim != 4 or g.shape != gk.shape[:3]:
        raise bad("gk", f"[B, T, Hv, K] for g of {list(g.shape)}", list(gk.shape))
    backend = backend_of(g)
    g = backend.widen(g)
    if "a" in fields:
        g = backend.zero_padding(g, bounds).clip(max=_LARGEST_INPUT)
        g = g if fields["dt_bias"] is None else g + fields["dt_bias"]
        softplus = backend.library.logaddexp(g, backend.library.zeros_like(g))
        # Past this the decay is total, and the rate would overflow.
        g = -backend.library.exp(backend.widen(fields["a_log"]).clip(max=80)) * softplus
    return {"g": g[..., None] + gk}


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
